"""Strata: groups of patients named by a code or by a range of age at the start of the record."""

import re
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import polars as pl

from synthehr.cohort.profile import Profile, has_prefix, has_role, is_code, is_demographic
from synthehr.cohort.read import CODE, ID, TIME, VALUE, Cohort
from synthehr.conventions import POOLED_AGE, YEAR
from synthehr.errors import InputError

_AGE_PREFIX = "age="
_RAKING_ROUNDS = 200  # more bring overlapping strata closer to their shares, and take longer
_TINY_WEIGHT = 1e-300  # keeps raking from dividing by zero where a stratum is empty


def age_range(stratum: str) -> tuple[int, float] | None:
    """Parse `age=60-79`, `age=65` or `age=80+` as the half-open range of years [60, 80), [65, 66) or [80, inf).

    Return None for a stratum that is not an age.
    """
    if not stratum.lower().startswith(_AGE_PREFIX):
        return None
    match = re.fullmatch(r"(?P<first>\d+)(?:-(?P<last>\d+)|(?P<open_ended>\+))?", stratum[len(_AGE_PREFIX) :])
    if match:
        first = int(match["first"])
        last = int(match["last"] or first)
        if first <= last and first <= POOLED_AGE:
            is_open_ended = match["open_ended"] or last >= POOLED_AGE
            return first, np.inf if is_open_ended else last + 1
    raise InputError(f"`{stratum}` is no age range; write age=60-79 or age=80+ (all ages over 89 count as 90).")


def record_starts(events: pl.DataFrame, profile: Profile) -> pl.DataFrame:
    """Return subject_id, birth, start and age, sorted by subject.

    `start` is the time of the first clinical event from birth on. `age` is the age then, in years, and at most 90.
    """
    births = events.filter(has_role(profile.birth)).group_by(ID).agg(birth=TIME.min())
    demographic_codes = events.select(CODE.unique()).filter(is_demographic(profile))["code"]
    starts = (
        events.lazy()
        .filter(~CODE.is_in(demographic_codes.implode()))
        .join(births.lazy(), on="subject_id", how="left")
        .filter((TIME >= pl.col("birth")).fill_null(True))
        .group_by(ID)
        .agg(start=TIME.min())
        .collect()
    )
    subjects = events.select(ID.unique().sort())
    subjects = subjects.join(births, on="subject_id", how="left", maintain_order="left")
    subjects = subjects.join(starts, on="subject_id", how="left", maintain_order="left")
    years = (pl.col("start") - pl.col("birth")).dt.total_seconds() / YEAR
    return subjects.with_columns(age=years.round(2).clip(0, POOLED_AGE))


def pool_ages(events: pl.DataFrame, profile: Profile) -> pl.DataFrame:
    """Cap at 90 the ages that a source states as values, rather than by a date of birth."""
    age_codes = events.select(CODE.unique()).filter(has_role(profile.age))["code"]
    is_age = CODE.is_in(age_codes.implode())
    return events.with_columns(pl.when(is_age).then(VALUE.clip(upper_bound=POOLED_AGE)).otherwise(VALUE))


def stratum_memberships(
    events: pl.DataFrame, strata: Iterable[str], profile: Profile, prefixes: Sequence[str] = ()
) -> pl.DataFrame:
    """Return subject_id and, for each stratum, a Boolean column that says whether the subject is in it.

    A stratum is an age range, or a code with whatever continues it after `//`. One that is also listed in `prefixes`
    matches every code that starts with it. `MEDS_DEATH` also matches the profile's own codes for death.
    """
    subjects = record_starts(events, profile)
    columns = {}
    for stratum in strata:
        if ages := age_range(stratum):
            columns[stratum] = pl.col("age").is_between(*ages, closed="left").fill_null(False)
            continue
        matches = has_prefix([stratum]) if stratum in prefixes else is_code(stratum)
        if stratum == "MEDS_DEATH":
            matches |= has_role(profile.death)
        columns[stratum] = ID.is_in(events.filter(matches)["subject_id"].unique().implode())
    return subjects.select(ID, *(column.alias(name) for name, column in columns.items()))


def rake(weights: np.ndarray, inside: np.ndarray, shares: Sequence[float]) -> np.ndarray:
    """Rescale weights until each stratum has its share of their sum, by raking (iterative proportional fitting).

    `weights` is [rows]. `inside` is [rows, strata], true where a row is in a stratum. The result sums to 1.
    """
    weights = weights / weights.sum()
    if len(shares) == 0:
        return weights
    for _ in range(_RAKING_ROUNDS):
        for in_stratum, share in zip(inside.T, shares, strict=True):
            weight_in = max(weights[in_stratum].sum(), _TINY_WEIGHT)
            weight_out = max(weights[~in_stratum].sum(), _TINY_WEIGHT)
            weights = np.where(in_stratum, weights / weight_in * share, weights / weight_out * (1 - share))
    return weights


def match_steering(real: Cohort, synthetic: Cohort, profile: Profile) -> Cohort:
    """Select the real patients that a synthetic cohort should resemble, given how its sampling was steered.

    Keep those in every `where` stratum of the synthetic cohort's metadata. Then subsample them, with a fixed seed, so
    that each `mix` stratum has about its requested share. An unsteered cohort matches all of `real`.
    """
    steering = synthetic.metadata().get("synthehr", {})
    where: list[str] = steering.get("where", [])
    mix: Mapping[str, float] = steering.get("mix", {})
    if not (where or mix) or not len(real):
        return real
    prefixes = steering.get("conditions", [])
    batches = (stratum_memberships(events, {*where, *mix}, profile, prefixes) for events in real.batches())
    subjects = pl.concat(batches).sort(ID)
    for stratum in where:
        subjects = subjects.filter(subjects[stratum])
    if mix and subjects.height:
        inside = np.column_stack([subjects[stratum] for stratum in mix])
        weights = rake(np.ones(subjects.height), inside, list(mix.values()))
        uniforms = np.random.default_rng(0).random(subjects.height)
        subjects = subjects.filter(uniforms * weights.max() < weights)  # rejection sampling
    return real.only(subjects["subject_id"])
