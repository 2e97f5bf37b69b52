"""Aggregate people's `summaries` into the statistics of each series: how its numbers spread, and what they track."""

import polars as pl

from synthehr.cohort.identifiers import person_features as features
from synthehr.cohort.identifiers.person_features import NUMBER, REFERENCE_TIMES, age_at
from synthehr.cohort.identifiers.summaries import SERIES_KEY
from synthehr.conventions import MIN_PEOPLE, YEAR

_PLACEHOLDER_RATIO = 10  # a number held this many times as often as any other stands for "unknown", as 99991231 does
_PRESCREEN_CORRELATION = 0.5  # a series that follows no time covariate this well is not ranked against them
_MIN_PAIRS = 10  # for a correlation
# Standard deviations that a correlation must reach, so that of thousands of codes with 11 people none does by chance.
_SIGNIFICANT_Z = 6.5
_SPEARMAN_VARIANCE = 1.06  # times 1 / (n - 3): the variance of Fisher's z for Spearman's correlation

# The columns of `series_statistics` that hold rank correlations: one for each reference time, and one for the birth.
AGE_CORRELATIONS = pl.col("^age .*$")
CALENDAR_CORRELATIONS = pl.col("^calendar .*$")
ELAPSED_CORRELATIONS = pl.col("^elapsed .*$")
BIRTH_CORRELATION = pl.col("birth date")


def _time_covariates() -> dict[str, pl.Expr]:
    """Return what a number may track: the date of birth, and the age, date and time since the record's start."""
    covariates = {"birth date": pl.col("birth")}
    for column in REFERENCE_TIMES:
        covariates[f"age {column}"] = age_at(column)
        covariates[f"calendar {column}"] = pl.col(column)
        if column != "start":
            covariates[f"elapsed {column}"] = pl.col(column) - pl.col("start")
    return covariates


def _prescreen_series(summaries: pl.DataFrame) -> pl.Series:
    """Return the series whose numbers follow some time covariate at all.

    This correlates the numbers' ranks with the raw covariates. That takes one sort, where Spearman's takes nine.
    """
    covariates = _time_covariates()
    ranked = summaries.select("series", NUMBER, **covariates).sort(NUMBER)
    ranked = ranked.with_columns(rank=pl.int_range(pl.len()).over("series"))
    correlations = ranked.group_by("series").agg(pl.corr("rank", name).abs().alias(name) for name in covariates)
    follows_any = pl.any_horizontal(pl.col(list(covariates)).fill_nan(0) >= _PRESCREEN_CORRELATION)
    return correlations.filter(follows_any)["series"]


def _correlations(summaries: pl.DataFrame) -> pl.DataFrame:
    """Return each series' Spearman correlation with each time covariate, or 0 where it may be chance."""
    table = summaries.select(pl.col("series").unique())
    candidates = summaries.filter(pl.col("series").is_in(_prescreen_series(summaries).implode()))
    rho = pl.col("rho").clip(-1, 1)
    z_score = rho.abs().arctanh() * ((pl.col("n") - 3.0) / _SPEARMAN_VARIANCE).sqrt()
    significant_rho = pl.when((pl.col("n") >= _MIN_PAIRS) & (z_score >= _SIGNIFICANT_Z)).then(rho)
    for name, covariate in _time_covariates().items():
        pairs = candidates.select("series", NUMBER, covariate=covariate).drop_nulls()
        spearman = pl.corr(NUMBER, "covariate", method="spearman").fill_nan(0)
        by_series = pairs.group_by("series").agg(rho=spearman, n=pl.len())
        table = table.join(by_series.select("series", significant_rho.alias(name)), on="series", how="left")
    return table.fill_null(0)


