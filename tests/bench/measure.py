"""Times two ways of doing one job, and checks that both did it."""

import shlex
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
    """Says why a row cannot be measured."""


@dataclass(frozen=True)
class Sample:
    """One run. `output` is standard output and standard error together."""

    # Seconds, or mebibytes in a row that measures memory.
    amount: float
    status: int
    output: str

    def checked(self, who: str, expected: Sequence[str]) -> float:
        """The amount, if the run succeeded and printed these lines, in any order."""
        if self.status != 0 or sorted(self.output.splitlines()) != sorted(expected):
            raise BenchError(
                f"{who} gave a wrong result, with status {self.status}:\n"
                f"{self.output[:2000]}"
            )
        return self.amount


Side = Callable[[], Sample]


@dataclass(frozen=True)
class Spread:
    lower_quartile: float
    median: float
    upper_quartile: float

    @staticmethod
    def of(samples: list[float]) -> "Spread":
        if len(samples) == 1:
            return Spread(*samples * 3)
        return Spread(*statistics.quantiles(samples, n=4, method="inclusive"))


@dataclass(frozen=True)
class Pair:
    """One job, done with Bulkhead and with its peer. Both must print the `expected` lines."""

    ours: Side
    theirs: Side
    expected: Sequence[str]
    warm_up_runs: int = WARM_UP_RUNS
    # A line under the table, made from the two figures while the box still runs.
    remark: Callable[[Spread, Spread], str] | None = None
    # Seconds of rest before each run of either side.
    pause: float = 0
    # A third way to do the job. Each round, its amount is taken from those of the other two.
    baseline: Side | None = None
    # What the peer must print instead, if its job is of another size.
    expected_of_theirs: Sequence[str] | None = None


@dataclass(frozen=True)
class Result:
    ours: Spread
    theirs: Spread
    remark: str | None = None


def compare(pair: Pair, runs: int) -> Result:
    """Measures both sides. They take turns and swap places each round, so that a busy
    moment costs both.
    """
    ours: list[float] = []
    theirs: list[float] = []
    sides = [
        ("Bulkhead", pair.ours, pair.expected, ours),
        ("the peer", pair.theirs, pair.expected_of_theirs or pair.expected, theirs),
    ]
    for _ in range(pair.warm_up_runs + runs):
        base = 0.0
        if pair.baseline:
            base = pair.baseline().checked("the baseline", pair.expected)
        for name, run, expected, amounts in sides:
            time.sleep(pair.pause)
            amounts.append(run().checked(name, expected) - base)
        sides.reverse()
    first, second = (Spread.of(side[pair.warm_up_runs :]) for side in (ours, theirs))
    return Result(first, second, pair.remark(first, second) if pair.remark else None)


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
