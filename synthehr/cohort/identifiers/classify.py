"""Judge each series by how its numbers are spread over people, and by what they rise and fall with."""

import math

import polars as pl

from synthehr.cohort.identifiers import person_features
from synthehr.cohort.identifiers.person_features import MOMENTS, NUMBER, age_at
from synthehr.cohort.identifiers.spelling import UNITS
from synthehr.cohort.identifiers.summaries import OLDEST, SERIES
from synthehr.conventions import MIN_PEOPLE, POOLED_AGE, YEAR

# The share of people who must show a sign. The rest may have typing errors, or a number that stands for "unknown".
_MOST = 0.75
# The rank correlation of a number that tracks time. Five whole years reach 0.98; no measurement of adults comes close.
_TRACKS = 0.97
# Standard deviations that a correlation must reach too, so that of thousands of codes with 11 holders none does by
# chance.
_SIGNIFICANT = 6.5
# The log likelihood ratio at which long, distinct numbers count as a measurement's bell. A higher one withholds more
# rare unnamed measurements, and a lower one passes more rare record numbers.
_BELL_EVIDENCE = 3
_FEWEST_NUMBERS = 5  # that do not stand for "missing"
_PLACEHOLDER = 10  # a number held this many times as often as any other stands for "unknown", as 99991231 does
_FEWEST_POSTCODES = 8  # fewer distinct numbers are categories, such as concept ids for race

# Facts about a series, over the columns of `_statistics`.
_PEOPLE, _DISTINCT, _SIZE = pl.col("people"), pl.col("distinct"), pl.col("size")
_REPEATED = pl.col("is_repeated")  # the people who have it at several times
_MIDDLE = pl.col("high") - pl.col("low")  # the range of all but the most extreme numbers
_FROM_ZERO = pl.col("lowest").abs() < (pl.col("highest") - pl.col("lowest")) / 2  # as a duration is, and a date is not
_IS_LONG = _SIZE >= 10_000
_IS_NARROW = _MIDDLE < _SIZE / 10
_IS_UNIQUE = _DISTINCT >= 0.9 * _PEOPLE
_IS_CONSTANT = pl.col("varies") * _PEOPLE <= (1 - _MOST) * _REPEATED  # for a person
_IS_ATTRIBUTE = _IS_CONSTANT & ((pl.col("static") >= _MOST) | (_REPEATED >= _FEWEST_NUMBERS))  # and seen to be
_IS_QUANTITY = pl.col("is_quantity") >= 0.5  # by its spelling
_KEEPS_PACE = (pl.col("paced") >= _FEWEST_NUMBERS) & (pl.col("paced") >= _MOST * _REPEATED)


def _clocks() -> dict[str, pl.Expr]:
    """Return what a number may track: the date of birth, and the age, date and time since the start at each moment."""
    clocks = {"birth": pl.col("birth")}
    for moment in MOMENTS:
        clocks[f"age {moment}"] = age_at(moment)
        clocks[f"calendar {moment}"] = pl.col(moment)
        if moment != "start":
            clocks[f"elapsed {moment}"] = pl.col(moment) - pl.col("start")
    return clocks


def _may_track_time(holdings: pl.DataFrame) -> pl.Series:
    """Return the series whose order follows some clock at all. This takes one sort, where ranking takes nine."""
    ordered = holdings.select("series", NUMBER, **_clocks()).sort(NUMBER)
    ordered = ordered.with_columns(place=pl.int_range(pl.len()).over("series"))
    loose = ordered.group_by("series").agg(pl.corr("place", name).abs().alias(name) for name in _clocks())
    return loose.filter(pl.any_horizontal(pl.col(list(_clocks())).fill_nan(0) >= 0.5))["series"]


def _correlations(holdings: pl.DataFrame) -> pl.DataFrame:
    """Return each series' rank correlation with each clock, or 0 where it may be chance."""
    table = holdings.select(pl.col("series").unique())
    holdings = holdings.filter(pl.col("series").is_in(_may_track_time(holdings).implode()))
    for name, clock in _clocks().items():
        pairs = holdings.select("series", NUMBER, clock=clock).drop_nulls()
        found = pairs.group_by("series").agg(rho=pl.corr(NUMBER, "clock", method="spearman").fill_nan(0), n=pl.len())
        rho = pl.col("rho").clip(-1, 1)
        score = rho.abs().arctanh() * ((pl.col("n") - 3.0) / 1.06).sqrt()  # Fisher's z for Spearman's correlation
        significant = pl.when((pl.col("n") >= _FEWEST_NUMBERS * 2) & (score >= _SIGNIFICANT)).then(rho)
        table = table.join(found.select("series", significant.alias(name)), on="series", how="left")
    return table.fill_null(0)


def _commonest(column: str) -> pl.Expr:
    return pl.col(column).drop_nulls().mode().max()


