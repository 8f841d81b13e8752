"""The rows that search, compare and unpack a tree of small files."""

import itertools
import os
import random
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path

import programs
from measure import WARM_UP_RUNS, BenchError, Pair, Sample
from open_audit import OpenAudit
from test_box import TestBox, Worker

FILES_PER_FOLDER = 50
# Git rereads a file that is as new as its index, so the tree is dated well before.
LONG_AGO = 1_600_000_000
# This outlasts every lease, and the 1 s for which the kernel caches a folder's lookup.
PAUSE_SECONDS = 1.5


def write_tree(project: Path, files: int) -> list[str]:
    """Writes the same text files every time, of 2 KB on average, and returns their
    paths.
    """
    generator = random.Random(1)
    names = [
        f"src/{number // FILES_PER_FOLDER:03}/{number:04}.txt"
        for number in range(files)
    ]
    for name in names:
        path = project / name
        path.parent.mkdir(parents=True, exist_ok=True)
        lines = range(generator.randint(1, 64))
        path.write_text("".join(f"{generator.randbytes(31).hex()}\n" for _ in lines))
        os.utime(path, (LONG_AGO, LONG_AGO))
    return names


@dataclass(frozen=True)
class Job:
    """A command for a tree that has been written."""

    command: str
    expected: list[str]
    # The files that it opens, once each.
    opens: list[str]

    @contextmanager
    def audited(
        self, test_box: TestBox, boxed: Worker
    ) -> Iterator[Callable[[], Sample]]:
        if not self.opens:
            yield lambda: boxed.run(self.command)
            return
        audit = OpenAudit(test_box, boxed, self.opens)
        yield lambda: audit.run(self.command)
        audit.check()


Prepare = Callable[[TestBox, int], Job]


def git_status(test_box: TestBox, files: int) -> Job:
    git = [
        programs.git(),
        "-c",
        "user.name=Bench",
        "-c",
        "user.email=bench@example.com",
    ]
    names = write_tree(test_box.project, files)
    for words in ("init", "add .", "-c gc.auto=0 commit -qm Files"):
        test_box.must_run([*git, *words.split()], test_box.project)
    (test_box.project / names[0]).write_text("edited\n")
    (test_box.project / "new.txt").write_text("new\n")
    return Job("git status --porcelain", [f" M {names[0]}", "?? new.txt"], opens=[])


def recursive_grep(test_box: TestBox, files: int) -> Job:
    names = write_tree(test_box.project, files)
    marked = names[::500]
    for name in marked:
        with (test_box.project / name).open("a") as file:
            file.write("NEEDLE\n")
    return Job("grep -r NEEDLE src", [f"{name}:NEEDLE" for name in marked], names)


def beside_native(
    prepare: Prepare, pause: float = 0
) -> Callable[[TestBox], AbstractContextManager[Pair]]:
    @contextmanager
    def set_up(test_box: TestBox) -> Iterator[Pair]:
        job = prepare(test_box, test_box.sizes.files)
        with (
            test_box.workers() as (boxed, native),
            job.audited(test_box, boxed) as ours,
        ):
            yield Pair(
                ours,
                lambda: native.run(job.command),
                job.expected,
                warm_up_runs=1 if pause else WARM_UP_RUNS,
                pause=pause,
            )

    return set_up


def contents(folder: Path) -> dict[Path, tuple[bytes, int, float]]:
    found = {}
    for path in folder.rglob("*"):
        if path.is_file():
            about = path.stat()
            found[path.relative_to(folder)] = (
                path.read_bytes(),
                about.st_mode,
                about.st_mtime,
            )
    return found


@contextmanager
def unpack(test_box: TestBox) -> Iterator[Pair]:
    source = test_box.home / "source"
    write_tree(source, test_box.sizes.files)
    test_box.must_run(
        [programs.tar(), "-cf", str(test_box.project / "tree.tar"), "src"], source
    )
    packed = contents(source)
    numbers = itertools.count()

    # Nothing is removed before the row ends, so no run pays for an earlier one's removal.
    def into_a_new_folder(worker: Worker, project: Path) -> Sample:
        folder = project / f"unpacked-{next(numbers)}"
        folder.mkdir()
        # Only root's tar would set owners.
        sample = worker.run(f"tar -xpf tree.tar --no-same-owner -C {folder.name}")
        if sample.status == 0 and contents(folder) != packed:
            raise BenchError(f"{folder} does not hold what was packed")
        return sample

    with test_box.workers() as (boxed, native):
        yield Pair(
            lambda: into_a_new_folder(boxed, test_box.project),
            lambda: into_a_new_folder(native, test_box.native_project),
            expected=[],
            warm_up_runs=1,
        )
