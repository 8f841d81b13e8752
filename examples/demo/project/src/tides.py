"""When the water is next high."""

from datetime import datetime, timedelta

PERIOD = timedelta(hours=12, minutes=25)


def next_high_water(last: datetime, now: datetime) -> datetime:
    return last + PERIOD * ((now - last) // PERIOD + 1)
