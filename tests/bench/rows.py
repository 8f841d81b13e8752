"""What is measured. To add a row, write its set-up and list it in `ROWS`."""

import os
import random
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace

from mcp_calls import CALLS, calls, catalog
from mcp_server import TOOLS
from measure import BenchError, Pair, Sample, require
from recovery import CALLS as SERVICES
from recovery import Recovery
from site_under_test import Site
from transfers import Transfer

FILES = 5000
FILES_PER_FOLDER = 50
# Git rereads a file that is as new as its index, so the tree is dated well before.
LONG_AGO = 1_600_000_000


@dataclass(frozen=True)
class Row:
    key: str
    title: str
    peer: str
    runs: int
    set_up: Callable[[Site], AbstractContextManager[Pair]]


@contextmanager
def box_start(site: Site) -> Iterator[Pair]:
    bubblewrap = [
        require("bwrap", "bubblewrap"),
        "--unshare-all",
        "--ro-bind",
        "/",
        "/",
    ]
    bubblewrap += ["--dev", "/dev", "--proc", "/proc", "true"]
    site.configure(["true"])
    site.must_run(site.verb("run"))

    def start_box() -> Sample:
        sample = site.run(site.verb("run"))
        # The start-up report is no part of the result.
        return replace(sample, output="") if sample.status == 0 else sample

    yield Pair(start_box, lambda: site.run(bubblewrap), expected=[])


@contextmanager
def small_command(site: Site) -> Iterator[Pair]:
    (site.project / "small-file").write_text("hello\n")
    with in_a_running_box(site, "cat small-file", ["hello"]) as pair:
        yield pair


@contextmanager
def git_status(site: Site) -> Iterator[Pair]:
    git = [
        require("git", "git"),
        "-c",
        "user.name=Bench",
        "-c",
        "user.email=bench@example.com",
    ]
    names = write_tree(site)
    for words in (
        ["init"],
        ["add", "."],
        ["-c", "gc.auto=0", "commit", "-m", "Add files"],
    ):
        site.must_run([*git, *words], site.project)
    (site.project / names[0]).write_text("edited\n")
    (site.project / "new.txt").write_text("new\n")
    expected = [f" M {names[0]}", "?? new.txt"]
    with in_a_running_box(site, "git status --porcelain", expected) as pair:
        yield pair


@contextmanager
def recursive_grep(site: Site) -> Iterator[Pair]:
    names = write_tree(site)
    marked = names[::500]
    for name in marked:
        with (site.project / name).open("a") as file:
            file.write("NEEDLE\n")
    with in_a_running_box(
        site, "grep -r NEEDLE src", [f"{name}:NEEDLE" for name in marked]
    ) as pair:
        yield pair
    unlogged = {f"~/project/{name}" for name in names} - site.files_read()
    if unlogged:
        raise BenchError(f"the log shows no decision for {len(unlogged)} of the files")


@contextmanager
def in_a_running_box(
    site: Site, command: str, expected: Sequence[str]
) -> Iterator[Pair]:
    """`bash -c command` from the agent, beside the same on a copy of the project."""
    shutil.copytree(site.project, site.native_project, dirs_exist_ok=True)
    with site.workers() as (boxed, native):
        yield Pair(lambda: boxed.run(command), lambda: native.run(command), expected)
        (site.project / "late").mkdir()
        (site.project / "late/.env").write_text("KEY=secret\n")
        refusal = boxed.run("cat late/.env").output
        if "[policy: no_env]" not in refusal or "KEY=" in refusal:
            raise BenchError(
                f"the measured box does not enforce its policy:\n{refusal}"
            )


def write_tree(site: Site) -> list[str]:
    """The same text files every time, of 2 KB on average. Returns their relative paths."""
    generator = random.Random(1)
    names = [
        f"src/{number // FILES_PER_FOLDER:03}/{number:04}.txt"
        for number in range(FILES)
    ]
    for name in names:
        path = site.project / name
        path.parent.mkdir(parents=True, exist_ok=True)
        lines = range(generator.randint(1, 64))
        path.write_text("".join(f"{generator.randbytes(31).hex()}\n" for _ in lines))
        os.utime(path, (LONG_AGO, LONG_AGO))
    return names


def transfer(key: str, title: str, version: str, options: str, path: str) -> Row:
    set_up = Transfer(version, options, path).set_up
    return Row(key, f"{title}, HTTP/{version}", "direct", 3, set_up)


DOWN = "-o /dev/null -w '%{size_download}'"
UP = "-T ../files/big"
CHUNKED = "-T - <../files/big"
# nghttpd does not say how much it has read.
SENT = "-w '%{size_upload}'"

ROWS = [
    Row("start", "Start to exit of `true`", "bubblewrap", 50, box_start),
    Row("command", "`bash -c 'cat small-file'`", "plain bash", 300, small_command),
    Row("git", f"`git status`, {FILES:,} files", "native", 30, git_status),
    Row("grep", f"`grep -r`, {FILES:,} files", "native", 15, recursive_grep),
    transfer("down", "Download", "1.1", DOWN, "/files/big"),
    transfer("up", "Upload", "1.1", UP, "/count"),
    transfer("chunked", "Chunked upload", "1.1", CHUNKED, "/count"),
    transfer("down2", "Download", "2", DOWN, "/files/big"),
    transfer("up2", "Upload", "2", f"{UP} {SENT}", "/files/empty"),
    Row("mcp", f"{CALLS:,} MCP calls on stdio", "direct", 10, calls),
    Row("catalog", f"MCP catalog of {TOOLS:,} tools", "direct", 10, catalog),
    *(
        Row(
            f"kill-{name}",
            f"A call after SIGKILL of {name}",
            "no kill",
            15,
            Recovery(name).set_up,
        )
        for name in SERVICES
    ),
]
