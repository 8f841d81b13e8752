"""Times two ways of doing one job, and checks that both did it."""

import shlex
import shutil
import signal
import statistics
import subprocess
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from types import FrameType

WARM_UP_RUNS = 3
DEADLINE_SECONDS = 120


class BenchError(Exception):
    """Why no figure can be given."""


@dataclass(frozen=True)
class Sample:
    """One run. `output` is standard output and standard error together."""

    seconds: float
    status: int
    output: str


@dataclass(frozen=True)
class Pair:
    """One job, done with Bulkhead and with its peer. Both must print the `expected` lines."""

    ours: Callable[[], Sample]
    theirs: Callable[[], Sample]
    expected: Sequence[str]
    warm_up_runs: int = WARM_UP_RUNS
    # A line under the table, made from the two timings while the box still runs.
    remark: Callable[["Timing", "Timing"], str] | None = None


@dataclass(frozen=True)
class Timing:
    """In seconds."""

    lower_quartile: float
    median: float
    upper_quartile: float

    @staticmethod
    def of(samples: list[float]) -> "Timing":
        if len(samples) == 1:
            return Timing(*samples * 3)
        return Timing(*statistics.quantiles(samples, n=4, method="inclusive"))

    def __str__(self) -> str:
        low, high = self.lower_quartile * 1000, self.upper_quartile * 1000
        return f"{self.median * 1000:.1f} ({low:.1f} to {high:.1f})"


def compare(pair: Pair, runs: int) -> tuple[Timing, Timing]:
    """The sides take turns, and swap places each round, so that a busy moment costs both."""
    ours: list[float] = []
    theirs: list[float] = []
    sides = [("Bulkhead", pair.ours, ours), ("the peer", pair.theirs, theirs)]
    expected = sorted(pair.expected)
    for _ in range(pair.warm_up_runs + runs):
        for name, run, times in sides:
            sample = run()
            if sample.status != 0 or sorted(sample.output.splitlines()) != expected:
                raise BenchError(
                    f"{name} gave a wrong result, with status {sample.status}:\n"
                    f"{sample.output[:2000]}"
                )
            times.append(sample.seconds)
        sides.reverse()
    return Timing.of(ours[pair.warm_up_runs :]), Timing.of(theirs[pair.warm_up_runs :])


@contextmanager
def deadline(what: str) -> Iterator[None]:
    """Bounds a wait. The `timeout` of `subprocess` polls, which would show in the figures."""

    def expire(_number: int, _frame: FrameType | None) -> None:
        raise BenchError(f"`{what}` did not end within {DEADLINE_SECONDS} seconds")

    signal.signal(signal.SIGALRM, expire)
    signal.alarm(DEADLINE_SECONDS)
    try:
        yield
    finally:
        signal.alarm(0)


def timed(command: Sequence[str], folder: Path, environment: dict[str, str]) -> Sample:
    with deadline(shlex.join(command)):
        start = time.perf_counter()
        done = subprocess.run(
            command,
            cwd=folder,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            check=False,
        )
        seconds = time.perf_counter() - start
    return Sample(seconds, done.returncode, done.stdout.decode(errors="replace"))


def require(program: str, package: str) -> str:
    found = shutil.which(program)
    if found is None:
        raise BenchError(f"{program} is missing; install the package `{package}`")
    return found
