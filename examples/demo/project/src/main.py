"""Prints the next high water, given the time of an earlier one."""

import sys
from datetime import datetime

from tides import next_high_water

last = datetime.fromisoformat(sys.argv[1])
print(next_high_water(last, datetime.now(last.tzinfo)))
