"""Reads what the decider's own benchmark has printed, which is one JSON object a line.

{"key", "title", "peer", "ours": [q1, median, q3], "theirs": [q1, median, q3]}, in seconds
{"key", "remark"}, for under the table
"""

import json
import math
from pathlib import Path

from goals import at_most, faster
from measure import BenchError, Result, Spread
from table import Line

# By the start of the key.
GOALS = {
    "decision": faster(15),
    **dict.fromkeys(("count", "sum", "formerly", "since"), at_most(2)),
    **dict.fromkeys(("rules", "restart"), at_most(10)),
}


def spread(seconds: list[float]) -> Spread:
    low, median, high = seconds
    if not 0 < low <= median <= high < math.inf:
        raise ValueError(f"{seconds} are not quartiles of a time")
    return Spread(low, median, high)


def read(path: Path) -> tuple[list[Line], list[tuple[str, str]]]:
    """The rows, and the remarks with their keys."""
    try:
        texts = path.read_text().splitlines()
    except (OSError, UnicodeError) as error:
        raise BenchError(f"cannot read the decider's rows: {error}") from error
    lines, remarks = [], []
    for number, text in enumerate(texts, 1):
        try:
            row = json.loads(text)
            key = str(row["key"])
            if "remark" in row:
                remarks.append((key, str(row["remark"])))
            if "ours" in row or "remark" not in row:
                goal = next(
                    (it for start, it in GOALS.items() if key.startswith(start)), None
                )
                result = Result(spread(row["ours"]), spread(row["theirs"]))
                lines.append(
                    Line(key, str(row["title"]), str(row["peer"]), goal, result)
                )
        except (KeyError, TypeError, ValueError) as error:
            raise BenchError(
                f"{path}:{number} is not a row or a remark: {error!r}"
            ) from error
    if not lines:
        raise BenchError(f"{path} holds no row")
    return lines, remarks
