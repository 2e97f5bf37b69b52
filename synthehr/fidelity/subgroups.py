"""The strata that the main figures are repeated for."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import polars as pl

from synthehr.cohort.profile import Profile, has_prefix, has_role
from synthehr.cohort.read import CODE
from synthehr.cohort.strata import age_range
from synthehr.conventions import MIN_PEOPLE
from synthehr.fidelity.metrics.distances import people_behind
from synthehr.fidelity.patient_arrays import PatientArrays

AGE_BANDS = ("age=0-17", "age=18-39", "age=40-59", "age=60-79", "age=80+")
MOST_RACES = 5
Members = Callable[[PatientArrays], np.ndarray]


def _aged(band: str, records: PatientArrays) -> np.ndarray:
    first, beyond = age_range(band) or (0, np.inf)
    age = records.patients["age"].to_numpy()
    return (first <= age) & (age < beyond)


def _having(selector: pl.Expr) -> Members:
    return lambda records: records.having(selector)


def choose_strata(
    real: PatientArrays, people: np.ndarray, profile: Profile, conditions: Sequence[str]
) -> dict[str, Members]:
    """Return the sexes, ages, races, outcomes and conditions with enough training people both inside and outside."""
    races = pl.DataFrame({"code": real.codes.common}, {"code": pl.String}).filter(has_role(profile.race))["code"]
    strata: dict[str, Members] = {
        "female": _having(has_role(profile.female)),
        "male": _having(has_role(profile.male)),
        **{band: partial(_aged, band) for band in AGE_BANDS},
        **{race: _having(CODE.eq(race)) for race in races.head(MOST_RACES)},
        "died": _having(has_role(profile.death)),
        "did not die": lambda records: ~records.having(has_role(profile.death)),
        **{prefix: _having(has_prefix([prefix])) for prefix in conditions if prefix != "MEDS_DEATH"},
    }

    def divides(inside: np.ndarray) -> bool:
        return all(people_behind(np.flatnonzero(side), people) >= MIN_PEOPLE for side in (inside, ~inside))

    return {name: members for name, members in strata.items() if divides(members(real))}
