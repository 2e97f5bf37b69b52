"""What one person's own numbers can show: that they are an age, a date or a serial number.

Each feature is an expression over a table of `summaries`, and uses only its own row. A unit is a length in seconds.
"""

import polars as pl

from synthehr.cohort.identifiers.spelling import UNITS
from synthehr.cohort.identifiers.summaries import EPOCH_YEAR, MAX_AGE
from synthehr.conventions import DAY, YEAR

NUMBER = pl.col("value")
IS_WHOLE = NUMBER == NUMBER.floor()
IS_QUANTITY = pl.col("is_measure") | (pl.col("inside") & pl.col("is_clinical"))  # by its spelling
REFERENCE_TIMES = ("time", "start", "end")  # the columns with times at which a stated age or date may have been true
# Without a name, an age under this shows nothing: to within a day, any postcode is a newborn's age in seconds.
MIN_UNNAMED_AGE = 10 * DAY

_YEARS = (1900, 2100)
_MAX_ROUNDED = 1e8  # a larger number that ends in 0 is likelier to be a whole day in seconds than a rounded measurement
_MIN_SERIAL = 500
_MIN_CLINICAL_SERIAL = 10_000  # many a lab test gives three or four digits
_MIN_FRACTIONAL_SERIAL = 10_000  # such as days since an epoch, with the time of day
_MIN_VISIT_SERIAL = 1e5  # a number this long may be a serial even if it changes within a record


def is_rounded(step: int) -> pl.Expr:
    """Tell whether the number is a multiple of `step`, as rounded measurements and doses are."""
    return (NUMBER % step == 0) & (NUMBER.abs() < _MAX_ROUNDED)


def age_at(time_column: str) -> pl.Expr:
    """Return the person's age, in seconds, at one of the REFERENCE_TIMES."""
    return pl.col(time_column) - pl.col("birth")


def growth_unit() -> pl.Expr:
    """Return the unit of time in which the person's number grows by one, as an age or a date does, or else null."""
    duration = pl.col("duration")
    units = []
    for unit in UNITS.values():
        is_long_enough = duration >= 2 * unit
        tolerance = unit + duration / 50  # for rounding, and 2% for months and years of unequal length
        grows_with_time = (pl.col("change") * unit - duration).abs() <= tolerance
        units.append(pl.when(is_long_enough & grows_with_time).then(unit))
    return pl.coalesce(units)


def _equals_age(unit: float, age: pl.Expr) -> pl.Expr:
    """Tell whether the number, read in `unit`, is this age in seconds: rounded, truncated or, for years, in a band."""
    slack = pl.min_horizontal(age / 10, YEAR) + DAY  # a birth may be known only to the year
    excess = age - NUMBER * unit
    is_close = excess.is_between(-slack - unit / 2, slack + unit)
    if unit != YEAR:
        return is_close
    starts_decade = (NUMBER % 10 == 0) & excess.is_between(0, 10 * YEAR)
    is_near_five = (NUMBER % 10 == 5) & (excess.abs() <= 5 * YEAR)  # the start of five years, or the middle of ten
    return is_close | starts_decade | is_near_five


def age_unit_by_record() -> pl.Expr:
    """Return the unit in which the number equals the person's age at one of the REFERENCE_TIMES, or else null.

    With no birth to compare with, a number is an age in years if it grows by one each year.
    """
    units = []
    for unit in UNITS.values():
        is_age = pl.any_horizontal(_equals_age(unit, age_at(column)) for column in REFERENCE_TIMES)
        is_old_enough = (NUMBER * unit >= MIN_UNNAMED_AGE) | pl.col("named_age")
        is_unambiguous = (NUMBER >= 2) & is_old_enough  # an infant is 1 in many units
        units.append(pl.when(is_age & is_unambiguous).then(unit))
    grows_yearly = pl.col("birth").is_null() & (growth_unit() == YEAR) & NUMBER.is_between(2, MAX_AGE / YEAR)
    return pl.coalesce(*units, pl.when(grows_yearly).then(UNITS["years"]))


def age_unit_by_name() -> pl.Expr:
    """Return the unit of a number whose code names it as an age, and null for any other number.

    It is the unit that the code names, or else the one that the number grows by, or else the longest in which the
    number is a possible age. Weeks are never guessed.
    """
    possible = [pl.when(NUMBER * unit <= MAX_AGE).then(unit) for name, unit in UNITS.items() if name != "weeks"]
    is_named_age = pl.col("named_age") & NUMBER.is_not_null()
    return pl.when(is_named_age).then(pl.coalesce("named_unit", growth_unit(), *possible))


def _is_year_and_month(digits: pl.Expr) -> pl.Expr:
    """Tell whether a number reads as YYYYMM."""
    return (digits // 100).is_between(*_YEARS) & (digits % 100).is_between(1, 12)


def reads_as_date() -> pl.Expr:
    """Tell whether the number is a year, YYYYMMDD, DDMMYYYY or the like.

    It is null for a year that is a multiple of 50, since 2000 and the like are also common doses.
    """
    in_year_range = NUMBER.is_between(*_YEARS)
    own_years = [(pl.col(column) / YEAR).floor() + EPOCH_YEAR for column in ("birth", *REFERENCE_TIMES)]
    is_own_year = pl.any_horizontal(NUMBER == year for year in own_years).fill_null(False)
    is_year = in_year_range & (is_own_year | ~IS_QUANTITY)

    # YYYYMM may be followed by nothing, DD, DDhhmm or DDhhmmss.
    starts_with_year = pl.any_horizontal(_is_year_and_month(NUMBER // 10**digits) for digits in (0, 2, 6, 8))
    before_year = NUMBER // 10_000
    is_month_or_day = before_year.is_between(1, 12) | before_year.is_between(101, 3112)  # MM, or DDMM
    ends_with_year = (NUMBER % 10_000).is_between(*_YEARS) & is_month_or_day
    is_packed_date = IS_WHOLE & ~IS_QUANTITY & (starts_with_year | ends_with_year)

    may_be_dose = in_year_range & (NUMBER % 50 == 0)
    return pl.when(~may_be_dose).then(is_year | is_packed_date)


def may_be_serial() -> pl.Expr:
    """Tell whether the number could be a record number, a postcode or a count of days or seconds since some epoch."""
    magnitude = NUMBER.abs()
    smallest = pl.when("is_clinical").then(_MIN_CLINICAL_SERIAL).otherwise(_MIN_SERIAL)
    is_long_integer = (magnitude >= smallest) & IS_WHOLE & ~is_rounded(10)
    is_long_fraction = (magnitude >= _MIN_FRACTIONAL_SERIAL) & ~IS_WHOLE
    may_number_visits = (magnitude >= _MIN_VISIT_SERIAL) & ~pl.col("inside")
    changes_like_serial = ~pl.col("varies") | may_number_visits | growth_unit().is_not_null()
    return (is_long_integer | is_long_fraction) & changes_like_serial & ~IS_QUANTITY
