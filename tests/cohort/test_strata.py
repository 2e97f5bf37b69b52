import math
from datetime import datetime

import numpy as np
import polars as pl
import pytest

from synthehr.cohort.profile import load_profile
from synthehr.cohort.read import SCHEMA, open_cohort
from synthehr.cohort.strata import age_range, match_steering, pool_ages, rake, stratum_memberships
from synthehr.cohort.write import write_cohort
from synthehr.errors import InputError


@pytest.mark.parametrize(
    ("stratum", "years"),
    [
        ("age=60-79", (60, 80)),
        ("AGE=65", (65, 66)),
        ("age=80+", (80, math.inf)),
        ("age=85-90", (85, math.inf)),
        ("GENDER//F", None),
    ],
)
def test_an_age_range_includes_its_last_year(stratum, years):
    assert age_range(stratum) == years


@pytest.mark.parametrize("stratum", ["age=", "age=old", "age=79-60", "age=91+"])
def test_a_range_that_no_one_can_be_in_is_refused(stratum):
    with pytest.raises(InputError, match="no age range"):
        age_range(stratum)


def test_a_stratum_is_an_age_at_the_start_a_whole_code_or_a_listed_prefix():
    rows = [
        (1, datetime(1950, 1, 1), "MEDS_BIRTH", None),
        (1, datetime(2015, 6, 1), "DX//E11", None),
        (1, datetime(2020, 6, 1), "DX//I10", None),
        (2, datetime(2020, 6, 1), "DX//E119", None),
    ]
    events = pl.DataFrame(rows, SCHEMA, orient="row")
    strata = ["age=65", "age=70+", "DX", "DX//E11"]
    assert stratum_memberships(events, strata, load_profile()).rows() == [
        (1, True, False, True, True),
        (2, False, False, True, False),
    ]
    assert stratum_memberships(events, ["DX//E11"], load_profile(), ["DX//E11"])["DX//E11"].all()


def test_raking_meets_every_share_and_keeps_the_odds_ratio():
    inside = np.array([[True, True], [True, False], [False, True], [False, False]])
    both, first, second, neither = weights = rake(np.array([4.0, 1.0, 2.0, 3.0]), inside, [0.3, 0.8])
    assert weights @ inside == pytest.approx([0.3, 0.8])
    assert (both * neither) / (first * second) == pytest.approx((4 * 3) / (1 * 2))


def test_real_patients_are_matched_to_a_steered_cohorts_strata_and_mix(tmp_path):
    rows = [(subject, None, "WARD//A" if subject % 2 else "WARD//B", None) for subject in range(4000)]
    rows += [(subject, None, "ILL", None) for subject in range(400)]
    events = pl.DataFrame(rows, SCHEMA, orient="row").sort("subject_id")
    write_cohort(tmp_path / "real", [events], {})
    write_cohort(tmp_path / "steered", [events[:1]], {"synthehr": {"where": ["WARD//A"], "mix": {"ILL": 0.5}}})
    real = open_cohort(tmp_path / "real")
    matched = match_steering(real, open_cohort(tmp_path / "steered"), load_profile()).subjects["subject_id"]
    assert (matched % 2 == 1).all()
    assert (matched < 400).sum() == 200
    assert (matched < 400).mean() == pytest.approx(0.5, abs=0.05)
    assert match_steering(real, real, load_profile()) is real


def test_ages_stated_as_values_are_pooled():
    ages = ["AGE", "Age", "age_years", "AGE//years", "DEMOGRAPHIC//AGE_AT_ADMISSION", "anchor_age"]
    others = ["AGE//days", "LAB//VOLTAGE", "AGE_DAYS", "STAGE", "AGE_AT_ADMISSION_DAYS"]
    events = pl.DataFrame({"code": ages + others + ages, "numeric_value": [97.0] * 11 + [89.0] * 6})
    assert pool_ages(events, load_profile())["numeric_value"].to_list() == [90] * 6 + [97] * 5 + [89] * 6
