"""The rows that time a sandbox from its start to the exit of `true` in it."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

import programs
from measure import BenchError, Pair, Sample, Side
from test_box import TestBox

MOUNTS = "/proc/self/ns/mnt"


def box_start(test_box: TestBox) -> Side:
    """Returns a side that starts the box, which is run once beforehand."""
    if test_box.is_default:
        command = test_box.verb("run", "true")
    else:
        test_box.configure(["true"])
        command = test_box.verb("run")
    test_box.must_run(command, test_box.project)
    return lambda: without_report(test_box.run(command, test_box.project))


def without_report(sample: Sample) -> Sample:
    """Drops what a sandbox prints as it starts, which is no part of the result."""
    return replace(sample, output="") if sample.status == 0 else sample


@dataclass(frozen=True)
class Start:
    peer: Callable[[], list[str]]
    is_default: bool = True

    @contextmanager
    def set_up(self, test_box: TestBox) -> Iterator[Pair]:
        peer = self.peer()
        test_box.is_default = self.is_default
        test_box.must_run([programs.git(), "init"], test_box.project)
        said = test_box.must_run([*peer, "readlink", MOUNTS], test_box.native_project)
        if "mnt:[" not in said or os.readlink(MOUNTS) in said:
            raise BenchError(f"{peer} did not run its command in a sandbox:\n{said}")

        def start_peer() -> Sample:
            return without_report(
                test_box.run([*peer, "true"], test_box.native_project)
            )

        yield Pair(box_start(test_box), start_peer, expected=[])
