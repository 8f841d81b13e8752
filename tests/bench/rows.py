"""What is measured. To add a row, write its set-up and list it here."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass

import growth
import installs
import mcp_calls
import memory
import programs
import recovery
import undo_cost
from cargo_build import clean_build
from commands import SMALL_COMMAND, small_command
from goals import A_THIRD, AHEAD, Goal, adds_at_most, at_most, share_of_speed
from latency import added_latency
from mcp_server import TOOLS
from measure import Pair, Result
from starts import Start
from test_box import Sizes, TestBox
from transfers import Transfer
from trees import beside_native, git_status, recursive_grep, unpack

DOWN = "-o /dev/null -w '%{size_download}'"
UP = "-T ../files/big"
CHUNKED = "-T - <../files/big"
# nghttpd does not say how much it has read.
SENT = "-w '%{size_upload}'"
HTTPS_TOOLS = (programs.curl, programs.openssl)


@dataclass(frozen=True)
class Row:
    """One line of the table: its name for --only, its labels, and how to measure it."""

    key: str
    title: str
    peer: str
    goal: Goal | None
    runs: int
    # Yields two sides to compare, or figures that it has taken itself.
    set_up: Callable[[TestBox], AbstractContextManager[Pair | Result]]
    # Functions of `programs`, which find what the row runs before any row is measured.
    needs: Sequence[Callable[[], object]] = ()
    is_memory: bool = False


def all_rows(sizes: Sizes) -> list[Row]:
    return [
        *command_rows(),
        *package_rows(),
        *file_rows(sizes),
        *undo_rows(sizes),
        *network_rows(),
        *mcp_rows(),
        *memory_rows(sizes),
        *growth_rows(sizes),
        *recovery_rows(),
    ]


def command_rows() -> Iterator[Row]:
    for key, name, peer, goal, runs in (
        ("start", "bubblewrap", programs.bubblewrap, at_most(5), 50),
        ("start-codex", "`codex sandbox`", programs.codex, AHEAD, 20),
        ("start-srt", "`srt`", programs.srt, AHEAD, 7),
    ):
        yield Row(
            key, "Start to exit of `true`", name, goal, runs, Start(peer).set_up, [peer]
        )
    bare = Start(programs.bubblewrap, is_default=False)
    title = "The same with a config, and no preset"
    yield Row(
        "start-config", title, "bubblewrap", at_most(5), 50, bare.set_up, [bare.peer]
    )
    yield Row(
        "command",
        f"`bash -c '{SMALL_COMMAND}'`",
        "plain bash",
        at_most(3),
        300,
        small_command,
    )


def package_rows() -> Iterator[Row]:
    needs = [programs.node_folder, programs.packages, programs.pnpm, programs.uv]
    for key, title, goal, job in (
        ("npm", "`npm ci` from a warm cache", 1.2, installs.NPM),
        ("node", "Node loading those packages", 1.2, installs.LOAD),
        ("packages-grep", "`grep -r` in `node_modules`", 1.5, installs.SEARCH),
        ("packages-remove", "`rm -rf node_modules`", 1.5, installs.REMOVE),
        ("pnpm", "`pnpm install` from a warm store", 1.5, installs.PNPM),
        ("uv", "`uv pip install` from a warm cache", 1.5, installs.UV),
    ):
        yield Row(key, title, "native", at_most(goal), 7, job.set_up, needs)


def file_rows(sizes: Sizes) -> Iterator[Row]:
    files = f"{sizes.files:,} files"
    for key, command, prepare, factor, goal in (
        ("git", "git status", git_status, 1, 3),
        ("git-large", "git status", git_status, growth.FACTOR, 3),
        ("grep", "grep -r", recursive_grep, 1, 6),
    ):
        title = f"`{command}`, {factor * sizes.files:,} files"
        set_up = beside_native(prepare, factor)
        yield Row(key, title, "native", at_most(goal), 7, set_up, [programs.git])
    yield Row(
        "unpack", f"Unpacking {files}", "native", at_most(7), 5, unpack, [programs.tar]
    )
    needs_rust = [programs.rust_folder]
    yield Row(
        "cargo",
        "A clean `cargo build`",
        "native",
        at_most(1.05),
        7,
        clean_build,
        needs_rust,
    )


def undo_rows(sizes: Sizes) -> Iterator[Row]:
    peer = "with undo off"
    for key, verb, command, goal in (
        ("undo-rewrite", "Rewriting", undo_cost.REWRITE, at_most(1.25)),
        ("undo-remove", "Removing", undo_cost.REMOVE, at_most(1.25)),
        ("undo-read", "Reading", undo_cost.READ, at_most(1.05)),
    ):
        set_up = undo_cost.with_and_without_undo(command)
        yield Row(key, f"{verb} {sizes.files:,} files", peer, goal, 7, set_up)
    yield Row("undo-start", "Start to exit", peer, at_most(1.05), 50, undo_cost.start)


def network_rows() -> Iterator[Row]:
    title = "Latency added to a keep-alive HTTPS request"
    needs = [*HTTPS_TOOLS, programs.mitmdump]
    yield Row("latency", title, "mitmproxy", A_THIRD, 5, added_latency, needs)
    for key, title, transfer in (
        ("down", "Download", Transfer("1.1", DOWN, "/files/big")),
        ("up", "Upload", Transfer("1.1", UP, "/count")),
        ("chunked", "Chunked upload", Transfer("1.1", CHUNKED, "/count")),
        ("down2", "Download", Transfer("2", DOWN, "/files/big")),
        ("up2", "Upload", Transfer("2", f"{UP} {SENT}", "/files/empty")),
    ):
        title += f", HTTP/{transfer.version}"
        needs = [*HTTPS_TOOLS, *([programs.nghttpd] if transfer.version == "2" else [])]
        yield Row(key, title, "direct", share_of_speed(0.6), 3, transfer.set_up, needs)


def mcp_rows() -> Iterator[Row]:
    title = f"{mcp_calls.CALLS:,} MCP calls on stdio"
    yield Row(
        "mcp", title, "direct", adds_at_most(0.5, mcp_calls.CALLS), 10, mcp_calls.calls
    )
    yield Row(
        "catalog",
        f"MCP catalog of {TOOLS:,} tools",
        "direct",
        None,
        10,
        mcp_calls.catalog,
    )


def memory_rows(sizes: Sizes) -> Iterator[Row]:
    title = "Idle memory (PSS)"
    yield Row(
        "memory",
        title,
        "`srt`",
        at_most(0.5),
        3,
        memory.idle,
        [programs.srt],
        is_memory=True,
    )
    title, peer = (
        f"Memory (PSS) after {sizes.opens:,} opens",
        f"after {sizes.opens // 10:,}",
    )
    yield Row(
        "grow-memory",
        title,
        peer,
        at_most(1.1),
        1,
        memory.after_many_opens,
        is_memory=True,
    )


def growth_rows(sizes: Sizes) -> Iterator[Row]:
    goal = at_most(growth.FACTOR)
    grep, git = growth.more_files(recursive_grep), growth.more_files(git_status)
    for key, job, count, things, runs, set_up in (
        ("grep", "`grep -r`", sizes.files, "files", 2, grep),
        ("git", "`git status`", sizes.files, "files", 3, git),
        (
            "rules-start",
            "Start to exit of `true`",
            growth.RULES,
            "rules",
            15,
            growth.more_rules_at_start,
        ),
        (
            "rules-command",
            f"`{SMALL_COMMAND}`",
            growth.RULES,
            "rules",
            100,
            growth.more_rules_for_a_command,
        ),
        (
            "commands",
            f"`{SMALL_COMMAND}`",
            growth.COMMANDS,
            "at once",
            10,
            growth.more_commands,
        ),
    ):
        title = f"{job}, {growth.FACTOR * count:,} {things}"
        needs = [programs.git] if set_up is git else []
        yield Row(
            f"grow-{key}", title, f"{count:,} {things}", goal, runs, set_up, needs
        )


def recovery_rows() -> Iterator[Row]:
    for name in recovery.CALLS:
        title = f"A call after SIGKILL of {name}"
        yield Row(
            f"kill-{name}", title, "no kill", None, 7, recovery.Recovery(name).set_up
        )
