"""Prints the results as Markdown."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from goals import Goal, ratio
from measure import Result, Spread

HEADINGS = ("Measure", "Bulkhead", "Beside", "Its figure", "Comparison", "Goal", "Met")


@dataclass(frozen=True)
class Line:
    key: str
    title: str
    peer: str
    goal: Goal | None
    result: Result
    is_memory: bool = False

    def cells(self) -> tuple[str, ...]:
        ours, theirs = self.result.ours, self.result.theirs
        medians = ours.median, theirs.median
        judged = (ratio(*medians), "", "")
        if self.goal:
            met = "yes" if self.goal.is_met(*medians) else "no"
            judged = (self.goal.reached(*medians), self.goal.text, met)
        return (
            self.title,
            self._figure(ours),
            self.peer,
            self._figure(theirs),
            *judged,
        )

    def _figure(self, spread: Spread) -> str:
        """Formats the median and the quartiles to three significant digits."""
        if self.is_memory:
            unit, scale = "MiB", 1.0
        elif abs(spread.median) < 1e-4:
            unit, scale = "µs", 1e6
        else:
            unit, scale = "ms", 1e3
        places = max(0, 2 - math.floor(math.log10(abs(spread.median) * scale or 1)))
        low, median, high = (
            f"{amount * scale:,.{places}f}"
            for amount in (spread.lower_quartile, spread.median, spread.upper_quartile)
        )
        return (
            f"{median} {unit}" if low == high else f"{median} {unit} ({low} to {high})"
        )


def markdown(lines: Sequence[Line]) -> str:
    rows = [line.cells() for line in lines]
    widths = [max(map(len, column)) for column in zip(HEADINGS, *rows)]
    rows = [HEADINGS, tuple("-" * width for width in widths), *rows]
    return "\n".join(
        "| " + " | ".join(map(str.ljust, row, widths)) + " |" for row in rows
    )
