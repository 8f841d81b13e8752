"""The memory of a sandbox's own processes: at rest, and after many decisions."""

import os
import time
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager

import programs
from measure import BenchError, Pair, Result, Sample, Spread, deadline
from open_audit import OpenAudit
from processes import process_tree, proportional_mebibytes
from test_box import TestBox

REST_SECONDS = 2
FILES = 1000
PASSES = 10
OPENS_PER_COMMAND = FILES * PASSES


def own_mebibytes(sandbox: int, agent: str, services: Collection[int] = ()) -> float:
    """The PSS of all of the sandbox's processes but the one that is named `agent`."""
    processes = process_tree(sandbox)
    own = [pid for pid, name in processes.items() if name != agent]
    if len(own) != len(processes) - 1 or not set(services) <= set(own):
        raise BenchError(
            f"these are not one {agent} and its whole sandbox: {processes}"
        )
    return sum(map(proportional_mebibytes, own))


@contextmanager
def idle(test_box: TestBox) -> Iterator[Pair]:
    """Each sandbox runs alone. Its agent is `cat`, which shows that it is up and then waits."""

    def at_rest(command: Sequence[str], is_box: bool) -> Sample:
        with test_box.piped_process(command, test_box.native_project) as process:
            assert process.stdin is not None and process.stdout is not None
            with deadline("cat"):
                os.write(process.stdin.fileno(), b"ready\n")
                said = process.stdout.readline().decode()
            if not said:
                raise BenchError(f"{command} ended before its agent had answered")
            time.sleep(REST_SECONDS)
            services = test_box.services().values() if is_box else ()
            mebibytes = own_mebibytes(process.pid, "cat", services)
        return Sample(mebibytes, process.returncode, said)

    test_box.configure(["cat"])
    test_box.must_run(test_box.verb("run"))
    yield Pair(
        lambda: at_rest(test_box.verb("run"), is_box=True),
        lambda: at_rest([*programs.srt(), "cat"], is_box=False),
        expected=["ready"],
        warm_up_runs=0,
    )


@contextmanager
def after_many_opens(test_box: TestBox) -> Iterator[Result]:
    """One box, measured after a tenth of the opens and after all. It is not repeated."""
    names = [f"many/{number}" for number in range(FILES)]
    (test_box.project / "many").mkdir()
    for name in names:
        (test_box.project / name).write_text("\n")
    command = f"cat {'many/* ' * PASSES}| wc -l"
    expected = [str(OPENS_PER_COMMAND)]
    tenth = test_box.sizes.opens // OPENS_PER_COMMAND // 10

    with test_box.box() as boxed:

        def after(commands: int) -> Spread:
            for _ in range(commands - 1):
                boxed.run(command).checked("Bulkhead", expected)
            # Reading all of the log would take longer than writing it, so only its end is read.
            time.sleep(REST_SECONDS)
            audit = OpenAudit(test_box, boxed, names)
            audit.run(command, PASSES).checked("Bulkhead", expected)
            audit.check()
            services = test_box.services().values()
            return Spread.of([own_mebibytes(boxed.process.pid, "worker.sh", services)])

        early = after(tenth)
        yield Result(ours=after(9 * tenth), theirs=early)
