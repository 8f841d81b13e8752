"""Checks that a box's log holds a permit for every open that its commands made."""

import itertools
import json
import subprocess
import time
from collections import Counter
from collections.abc import Sequence

from measure import BenchError, Sample, deadline
from test_box import TestBox, Worker

# The log drops the oldest reads in the end, and an open may come with a lookup. So it is read in
# stretches of at most this many opens.
STRETCH = 150_000
# This is longer than a record can take to reach the log.
SETTLE_SECONDS = 1.2
STRETCH_NUMBERS = itertools.count()


class OpenAudit:
    """Counts a worker's opens, and compares them with the log one stretch at a time. A
    stretch begins with the open of a marker file.
    """

    def __init__(self, test_box: TestBox, boxed: Worker, names: Sequence[str]) -> None:
        self.test_box = test_box
        self.boxed = boxed
        self.paths = [f"~/project/{name}" for name in names]
        self._begin_stretch()

    def run(self, command: str, passes: int = 1) -> Sample:
        """Runs a command that opens each of the files `passes` times."""
        if self.passes and (self.passes + passes) * len(self.paths) > STRETCH:
            self.check()
            self._begin_stretch()
        self.passes += passes
        return self.boxed.run(command)

    def check(self) -> None:
        time.sleep(SETTLE_SECONDS)
        permits = self._permits()
        wrong = [path for path in self.paths if permits[path] != self.passes]
        if wrong:
            raise BenchError(
                f"the log's permits differ from the opens for {len(wrong)} files: "
                f"{wrong[0]} was opened {self.passes} times, and has {permits[wrong[0]]}"
            )

    def _begin_stretch(self) -> None:
        self.passes = 0
        self.marker = f"stretch-{next(STRETCH_NUMBERS)}"
        (self.test_box.project / self.marker).touch()
        self.boxed.run(f"cat {self.marker}").checked("Bulkhead", [])
        time.sleep(SETTLE_SECONDS)

    def _permits(self) -> Counter[str]:
        """How often the reading of each file was permitted in this stretch."""
        permits: Counter[str] | None = None
        command = self.test_box.verb("log", "--json")
        with (
            deadline("bulkhead log"),
            subprocess.Popen(
                command,
                cwd=self.test_box.project,
                env=self.test_box.environment,
                stdout=subprocess.PIPE,
            ) as log,
        ):
            assert log.stdout is not None
            for decision in (
                json.loads(it) for it in log.stdout if b"read_content" in it
            ):
                if (decision["verdict"], decision.get("operation")) != (
                    "permit",
                    "read_content",
                ):
                    continue
                if permits is not None:
                    permits[decision["resource"]] += 1
                elif decision["resource"] == f"~/project/{self.marker}":
                    permits = Counter()
        if log.returncode != 0:
            raise BenchError(f"`bulkhead log` exited with {log.returncode}")
        if permits is None:
            raise BenchError("the log has lost the start of the runs; lower --files")
        return permits
