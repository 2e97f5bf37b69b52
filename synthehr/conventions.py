"""Constants on which several packages must agree. This imports none of them, so that all can import it."""

from pathlib import Path

DEFAULT_RUN = Path("synthehr-run")

# Lengths of time, in seconds.
MINUTE = 60
HOUR = 3600
DAY = 86_400
YEAR = 31_557_600  # 365.25 days

MIN_PEOPLE = 11  # nothing that leaves private/ rests on fewer training people
POOLED_AGE = 90  # stands for every age over 89
MADE_UP_YEARS = (2050, 2059)  # the first and the last in which a synthetic record starts
DATE_GRACE = DAY  # a birth or death may be a date without a time, so events of that day can lie on its wrong side
