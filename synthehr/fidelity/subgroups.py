"""Choose the strata for which the main figures are repeated."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import polars as pl

from synthehr.cohort.profile import Profile, has_prefix, has_role
from synthehr.cohort.read import CODE
from synthehr.cohort.strata import age_range
from synthehr.conventions import MIN_PEOPLE
from synthehr.fidelity.patient_arrays import PatientArrays, distinct_people

AGE_STRATA = ("age=0-17", "age=18-39", "age=40-59", "age=60-79", "age=80+")
MAX_RACES = 5

StratumRule = Callable[[PatientArrays], np.ndarray]  # marks the patients of any cohort who are in one stratum


def _in_age_range(stratum: str, arrays: PatientArrays) -> np.ndarray:
    first, beyond = age_range(stratum) or (0, np.inf)
    return (first <= arrays.age) & (arrays.age < beyond)


def _having(selector: pl.Expr) -> StratumRule:
    return lambda arrays: arrays.having(selector)


def choose_strata(
    training: PatientArrays, people: np.ndarray, profile: Profile, conditions: Sequence[str]
) -> dict[str, StratumRule]:
    """Return the sexes, ages, races, outcomes and conditions with enough training people both inside and outside."""
    common_codes = pl.DataFrame({"code": training.codes.common}, {"code": pl.String})
    races = common_codes.filter(has_role(profile.race))["code"].head(MAX_RACES)
    rules: dict[str, StratumRule] = {
        "female": _having(has_role(profile.female)),
        "male": _having(has_role(profile.male)),
        **{stratum: partial(_in_age_range, stratum) for stratum in AGE_STRATA},
        **{race: _having(CODE.eq(race)) for race in races},
        "died": _having(has_role(profile.death)),
        "did not die": lambda arrays: ~arrays.having(has_role(profile.death)),
        **{prefix: _having(has_prefix([prefix])) for prefix in conditions if prefix != "MEDS_DEATH"},
    }

    def has_enough_on_each_side(inside: np.ndarray) -> bool:
        return all(distinct_people(np.flatnonzero(side), people) >= MIN_PEOPLE for side in (inside, ~inside))

    return {name: rule for name, rule in rules.items() if has_enough_on_each_side(rule(training))}
