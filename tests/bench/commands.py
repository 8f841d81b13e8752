"""A small command in a running box."""

from collections.abc import Iterator
from contextlib import contextmanager

from measure import Pair
from site_under_test import Site

SMALL = "cat small-file"
SAYS = ["hello"]


def write_small_file(site: Site) -> None:
    (site.project / "small-file").write_text("hello\n")


@contextmanager
def small_command(site: Site) -> Iterator[Pair]:
    write_small_file(site)
    with site.workers() as (boxed, native):
        yield Pair(lambda: boxed.run(SMALL), lambda: native.run(SMALL), SAYS)
