"""Classify each series as an age, a date, a record number or ordinary, by rules over its `series_statistics`."""

import math

import polars as pl

from synthehr.cohort.identifiers.series_stats import (
    AGE_CORRELATIONS,
    BIRTH_CORRELATION,
    CALENDAR_CORRELATIONS,
    ELAPSED_CORRELATIONS,
    series_statistics,
)
from synthehr.cohort.identifiers.spelling import UNITS
from synthehr.cohort.identifiers.summaries import MAX_AGE, SERIES_KEY
from synthehr.conventions import POOLED_AGE, YEAR

# The share of people who must show a feature. The rest may have typing errors, or a number that stands for "unknown".
_MAJORITY = 0.75
# The rank correlation of a number that tracks time. Five whole years reach 0.98; no measurement of adults comes close.
_TRACKING_CORRELATION = 0.97
# The log likelihood ratio at which long, distinct numbers count as a measurement's bell curve. A higher one withholds
# more rare unnamed measurements, and a lower one passes more rare record numbers.
_BELL_EVIDENCE = 3
_MIN_NUMBERS = 5  # that do not stand for "missing"
_MIN_POSTCODES = 8  # fewer distinct numbers are categories, such as concept ids for race
# A uniform distribution fits numbers exactly as well as a normal one if its range is this many standard deviations:
# the two then have the same entropy.
_EQUALLY_LIKELY_WIDTH = math.sqrt(2 * math.pi * math.e)

# Columns of `series_statistics`.
_PEOPLE = pl.col("people")
_PEOPLE_REPEATED = pl.col("people_repeated")
_DISTINCT = pl.col("distinct")
_MAGNITUDE = pl.col("magnitude")
_RANGE = pl.col("max") - pl.col("min")
_CENTRAL_RANGE = pl.col("p95") - pl.col("p05")

# Properties of a series.
_STARTS_NEAR_ZERO = pl.col("min").abs() < _RANGE / 2  # as a duration does, and a date does not
_IS_LONG = _MAGNITUDE >= 10_000
_IS_NARROW = _CENTRAL_RANGE < _MAGNITUDE / 10
_IS_UNIQUE = _DISTINCT >= 0.9 * _PEOPLE
_IS_HALF_UNIQUE = _DISTINCT >= _PEOPLE / 2
_IS_QUANTITY = pl.col("share_quantity") >= 0.5  # by its spelling
# Few of the people who have it twice have two different numbers. That is also true if no one has it twice.
_NEVER_CHANGES = pl.col("share_varying") * _PEOPLE <= (1 - _MAJORITY) * _PEOPLE_REPEATED
# It never changes, and the data bears that out: it is static, or enough people have it twice.
_IS_ATTRIBUTE = _NEVER_CHANGES & ((pl.col("share_static") >= _MAJORITY) | (_PEOPLE_REPEATED >= _MIN_NUMBERS))
_GROWS_WITH_TIME = (pl.col("people_growing") >= _MIN_NUMBERS) & (
    pl.col("people_growing") >= _MAJORITY * _PEOPLE_REPEATED
)

# Collisions are the people whose number repeats another's. Whole measurements spread evenly over the central range
# would give the expected number of them, as in the birthday problem.
_COLLISIONS = _PEOPLE - _DISTINCT
_POSSIBLE_NUMBERS = _CENTRAL_RANGE + 1
_EXPECTED_DISTINCT = _POSSIBLE_NUMBERS * (1 - (-_PEOPLE / _POSSIBLE_NUMBERS).exp())
_EXPECTED_COLLISIONS = _PEOPLE - _EXPECTED_DISTINCT