def _with_features(summaries: pl.DataFrame) -> pl.DataFrame:
    """Add the features of each person that `_aggregate` needs more than once."""
    return summaries.with_columns(
        unit_by_record=features.age_unit_by_record(),
        unit_by_name=features.age_unit_by_name(),
        growth_unit=features.growth_unit(),
        is_date=features.reads_as_date(),
        is_rounded=features.is_rounded(5),
        log=NUMBER.abs().log(),
    )


def _mode(column: str) -> pl.Expr:
    """Return a column's commonest value other than null. A tie goes to the highest."""
    return pl.col(column).drop_nulls().mode().max()


def _aggregate(summaries: pl.DataFrame) -> pl.DataFrame:
    """Return one row a series, with how many people show each feature, and how the numbers spread."""
    is_old_enough = (age_at("end") >= features.MIN_UNNAMED_AGE) | pl.col("named_age")
    can_show_age = pl.when(pl.col("birth").is_null()).then(pl.col("duration") >= 2 * YEAR).otherwise(is_old_enough)
    tenth = pl.len() // 10
    middle_numbers = NUMBER.sort().slice(tenth, pl.len() - 2 * tenth)
    by_series = _with_features(summaries).group_by("series")
    return by_series.agg(
        pl.col(SERIES_KEY).first(),
        # Numbers of people.
        people=pl.len().cast(pl.Float64),
        people_repeated=(pl.col("duration") > 0).sum(),  # who have the series at several times
        people_growing=pl.col("growth_unit").count(),  # whose number grows with time
        people_age_testable=can_show_age.sum(),  # whose record could show that the number is their age
        people_age_matched=pl.col("unit_by_record").count(),  # whose record does
        people_date_testable=pl.col("is_date").count(),
        # Shares of people.
        share_date=pl.col("is_date").mean(),
        share_whole=features.IS_WHOLE.mean(),
        share_rounded=pl.col("is_rounded").mean(),
        share_quantity=features.IS_QUANTITY.mean(),
        share_clinical=pl.col("is_clinical").mean(),
        share_static=pl.col("static").mean(),
        share_varying=pl.col("varies").mean(),
        share_with_birth=pl.col("birth").is_not_null().mean(),
        # Units and ages, in seconds.
        unit_by_name=_mode("unit_by_name"),
        unit_by_record=_mode("unit_by_record"),
        growth_unit=_mode("growth_unit"),
        median_age=age_at("time").median(),
        median_age_per_unit=(age_at("time") / NUMBER).median(),
        max_age=age_at("end").max(),
        # The spread of the numbers.
        distinct=NUMBER.n_unique(),
        magnitude=NUMBER.abs().median(),
        min=NUMBER.min(),
        max=NUMBER.max(),
        p05=NUMBER.quantile(0.05, "nearest"),
        p95=NUMBER.quantile(0.95, "nearest"),
        widest_gap=middle_numbers.diff().max(),
        std=NUMBER.std(),
        log_mean=pl.col("log").mean(),
        log_std=pl.col("log").std(),
    )


def _without_placeholders(summaries: pl.DataFrame) -> pl.DataFrame:
    """Leave out a series' commonest number where it is so common that it would hide how the many others spread."""
    people = pl.col("people")
    counts = summaries.group_by("series", NUMBER).agg(people=pl.len())
    runner_up = people.top_k(2).min().over("series")
    has_many_numbers = pl.len().over("series") > MIN_PEOPLE
    placeholders = counts.filter(people >= _PLACEHOLDER_RATIO * runner_up, has_many_numbers)
    return summaries.join(placeholders, on=["series", "value"], how="anti")


def series_statistics(summaries: pl.DataFrame) -> pl.DataFrame:
    """Return a row for each series that MIN_PEOPLE people have, with the columns of `_aggregate` and `_correlations`.

    Numbers that stand for "unknown" are left out of the statistics.
    """
    common = summaries.filter(pl.len().over("series") >= MIN_PEOPLE)
    common = _without_placeholders(common.drop_nulls("value"))
    return _aggregate(common).join(_correlations(common), on="series")
