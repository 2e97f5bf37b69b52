"""The membership attacks and their controls, on cohorts whose right verdict is known."""

import numpy as np
import polars as pl

from synthehr.audit import canaries
from synthehr.audit.checks.membership import check_membership, check_membership_controls
from synthehr.audit.evidence import Evidence
from synthehr.cohort.read import CODE, ID
from tests.audit.examples import named, noisy


def test_earlier_releases_are_attacked_with_the_candidate(case):
    leaky = case.write(case.as_synthetic(noisy(case.members, np.random.default_rng(0))))
    failed = named(check_membership(Evidence(case.real, case.write(case.stand_in), earlier=[leaky])))
    assert "nearest record, with earlier releases" in failed
    assert "nearest record" not in failed


def test_a_steered_cohort_fails_if_it_exposes_people_outside_its_strata(case):
    is_woman = (CODE == "GENDER//F").any().over(ID)
    men = case.as_synthetic(case.members.filter(~is_woman), 2 * 10**12)
    disguised = noisy(men, np.random.default_rng(0)).with_columns(CODE.replace("GENDER//M", "GENDER//F"))
    steered = case.write(pl.concat([case.stand_in.filter(is_woman), disguised]), {"synthehr": {"where": ["GENDER//F"]}})
    subgroups = check_membership(Evidence(case.real, steered))[-1]
    assert subgroups.verdict == "FAIL" and "outside the cohort's strata" in subgroups.finding


def test_a_stratum_of_nearly_everyone_does_not_give_the_few_others_away(case):
    others = case.non_members["subject_id"].unique().sort().head(3).implode()
    real = case.write(
        canaries.with_event(case.real.frame(), "X").filter((CODE != "X") | ~ID.is_in(others)), splits=case.splits
    )
    checks = check_membership_controls(Evidence(real, case.write(case.stand_in, {"synthehr": {"where": ["X"]}})))
    assert "Non-members: all but fewer than 11." in checks[0].finding


def test_unlike_non_members_are_inconclusive(case):
    real = case.with_subjects(
        split=pl.when(pl.col("events").rank("ordinal") > 300).then(pl.lit("train")).otherwise(pl.lit("held_out"))
    )
    checks = check_membership_controls(Evidence(real, case.write(case.stand_in)))
    assert "members and non-members alike" in named(checks, "INCONCLUSIVE")
