"""Measures Bulkhead beside its peers and prints one table. See docs/performance.md."""

import argparse
import os
import platform
import sys
import tempfile
import time
from pathlib import Path

import decider_rows
from measure import BenchError, Pair, compare
from memory import OPENS_PER_COMMAND
from rows import Row, all_rows
from table import Line, markdown
from test_box import Sizes, TestBox


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add(
        "--bin",
        type=Path,
        required=True,
        metavar="DIR",
        help="the folder of the binaries",
    )
    add("--only", action="append", metavar="ROW", help="run only this row")
    add("--runs", type=int, help="timed runs of each side, for every row")
    add("--mebibytes", type=int, default=1024, help="the size of each HTTPS transfer")
    add("--files", type=int, default=5000, help="the size of the tree")
    add("--opens", type=int, default=1_000_000, help="how many `grow-memory` makes")
    add(
        "--decider-rows",
        type=Path,
        metavar="FILE",
        help="what the decider's benchmark printed",
    )
    arguments = parser.parse_args()
    for name in ("runs", "mebibytes", "files", "opens"):
        value = getattr(arguments, name)
        if value is not None and value < 1:
            parser.error(f"--{name} must be at least 1")
    if arguments.opens % (10 * OPENS_PER_COMMAND):
        parser.error(f"--opens must be a multiple of {10 * OPENS_PER_COMMAND}")
    if not (arguments.bin / "bulkhead").is_file():
        parser.error(
            f"{arguments.bin} holds no bulkhead; build it with `cargo build --release`"
        )
    return arguments


def measure_row(row: Row, bulkhead: Path, runs: int, sizes: Sizes) -> Line:
    print(f"measuring {row.key}", end="", file=sys.stderr, flush=True)
    start = time.monotonic()
    try:
        with (
            tempfile.TemporaryDirectory(prefix="bulkhead-bench-") as folder,
            row.set_up(TestBox(bulkhead, Path(folder).resolve(), sizes)) as job,
        ):
            result = compare(job, runs) if isinstance(job, Pair) else job
    finally:
        print(f": {time.monotonic() - start:.0f} s", file=sys.stderr)
    return Line(row.key, row.title, row.peer, row.goal, result, row.is_memory)


def report(arguments: argparse.Namespace) -> None:
    sizes = Sizes(arguments.mebibytes, arguments.files, arguments.opens)
    rows = all_rows(sizes)
    given, given_remarks = (
        decider_rows.read(arguments.decider_rows)
        if arguments.decider_rows
        else ([], [])
    )
    titles = {line.key: line.title for line in given}
    keys = [*(row.key for row in rows), *titles, *(key for key, _ in given_remarks)]
    chosen = arguments.only or keys
    if unknown := [key for key in chosen if key not in keys]:
        raise BenchError(
            f"there is no row `{unknown[0]}`; choose from {', '.join(dict.fromkeys(keys))}"
        )
    rows = [row for row in rows if row.key in chosen]
    for row in rows:
        for find in row.needs:
            find()

    load = os.getloadavg()[0]
    bulkhead = arguments.bin.resolve() / "bulkhead"
    lines = [
        measure_row(row, bulkhead, arguments.runs or row.runs, sizes) for row in rows
    ]
    lines += [line for line in given if line.key in chosen]
    remarks = [(it.title, it.result.remark) for it in lines if it.result.remark]
    remarks += [
        (titles.get(key, key), text) for key, text in given_remarks if key in chosen
    ]

    print(markdown(lines))
    if remarks:
        print("".join(f"\n- {title}: {text}" for title, text in remarks))
    print(
        f"\nMedians, with the middle half of the runs in brackets. {platform.machine()}, "
        f"{os.cpu_count()} cores, load {load:.1f} at the start."
    )


def main() -> None:
    try:
        report(parse_arguments())
    except BenchError as error:
        sys.exit(f"bench: {error}")


if __name__ == "__main__":
    main()
