"""Measures Bulkhead beside its peers and prints one table. See docs/performance.md."""

import argparse
import os
import platform
import sys
import tempfile
from pathlib import Path

from measure import BenchError, compare
from rows import ROWS, Row
from site_under_test import Site

HEADINGS = ("Measure", "Bulkhead, ms", "Beside", "Its time, ms", "Ratio")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--bin",
        type=Path,
        required=True,
        metavar="DIR",
        help="the folder of the binaries",
    )
    parser.add_argument(
        "--only",
        action="append",
        choices=[row.key for row in ROWS],
        help="run only this row",
    )
    parser.add_argument(
        "--runs", type=int, help="timed runs of each side, for every row"
    )
    parser.add_argument(
        "--mebibytes", type=int, default=1024, help="the size of each HTTPS transfer"
    )
    arguments = parser.parse_args()
    if arguments.mebibytes < 1:
        parser.error("--mebibytes must be at least 1")
    if arguments.runs is not None and arguments.runs < 1:
        parser.error("--runs must be at least 1")
    if not (arguments.bin / "bulkhead").is_file():
        parser.error(
            f"{arguments.bin} holds no bulkhead; build it with `cargo build --release`"
        )
    return arguments


def measure_row(
    row: Row, bulkhead: Path, runs: int, mebibytes: int
) -> tuple[tuple[str, ...], str]:
    """The cells of the row, and its lines for under the table."""
    print(f"measuring {row.key}: {runs} runs of each side", file=sys.stderr)
    with tempfile.TemporaryDirectory(prefix="bulkhead-bench-") as folder:
        site = Site(bulkhead, Path(folder).resolve(), mebibytes)
        with row.set_up(site) as pair:
            ours, theirs = compare(pair, runs)
            remark = (
                f"\n- {row.title}: {pair.remark(ours, theirs)}" if pair.remark else ""
            )
    cells = (
        row.title,
        str(ours),
        row.peer,
        str(theirs),
        f"{ours.median / theirs.median:.1f}x",
    )
    return cells, remark


def markdown(rows: list[tuple[str, ...]]) -> str:
    widths = [max(map(len, column)) for column in zip(HEADINGS, *rows)]
    lines = [HEADINGS, tuple("-" * width for width in widths), *rows]
    return "\n".join(
        "| " + " | ".join(map(str.ljust, line, widths)) + " |" for line in lines
    )


def main() -> None:
    arguments = parse_arguments()
    bulkhead = arguments.bin.resolve() / "bulkhead"
    chosen = [row for row in ROWS if not arguments.only or row.key in arguments.only]
    load = os.getloadavg()[0]
    try:
        rows = [
            measure_row(row, bulkhead, arguments.runs or row.runs, arguments.mebibytes)
            for row in chosen
        ]
    except BenchError as error:
        sys.exit(f"bench: {error}")
    print(markdown([cells for cells, _ in rows]))
    if remarks := "".join(remark for _, remark in rows):
        print(remarks)
    print(
        f"\nMedians, with the middle half of the runs in brackets. {platform.machine()}, "
        f"{os.cpu_count()} cores, load {load:.1f} at the start."
    )


if __name__ == "__main__":
    main()