def _statistics(holdings: pl.DataFrame) -> pl.DataFrame:
    """Return one row a series, with the share or number of people who show each sign, and how its numbers spread."""
    size = NUMBER.abs()
    is_old_enough = (age_at("end") >= person_features.YOUNGEST) | pl.col("named_age")
    holdings = holdings.with_columns(
        by_record=person_features.unit_by_record(),
        by_name=person_features.unit_by_name(),
        pace=person_features.pace(),
        has_birth=pl.col("birth").is_not_null(),
        is_date=person_features.reads_as_date(),
        is_whole=person_features.IS_WHOLE,
        is_round=person_features.is_rounded(5),
        is_quantity=person_features.IS_QUANTITY,
        is_repeated=pl.col("lasted") > 0,
        can_show_age=pl.when(pl.col("birth").is_null()).then(pl.col("lasted") >= 2 * YEAR).otherwise(is_old_enough),
        age=age_at("time"),
        per_unit=age_at("time") / NUMBER,
        oldest=age_at("end"),
        size=size,
        log=size.log(),
    )
    return holdings.group_by("series").agg(
        pl.col(SERIES).first(),
        pl.col("is_date", "is_whole", "is_round", "is_quantity", "is_clinical").mean(),
        pl.col("static", "varies", "has_birth").mean(),
        pl.col("is_repeated", "can_show_age").sum(),
        pl.col("age", "per_unit", "size").median(),
        pl.col("oldest").max(),
        people=pl.len().cast(pl.Float64),
        distinct=NUMBER.n_unique(),
        dated=pl.col("is_date").count(),
        by_name=_commonest("by_name"),
        by_record=_commonest("by_record"),
        aged=pl.col("by_record").count(),
        pace=_commonest("pace"),
        paced=pl.col("pace").count(),
        lowest=NUMBER.min(),
        highest=NUMBER.max(),
        low=NUMBER.quantile(0.05, "nearest"),
        high=NUMBER.quantile(0.95, "nearest"),
        widest_gap=NUMBER.sort().slice(pl.len() // 10, pl.len() - pl.len() // 10 * 2).diff().max(),
        spread=NUMBER.std(),
        log_mean=pl.col("log").mean(),
        log_spread=pl.col("log").std(),
    )


def _age_unit() -> pl.Expr:
    """Return the unit in which a series is people's age, or null."""
    showing = pl.col("can_show_age")
    most_match = (showing >= _FEWEST_NUMBERS) & (pl.col("aged") >= _MOST * showing)
    # Where births are known only to the decade, too few match. Children's height rises with age too.
    rises = (pl.max_horizontal("^age .*$") >= 0.9) & (pl.col("age") >= 18 * YEAR)
    scales = (pl.when((pl.col("per_unit") / unit).is_between(0.8, 1.2)).then(unit) for unit in UNITS.values())
    # With no births, ages are what keeps pace with the clock, is no date, and spans decades.
    pace = pl.col("pace")
    spans_lives = (_MIDDLE * pace >= 30 * YEAR) & (pl.col("high") * pace <= OLDEST)
    grows = (pl.col("has_birth") < 0.5) & _KEEPS_PACE & spans_lives & ~_tracks_calendar()
    return pl.coalesce(
        pl.when(most_match).then("by_record"),
        pl.when(rises).then(pl.coalesce(scales)),
        pl.when(grows).then(pace),
        "by_name",
    )


def _tracks_calendar() -> pl.Expr:
    calendar = pl.max_horizontal(pl.col("^calendar .*$").abs(), "birth")
    # Where all records start on one day, a length of stay follows the calendar.
    elapsed = pl.when(_FROM_ZERO).then(pl.max_horizontal(pl.col("^elapsed .*$").abs())).otherwise(0)
    # In a cohort born in one year, growth follows the calendar, but follows age no less.
    age = pl.when(_FROM_ZERO).then(pl.max_horizontal("^age .*$")).otherwise(0)
    return (calendar >= _TRACKS) & (calendar > pl.max_horizontal(elapsed, age))


def _counts_from_epoch() -> pl.Expr:
    """Tell whether numbers look like days or seconds since an epoch, even if the records' own dates were shifted."""
    moves_with_clock = _KEEPS_PACE & (_SIZE >= 300) & ~_FROM_ZERO
    has_time_of_day = _IS_LONG & _IS_NARROW & (_DISTINCT >= _PEOPLE / 2) & (pl.col("is_whole") < 0.5)
    # The date of something outside the record, such as an earlier operation, follows the record's dates loosely.
    lags = (pl.max_horizontal("^calendar .*$") >= 0.6) & (_SIZE >= 1000) & ~_FROM_ZERO
    return (moves_with_clock | has_time_of_day | lags) & ~_IS_QUANTITY


def _tracks_old_age() -> pl.Expr:
    """Tell whether a series, such as a standardised age, would single out people over 89."""
    age = pl.max_horizontal(pl.col("^age .*$").abs(), -pl.col("birth"))
    return (age >= _TRACKS) & (pl.col("oldest") >= POOLED_AGE * YEAR)


def _is_unlike_measurement() -> pl.Expr:
    """Tell whether numbers are spread evenly, in blocks or very narrowly, and not in a bell on any scale."""
    bell = math.sqrt(2 * math.pi * math.e)  # the range of the even spread that is as likely as a normal one, in σ
    bell_range = bell * pl.min_horizontal("spread", pl.col("log_spread") * pl.col("log_mean").exp())
    is_bell = _PEOPLE * ((pl.col("highest") - pl.col("lowest")) / bell_range).log() >= _BELL_EVIDENCE
    is_even = ~is_bell & (pl.col("highest") < 4 * _SIZE)
    in_blocks = (pl.col("widest_gap") > _MIDDLE / 2) & (_PEOPLE >= 30)
    return is_even | in_blocks | _IS_NARROW


def _ties() -> tuple[pl.Expr, pl.Expr]:
    """Return how many numbers repeat another, and how many would if they were measurements spread over that range."""
    width = _MIDDLE + 1
    expected_distinct = width * (1 - (-_PEOPLE / width).exp())  # the birthday problem
    return _PEOPLE - _DISTINCT, _PEOPLE - expected_distinct


def _is_record_number() -> pl.Expr:
    """Tell whether numbers are unique to a person or to a visit."""
    unlike_measurement = _is_unlike_measurement()
    one_a_person = _IS_UNIQUE & _IS_LONG & (_IS_ATTRIBUTE | (_IS_CONSTANT & unlike_measurement))
    # Numbers issued over decades, or by merged hospitals, spread in any shape. Only a lab counts to six exact digits.
    is_no_lab = _IS_CONSTANT & (pl.col("is_clinical") < 0.5)
    one_a_visit = _IS_UNIQUE & (_SIZE >= 100_000) & (unlike_measurement | is_no_lab) & ~pl.col("inside")
    one_run = _IS_LONG & _IS_NARROW & (_DISTINCT >= _PEOPLE / 2)  # a float32 merges neighbours of over seven digits
    ties, expected = _ties()
    never_coincide = _IS_CONSTANT & (expected >= 8) & (ties <= expected / 5)
    return one_a_person | one_a_visit | one_run | never_coincide


def _is_postcode() -> pl.Expr:
    """Tell whether people share numbers of one length, as postcodes and phone numbers have and concept ids lack."""
    fewest, most = (pl.col(end).log10().floor() + 1 for end in ("low", "high"))  # digits; a leading zero is lost
    has_length = ((fewest >= 4) & (most <= 5)) | ((fewest == 6) & (most == 6)) | ((fewest >= 9) & (most == 10))
    ties, expected = _ties()
    is_clustered = ((ties >= 3) & (ties >= 2 * expected)) | (_DISTINCT <= (_PEOPLE - expected) / 2)
    is_no_measurement = is_clustered | (_IS_LONG & (_IS_ATTRIBUTE | _is_unlike_measurement()))
    is_no_category = _DISTINCT >= pl.min_horizontal(_FEWEST_POSTCODES, _PEOPLE / 2)
    return _IS_CONSTANT & has_length & is_no_measurement & is_no_category


def _identifies() -> pl.Expr:
    # A name can mislead: no quantity in the millions is nearly the same for everyone and yet never quite.
    belies_name = _IS_NARROW & _IS_UNIQUE & (_SIZE >= 1e6) & ~pl.col("inside")
    is_nominal = (pl.col("is_whole") >= 0.95) & (pl.col("is_round") < 0.7) & (~_IS_QUANTITY | belies_name)
    return is_nominal & (_is_record_number() | _is_postcode())


def _without_placeholders(holdings: pl.DataFrame) -> pl.DataFrame:
    """Leave out each series' commonest number where it would hide how the many others are spread."""
    holders = pl.col("holders")
    counts = holdings.group_by("series", NUMBER).agg(holders=pl.len())
    runner_up = holders.top_k(2).min().over("series")
    placeholders = counts.filter(holders >= _PLACEHOLDER * runner_up, pl.len().over("series") > MIN_PEOPLE)
    return holdings.join(placeholders, on=["series", "value"], how="anti")


def classify_series(holdings: pl.DataFrame) -> pl.DataFrame:
    """Return the series that identify, with their `kind`, and those that are ages, with their `unit`.

    A series that too few people hold is never released, and is judged by its name alone.
    """
    labelled = holdings.drop_nulls("label").select(*SERIES, kind="label", unit=pl.lit(None, pl.Float64))
    common = holdings.filter(pl.len().over("series") >= MIN_PEOPLE)
    common = _without_placeholders(common.drop_nulls("value"))
    table = _statistics(common).join(_correlations(common), on="series").filter(_PEOPLE >= _FEWEST_NUMBERS)
    table = table.with_columns(unit=_age_unit())
    reads_as_dates = (pl.col("dated") >= _FEWEST_NUMBERS) & (pl.col("is_date") >= _MOST)
    kind = (
        pl.when(pl.col("unit").is_not_null())
        .then(None)
        .when(reads_as_dates | _tracks_calendar() | _counts_from_epoch())
        .then(pl.lit("date"))
        .when(_tracks_old_age())
        .then(pl.lit("age"))
        .when(_identifies())
        .then(pl.lit("number"))
    )
    found = table.select(*SERIES, kind=kind, unit="unit")
    found = found.filter(pl.col("kind").is_not_null() | pl.col("unit").is_not_null())
    return pl.concat([labelled, found]).unique(SERIES, keep="first")
