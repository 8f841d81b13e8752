"""The rows that compare a box which saves changes for undo with one which does not."""

import itertools
import shutil
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

from measure import BenchError, Pair, Sample
from test_box import TestBox, Worker
from trees import write_tree

UNDO_OFF = "[undo]\nenabled = false\n"
# Each command is given a fresh copy of the tree, in a folder where the policy permits deletes.
REMOVE = "rm -r target/src"
REWRITE = "cp -r target/new/. target/src"
READ = "grep -rL '' target/src"


def with_and_without_undo(
    command: str,
) -> Callable[[TestBox], AbstractContextManager[Pair]]:
    @contextmanager
    def set_up(test_box: TestBox) -> Iterator[Pair]:
        other = test_box.another("without-undo")
        rounds = itertools.count()

        def run(where: TestBox, worker: Worker) -> Sample:
            # Every file is new to the store in every round, so no run is spared a write.
            (where.project / "target").mkdir(exist_ok=True)
            for folder in ("target/src", "target/new"):
                shutil.rmtree(where.project / folder, ignore_errors=True)
                scratch = where.home / "scratch"
                label = f"{next(rounds)}\n"
                for name in write_tree(scratch, where.sizes.files):
                    with (scratch / name).open("a") as file:
                        file.write(label)
                (scratch / "src").rename(where.project / folder)
            worker.run("sync")
            return worker.run(command)

        with test_box.box() as saving, other.box(UNDO_OFF) as plain:
            yield Pair(
                lambda: run(test_box, saving),
                lambda: run(other, plain),
                expected=[],
                warm_up_runs=1,
            )
        if command != READ:
            check_undo(test_box)

    return set_up


def check_undo(test_box: TestBox) -> None:
    """Checks that the measured box did save the files."""
    shown = test_box.must_run(test_box.verb("diff", "--stat"))
    if f" {test_box.sizes.files} paths changed" not in shown:
        raise BenchError(f"the box did not save its changes:\n{shown[-2000:]}")


@contextmanager
def start(test_box: TestBox) -> Iterator[Pair]:
    other = test_box.another("without-undo")
    test_box.configure(["true"])
    other.configure(["true"], UNDO_OFF)

    def run(where: TestBox) -> Sample:
        sample = where.run(where.verb("run"))
        # The start's own line names the box.
        return Sample(sample.amount, sample.status, "")

    yield Pair(lambda: run(test_box), lambda: run(other), expected=[])
