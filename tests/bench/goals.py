"""What a row should reach. A goal is judged on the medians, before they are rounded."""

from collections.abc import Callable
from dataclasses import dataclass


def ratio(ours: float, theirs: float) -> str:
    times = ours / theirs
    return f"{times:.2f}x" if times < 10 else f"{times:.1f}x"


@dataclass(frozen=True)
class Goal:
    """A row's target. Both functions take Bulkhead's median and then its peer's."""

    text: str
    is_met: Callable[[float, float], bool]
    # The comparison, in the terms of the goal.
    reached: Callable[[float, float], str] = ratio


def at_most(times: float) -> Goal:
    return Goal(f"at most {times:g}x", lambda ours, theirs: ours <= times * theirs)


def faster(times: float) -> Goal:
    return Goal(
        f"at least {times:g}x faster",
        lambda ours, theirs: ours * times <= theirs,
        lambda ours, theirs: f"{ratio(theirs, ours)} faster",
    )


def share_of_speed(share: float) -> Goal:
    return Goal(
        f"at least {share:.0%}",
        lambda ours, theirs: theirs / ours >= share,
        lambda ours, theirs: f"{theirs / ours:.0%} of its speed",
    )


def adds_at_most(milliseconds: float, calls: int) -> Goal:
    def added(ours: float, theirs: float) -> float:
        return (ours - theirs) / calls * 1000

    return Goal(
        f"at most {milliseconds:g} ms",
        lambda ours, theirs: added(ours, theirs) <= milliseconds,
        lambda ours, theirs: f"{added(ours, theirs):.2f} ms more a call",
    )


AHEAD = Goal("under 1x", lambda ours, theirs: ours < theirs)
A_THIRD = Goal("at most a third", lambda ours, theirs: ours * 3 <= theirs)
