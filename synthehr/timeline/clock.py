"""Time in a timeline. A clock counts seconds from the midnight before the record starts.

Records keep to grids: whole days since admission, dates without a time, hourly rounds. A gap therefore names
a grid and a number of its points to advance, and an instant belongs to the first of these grids that it lies on:

    whole days since the start, midnight, the beat, the hour, the minute, the second

The beat is the minute past the hour of the latest instant that came a whole number of hours after another.
"""

import numpy as np

from synthehr.conventions import DAY, HOUR, MINUTE, YEAR

MAX_CLOCK = 125 * YEAR
PERIODS = (DAY, DAY, HOUR, HOUR, MINUTE, 1)
SINCE_START, BEAT = 0, 2


def beats(clock: np.ndarray, opens: np.ndarray) -> np.ndarray:
    """Return the beat after every step of whole timelines. `opens` marks each timeline's first step."""
    gap = np.diff(clock, prepend=0)
    moved = opens | (gap > 0) & (gap % HOUR == 0)
    return (clock[moved] % HOUR)[np.cumsum(moved) - 1]