def _age_unit() -> pl.Expr:
    """Return the unit, in seconds, in which a series is people's age, or null. The first rule that fits decides."""
    # It equals the age of most people.
    testable = pl.col("people_age_testable")
    most_match = (testable >= _MIN_NUMBERS) & (pl.col("people_age_matched") >= _MAJORITY * testable)

    # Where births are known only to the decade too few match, but it rises with age at about a unit's rate. This is
    # for adults only, since children's height rises with age too.
    rises_with_age = (pl.max_horizontal(AGE_CORRELATIONS) >= 0.9) & (pl.col("median_age") >= 18 * YEAR)
    rate = pl.col("median_age_per_unit")
    unit_by_rate = pl.coalesce(pl.when((rate / unit).is_between(0.8, 1.2)).then(unit) for unit in UNITS.values())

    # With no births, an age is what grows with time, is no date, and spans decades of a possible life.
    growth_unit = pl.col("growth_unit")
    spans_decades = (_CENTRAL_RANGE * growth_unit >= 30 * YEAR) & (pl.col("p95") * growth_unit <= MAX_AGE)
    grows_like_age = (pl.col("share_with_birth") < 0.5) & _GROWS_WITH_TIME & spans_decades & ~_tracks_calendar()
    return pl.coalesce(
        pl.when(most_match).then("unit_by_record"),
        pl.when(rises_with_age).then(unit_by_rate),
        pl.when(grows_like_age).then(growth_unit),
        "unit_by_name",
    )


def _reads_as_dates() -> pl.Expr:
    """Tell whether most people's numbers are spelled like a year or a date."""
    return (pl.col("people_date_testable") >= _MIN_NUMBERS) & (pl.col("share_date") >= _MAJORITY)


def _tracks_calendar() -> pl.Expr:
    """Tell whether numbers follow the dates of events or births, and better than they follow any duration."""
    calendar = pl.max_horizontal(CALENDAR_CORRELATIONS.abs(), BIRTH_CORRELATION)
    # Where all records start on one day, a length of stay follows the calendar.
    elapsed = pl.when(_STARTS_NEAR_ZERO).then(pl.max_horizontal(ELAPSED_CORRELATIONS.abs())).otherwise(0)
    # In a cohort born in one year, growth follows the calendar, but follows age no less.
    age = pl.when(_STARTS_NEAR_ZERO).then(pl.max_horizontal(AGE_CORRELATIONS)).otherwise(0)
    return (calendar >= _TRACKING_CORRELATION) & (calendar > pl.max_horizontal(elapsed, age))


def _counts_from_epoch() -> pl.Expr:
    """Tell whether numbers look like days or seconds since an epoch, even if the records' own dates were shifted."""
    moves_with_clock = _GROWS_WITH_TIME & (_MAGNITUDE >= 300) & ~_STARTS_NEAR_ZERO
    has_time_of_day = _IS_LONG & _IS_NARROW & _IS_HALF_UNIQUE & (pl.col("share_whole") < 0.5)
    # The date of something outside the record, such as an earlier operation, follows the record's dates loosely.
    follows_loosely = (pl.max_horizontal(CALENDAR_CORRELATIONS) >= 0.6) & (_MAGNITUDE >= 1000) & ~_STARTS_NEAR_ZERO
    return (moves_with_clock | has_time_of_day | follows_loosely) & ~_IS_QUANTITY


def _tracks_old_age() -> pl.Expr:
    """Tell whether a series, such as a standardised age, would single out people over 89."""
    age = pl.max_horizontal(AGE_CORRELATIONS.abs(), -BIRTH_CORRELATION)
    return (age >= _TRACKING_CORRELATION) & (pl.col("max_age") >= POOLED_AGE * YEAR)


def _is_unlike_measurement() -> pl.Expr:
    """Tell whether numbers are spread evenly, in blocks or very narrowly, where a measurement would form a bell curve.

    They count as a bell if a normal or a log-normal distribution is much likelier than a uniform one over their range.
    """
    log_normal_std = pl.col("log_std") * pl.col("log_mean").exp()  # on the scale of the numbers
    bell_width = _EQUALLY_LIKELY_WIDTH * pl.min_horizontal("std", log_normal_std)
    log_likelihood_ratio = _PEOPLE * (_RANGE / bell_width).log()
    is_bell = log_likelihood_ratio >= _BELL_EVIDENCE
    has_no_tail = pl.col("max") < 4 * _MAGNITUDE
    is_even = ~is_bell & has_no_tail
    in_blocks = (pl.col("widest_gap") > _CENTRAL_RANGE / 2) & (_PEOPLE >= 30)
    return is_even | in_blocks | _IS_NARROW


