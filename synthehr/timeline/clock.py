"""Time in a timeline. A clock counts seconds from the midnight before the record starts.

Records are kept at several time resolutions: whole days since admission, dates without a time, hourly rounds. A gap
therefore names a resolution and a number of its units to advance. An instant belongs to the first of these
resolutions that it falls on exactly:

    whole days since the start, midnight, the hourly phase, the hour, the minute, the second

The hourly phase is the time past the hour of the latest instant that came a whole number of hours after the one
before it. It keeps rounds at, say, 17 minutes past each hour in step when other events fall between them.
"""

import numpy as np

from synthehr.conventions import DAY, HOUR, MINUTE, YEAR

MAX_CLOCK = 125 * YEAR  # no record is longer than the longest life
PERIODS = (DAY, DAY, HOUR, HOUR, MINUTE, 1)  # the seconds in one unit of each resolution, in the order above
# The two resolutions whose units are not counted from the clock's zero.
SINCE_START = 0
HOURLY_PHASE = 2


def hourly_phases(clock: np.ndarray, is_first: np.ndarray) -> np.ndarray:
    """Return the hourly phase, in seconds past the hour, after every step of whole timelines laid end to end.

    `is_first` marks each timeline's first step, which sets the first phase.
    """
    gap = np.diff(clock, prepend=0)
    sets_phase = is_first | ((gap > 0) & (gap % HOUR == 0))
    latest_setter = np.cumsum(sets_phase) - 1
    return (clock[sets_phase] % HOUR)[latest_setter]


def units_in_gap(seconds: np.ndarray, resolution: int | np.ndarray) -> np.ndarray:
    """Return the length of each gap in units of its resolution, rounded up.

    A gap ends on a whole unit but may start between two, so its first unit may be a partial one.
    """
    period = np.array(PERIODS)[resolution]
    return -(-seconds // period)
