"""Numbers on which the generator and the audit must agree. This imports nothing, so that both can import it."""

MINUTE, HOUR, DAY = 60, 3600, 86_400  # in seconds
YEAR = 31_557_600  # 365.25 days
MIN_PEOPLE = 11  # nothing that leaves private/ rests on fewer training people
POOLED_AGE = 90  # stands for every age over 89
MADE_UP_YEARS = (2050, 2059)  # the first and the last in which a synthetic record starts
