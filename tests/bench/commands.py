"""The row that times a small command in a running box."""

from collections.abc import Iterator
from contextlib import contextmanager

from measure import Pair
from test_box import TestBox

SMALL_COMMAND = "cat small-file"
SMALL_OUTPUT = ["hello"]


def write_small_file(test_box: TestBox) -> None:
    (test_box.project / "small-file").write_text("hello\n")


@contextmanager
def small_command(test_box: TestBox) -> Iterator[Pair]:
    write_small_file(test_box)
    with test_box.workers() as (boxed, native):
        yield Pair(
            lambda: boxed.run(SMALL_COMMAND),
            lambda: native.run(SMALL_COMMAND),
            SMALL_OUTPUT,
        )
