"""Lengths of time, as users write them."""

import re
from datetime import timedelta

from synthehr.conventions import DAY, HOUR, MINUTE, YEAR
from synthehr.errors import InputError

_UNITS = {"m": MINUTE, "h": HOUR, "d": DAY, "w": 7 * DAY, "y": YEAR}
_LONGEST = 200 * YEAR


def parse_duration(text: str | timedelta) -> timedelta:
    """Read a length of time such as 90m, 24h, 30d, 2w or 1y."""
    if isinstance(text, timedelta):
        return text
    match = re.fullmatch(r"(\d{1,5}(?:\.\d+)?) ?([mhdwy])", text.strip())
    seconds = float(match[1]) * _UNITS[match[2]] if match else None
    if seconds is None or seconds > _LONGEST:
        raise InputError(f"`{text}` is no length of time; write minutes to years as 90m, 24h, 30d, 2w or 1y.")
    return timedelta(seconds=seconds)
