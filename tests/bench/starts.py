"""From the start of a sandbox to the exit of `true` in it."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

from measure import BenchError, Pair, Sample, Side
from site_under_test import Site

MOUNTS = "/proc/self/ns/mnt"


def box_start(site: Site) -> Side:
    """The box has run once before."""
    site.configure(["true"])
    site.must_run(site.verb("run"))
    return lambda: without_report(site.run(site.verb("run")))


def without_report(sample: Sample) -> Sample:
    """What a sandbox says as it starts is no part of the result."""
    return replace(sample, output="") if sample.status == 0 else sample


@dataclass(frozen=True)
class Start:
    peer: Callable[[], list[str]]

    @contextmanager
    def set_up(self, site: Site) -> Iterator[Pair]:
        peer = self.peer()
        said = site.must_run([*peer, "readlink", MOUNTS], site.native_project)
        if "mnt:[" not in said or os.readlink(MOUNTS) in said:
            raise BenchError(f"{peer} did not run its command in a sandbox:\n{said}")

        def start_peer() -> Sample:
            return without_report(site.run([*peer, "true"], site.native_project))

        yield Pair(box_start(site), start_peer, expected=[])
