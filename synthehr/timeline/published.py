"""The token scheme of Renc's Patient Health Timelines: deciles and 19 intervals."""

from synthehr.conventions import DAY, HOUR, MINUTE

QUANTILES = 10
# The shortest gap of each interval. A gap under the first has no token.
INTERVAL_SECONDS = (
    *(minutes * MINUTE for minutes in (5, 15, 45, 75)),
    *(hours * HOUR for hours in (2, 3, 5, 8, 12, 18)),
    *(days * DAY for days in (1, 2, 4, 7, 12, 20, 30, 60, 180)),
)
