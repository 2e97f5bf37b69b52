"""Signs of an identifier that one person's own holding can show. Each is an expression over a table of holdings."""

import polars as pl

from synthehr.cohort.identifiers.spelling import UNITS
from synthehr.cohort.identifiers.summaries import OLDEST
from synthehr.conventions import DAY, YEAR

NUMBER = pl.col("value")
IS_WHOLE = NUMBER == NUMBER.floor()
IS_QUANTITY = pl.col("is_measure") | (pl.col("inside") & pl.col("is_clinical"))  # by its spelling
MOMENTS = ("time", "start", "end")  # at which a stated age or date may have been true
_YEARS = (1900, 2100)
# Without a name, an age under this shows nothing: to within a day, any postcode is a newborn's age in seconds.
YOUNGEST = 10 * DAY


def is_rounded(step: int) -> pl.Expr:
    """Tell whether the number looks rounded, as measurements and doses are. So do whole days in seconds, but larger."""
    return (NUMBER % step == 0) & (NUMBER.abs() < 1e8)


def age_at(moment: str) -> pl.Expr:
    return pl.col(moment) - pl.col("birth")


def _equals_age(unit: float, age: pl.Expr) -> pl.Expr:
    """Tell whether the number is this age, rounded either way. A birth may be known only to the year."""
    slack = pl.min_horizontal(age / 10, YEAR) + DAY
    excess = age - NUMBER * unit
    close = excess.is_between(-slack - unit / 2, slack + unit)
    if unit != YEAR:
        return close
    in_decade = (NUMBER % 10 == 0) & excess.is_between(0, 10 * YEAR)
    near_five = (NUMBER % 10 == 5) & (excess.abs() <= 5 * YEAR)  # the start of five years, or the middle of ten
    return close | in_decade | near_five


def unit_by_record() -> pl.Expr:
    """Return the unit, in seconds, in which the number is the person's age, or null.

    With no birth to compare with, a number is an age in years if it grows by one each year.
    """
    matches = []
    for unit in UNITS.values():
        is_age = pl.any_horizontal(_equals_age(unit, age_at(moment)) for moment in MOMENTS)
        is_telling = (NUMBER >= 2) & ((NUMBER * unit >= YOUNGEST) | pl.col("named_age"))  # an infant is 1 in many units
        matches.append(pl.when(is_age & is_telling).then(unit))
    grows = pl.col("birth").is_null() & (pace() == YEAR) & NUMBER.is_between(2, OLDEST / YEAR)
    return pl.coalesce(*matches, pl.when(grows).then(UNITS["years"]))


def unit_by_name() -> pl.Expr:
    """For a number named as an age, return the unit that is named, that it grows by, or the longest possible."""
    possible = (pl.when(NUMBER * UNITS[name] <= OLDEST).then(UNITS[name]) for name in UNITS if name != "weeks")
    return pl.when(pl.col("named_age") & NUMBER.is_not_null()).then(pl.coalesce("named_unit", pace(), *possible))


def pace() -> pl.Expr:
    """If the person's numbers keep pace with the clock, return the seconds in which they grow by one."""
    lasted, change = pl.col("lasted"), pl.col("change")
    paces = []
    for unit in UNITS.values():
        keeps_pace = (lasted >= 2 * unit) & ((change * unit - lasted).abs() <= unit + lasted / 50)
        paces.append(pl.when(keeps_pace).then(unit))
    return pl.coalesce(paces)


def reads_as_date() -> pl.Expr:
    """Tell whether the number is a year, YYYYMMDD, DDMMYYYY or the like. It is null for 2000, a common dose."""
    is_own_year = pl.any_horizontal(
        NUMBER == (pl.col(moment) / YEAR).floor() + 1970 for moment in ("birth", *MOMENTS)
    ).fill_null(False)
    is_year = NUMBER.is_between(*_YEARS) & (is_own_year | ~IS_QUANTITY)
    packed = [_starts_with_month(NUMBER // 10**more) for more in (0, 2, 6, 8)]  # with a day, a minute, a second
    before_year = NUMBER // 10_000  # a month, or a day and a month
    is_in_year = before_year.is_between(1, 12) | before_year.is_between(101, 3112)
    ends_with_year = (NUMBER % 10_000).is_between(*_YEARS) & is_in_year
    is_date = is_year | (IS_WHOLE & ~IS_QUANTITY & pl.any_horizontal(*packed, ends_with_year))
    return pl.when(~(NUMBER.is_between(*_YEARS) & (NUMBER % 50 == 0))).then(is_date)


def _starts_with_month(digits: pl.Expr) -> pl.Expr:
    return (digits // 100).is_between(*_YEARS) & (digits % 100).is_between(1, 12)


def may_be_serial() -> pl.Expr:
    """Tell whether the number could be a record number, a postcode or a count of days or seconds since some epoch."""
    size = NUMBER.abs()
    shortest = pl.when("is_clinical").then(10_000).otherwise(500)  # many a lab test gives three or four digits
    is_long = ((size >= shortest) & IS_WHOLE & ~is_rounded(10)) | ((size >= 10_000) & ~IS_WHOLE)
    is_steady = ~pl.col("varies") | ((size >= 1e5) & ~pl.col("inside")) | pace().is_not_null()
    return is_long & is_steady & ~IS_QUANTITY
