"""Strata: groups of patients named by a code or by a range of age at the start of the record."""

import re
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import polars as pl

from synthehr.cohort.profile import Profile, has_prefix, has_role, is_code
from synthehr.cohort.read import CODE, ID, TIME, VALUE, Cohort
from synthehr.conventions import POOLED_AGE, YEAR
from synthehr.errors import InputError

_RAKING_ROUNDS = 200


def age_range(stratum: str) -> tuple[int, float] | None:
    """Read `age=60-79`, `age=65` or `age=80+` as whole years from the first up to, not including, the second."""
    if not stratum.lower().startswith("age="):
        return None
    match = re.fullmatch(r"(\d+)(?:-(\d+)|(\+))?", stratum[4:])
    if not match or int(match[2] or match[1]) < int(match[1]) or int(match[1]) > POOLED_AGE:
        raise InputError(f"`{stratum}` is no age range; write age=60-79 or age=80+ (all ages over 89 count as 90).")
    last = int(match[2] or match[1])
    return int(match[1]), np.inf if match[3] or last >= POOLED_AGE else last + 1


def record_starts(events: pl.DataFrame, profile: Profile) -> pl.DataFrame:
    """Return subject_id, birth, start and age: the first clinical event from birth on, and the years until then."""
    births = events.filter(has_role(profile.birth)).group_by(ID).agg(birth=TIME.min())
    codes = events.select(pl.col("code").unique())
    demographic = codes.filter(has_role(profile.birth) | has_role(profile.sex) | has_role(profile.race))["code"]
    starts = (
        events.lazy()
        .filter(~pl.col("code").is_in(demographic.implode()))
        .join(births.lazy(), on="subject_id", how="left")
        .filter((TIME >= pl.col("birth")).fill_null(True))
        .group_by(ID)
        .agg(start=TIME.min())
        .collect()
    )
    years = (pl.col("start") - pl.col("birth")).dt.total_seconds() / YEAR
    table = events.select(ID.unique().sort())
    for part in (births, starts):
        table = table.join(part, on="subject_id", how="left", maintain_order="left")
    return table.with_columns(age=years.round(2).clip(0, POOLED_AGE))


def pool_ages(events: pl.DataFrame, profile: Profile) -> pl.DataFrame:
    """Pool the ages over 89 that a source states as values, rather than by a date of birth."""
    codes = events.select(CODE.unique()).filter(has_role(profile.age))["code"]
    pooled = pl.when(CODE.is_in(codes.implode())).then(VALUE.clip(upper_bound=POOLED_AGE)).otherwise(VALUE)
    return events.with_columns(pooled)


def stratum_memberships(
    events: pl.DataFrame, strata: Iterable[str], profile: Profile, prefixes: Sequence[str] = ()
) -> pl.DataFrame:
    """Return subject_id and one Boolean column a stratum. Strata in `prefixes` match any continuation."""
    table = record_starts(events, profile)
    columns = {}
    for stratum in strata:
        if ages := age_range(stratum):
            columns[stratum] = pl.col("age").is_between(*ages, closed="left").fill_null(False)
        else:
            meets = has_prefix([stratum]) if stratum in prefixes else is_code(stratum)
            having = events.filter(meets | has_role(profile.death) if stratum == "MEDS_DEATH" else meets)
            columns[stratum] = ID.is_in(having["subject_id"].unique().implode())
    return table.select(ID, *(column.alias(name) for name, column in columns.items()))


def rake(weights: np.ndarray, inside: np.ndarray, shares: Sequence[float]) -> np.ndarray:
    """Rescale weights, as little as possible, until each column of `inside` holds its share of them."""
    weights = weights / weights.sum()
    for _ in range(_RAKING_ROUNDS if len(shares) else 0):
        for column, share in zip(inside.T, shares, strict=True):
            held, rest = max(weights[column].sum(), 1e-300), max(weights[~column].sum(), 1e-300)
            weights = np.where(column, weights / held * share, weights / rest * (1 - share))
    return weights


def match_steering(real: Cohort, synthetic: Cohort, profile: Profile) -> Cohort:
    """Return the real patients that a steered cohort should resemble: its strata, thinned to its mix."""
    steering = synthetic.metadata().get("synthehr", {})
    where: list[str] = steering.get("where", [])
    mix: Mapping[str, float] = steering.get("mix", {})
    if not (where or mix) or not len(real):
        return real
    prefixes = steering.get("conditions", [])
    table = pl.concat(stratum_memberships(events, {*where, *mix}, profile, prefixes) for events in real.batches()).sort(
        ID
    )
    for stratum in where:
        table = table.filter(table[stratum])
    if mix and table.height:
        weights = rake(np.ones(table.height), np.column_stack([table[name] for name in mix]), list(mix.values()))
        table = table.filter(np.random.default_rng(0).random(table.height) * weights.max() < weights)
    return real.only(table["subject_id"])