def _is_record_number() -> pl.Expr:
    """Tell whether numbers are unique to a person or to a visit."""
    unlike_measurement = _is_unlike_measurement()
    one_a_person = _IS_UNIQUE & _IS_LONG & (_IS_ATTRIBUTE | (_NEVER_CHANGES & unlike_measurement))
    # Numbers issued over decades, or by merged hospitals, spread in any shape. Only a lab counts to six exact digits.
    is_no_lab = _NEVER_CHANGES & (pl.col("share_clinical") < 0.5)
    one_a_visit = _IS_UNIQUE & (_MAGNITUDE >= 100_000) & (unlike_measurement | is_no_lab) & ~pl.col("inside")
    # Consecutive numbers need be only half unique, since a float32 merges neighbours of over seven digits.
    consecutive = _IS_LONG & _IS_NARROW & _IS_HALF_UNIQUE
    # Short numbers give themselves away by colliding far less often than measurements would.
    seldom_collide = _NEVER_CHANGES & (_EXPECTED_COLLISIONS >= 8) & (_COLLISIONS <= _EXPECTED_COLLISIONS / 5)
    return one_a_person | one_a_visit | consecutive | seldom_collide


def _digits(column: str) -> pl.Expr:
    return pl.col(column).log10().floor() + 1


def _is_postcode() -> pl.Expr:
    """Tell whether people share numbers of one length, as postcodes and phone numbers have and concept ids lack."""
    shortest = _digits("p05")
    longest = _digits("p95")
    # A number loses its leading zero, so those of five and of ten digits may be one short.
    has_five_digits = (shortest >= 4) & (longest <= 5)
    has_six_digits = (shortest == 6) & (longest == 6)
    has_ten_digits = (shortest >= 9) & (longest == 10)
    has_one_length = has_five_digits | has_six_digits | has_ten_digits

    collide_often = (_COLLISIONS >= 3) & (_COLLISIONS >= 2 * _EXPECTED_COLLISIONS)
    is_clustered = collide_often | (_DISTINCT <= (_PEOPLE - _EXPECTED_COLLISIONS) / 2)
    is_no_measurement = is_clustered | (_IS_LONG & (_IS_ATTRIBUTE | _is_unlike_measurement()))
    is_no_category = _DISTINCT >= pl.min_horizontal(_MIN_POSTCODES, _PEOPLE / 2)
    return _NEVER_CHANGES & has_one_length & is_no_measurement & is_no_category


def _is_identifying_number() -> pl.Expr:
    """Tell whether a series is record numbers or postcodes: whole, not rounded, and not named as a quantity."""
    # A name can mislead: no quantity in the millions is nearly the same for everyone and yet never quite.
    name_misleads = _IS_NARROW & _IS_UNIQUE & (_MAGNITUDE >= 1e6) & ~pl.col("inside")
    is_exact = (pl.col("share_whole") >= 0.95) & (pl.col("share_rounded") < 0.7)
    return is_exact & (~_IS_QUANTITY | name_misleads) & (_is_record_number() | _is_postcode())


def classify_series(summaries: pl.DataFrame) -> pl.DataFrame:
    """Return the findings: a row for each series that is not ordinary, with its key and one of these two columns.

    kind   what makes it an identifier: `date`, `number` (record numbers or postcodes), or `age` (in no known unit)
    unit   for an age that can be pooled, its unit in seconds

    A code whose name labels its values as dates or numbers is always found. For a series that too few people have,
    that is the only test, since it is never released.
    """
    labelled = summaries.drop_nulls("label").select(*SERIES_KEY, kind="label", unit=pl.lit(None, pl.Float64))
    statistics = series_statistics(summaries).filter(_PEOPLE >= _MIN_NUMBERS).with_columns(unit=_age_unit())
    kind = (
        pl.when(pl.col("unit").is_not_null())
        .then(None)
        .when(_reads_as_dates() | _tracks_calendar() | _counts_from_epoch())
        .then(pl.lit("date"))
        .when(_tracks_old_age())
        .then(pl.lit("age"))
        .when(_is_identifying_number())
        .then(pl.lit("number"))
    )
    found = statistics.select(*SERIES_KEY, kind=kind, unit="unit")
    found = found.filter(pl.col("kind").is_not_null() | pl.col("unit").is_not_null())
    return pl.concat([labelled, found]).unique(SERIES_KEY, keep="first")
