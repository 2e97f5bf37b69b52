"""The validity checks, on records and rates whose right verdict is known."""

import polars as pl
import pytest

from synthehr.audit import canaries
from synthehr.audit.checks.glitches import check_glitches, find_glitches, glitch_verdict
from synthehr.audit.evidence import Evidence
from synthehr.audit.policy import load_policy
from synthehr.cohort.profile import load_profile
from synthehr.cohort.read import ID, TIME
from synthehr.stats.rates import Rate
from tests.audit.examples import named, record

POLICY = load_policy()


GLITCHES = [
    (None, [(0, "HOSPITAL_ADMISSION", None), (3, "MEDS_DEATH", None), (3.9, "HOSPITAL_DISCHARGE", None)]),
    (
        None,
        [(day, f"ICU_{edge}", None) for day, edge in zip((0, 1, 1, 2), ["ADMISSION", "DISCHARGE"] * 2, strict=True)],
    ),
    ("events before birth", [(-30_000, "A", None)]),
    ("events after death", [(0, "MEDS_DEATH", None), (1.1, "A", None)]),
    ("demographics in mid-timeline", [(0, "A", None), (1, "RACE//X", None)]),
    ("repeated birth, death or sex", [(0, "MEDS_DEATH", None), (0, "MEDS_DEATH", None)]),
    ("unpaired hospital stays", [(0, "HOSPITAL_ADMISSION", None)]),
    ("unpaired hospital stays", [(0, "HOSPITAL_DISCHARGE", None), (1, "HOSPITAL_ADMISSION", None)]),
    (
        "unmatched starts and ends",
        [(0, "TIMELINE_START", None), (1, "TIMELINE_START", None), (2, "TIMELINE_END", None)],
    ),
    ("codes of the other sex", [(0, "PREGNANCY", None)]),
    ("codes of another age", [(0, "CROUP", None)]),
    ("impossible values", [(0, "PULSE", 900.0)]),
    ("impossible values", [(0, "PULSE", -1.0)]),
]


@pytest.mark.parametrize(("glitch", "events"), GLITCHES)
def test_each_glitch_on_a_worked_example(glitch, events):
    columns = [
        "code",
        "people",
        "people_with_value",
        "women",
        "men",
        "youngest",
        "oldest",
        "low",
        "high",
        "sampled_values",
    ]
    rows = [
        ("PREGNANCY", 50, 0, 50, 0, 18, 50, None, None, None),
        ("CROUP", 50, 0, 25, 25, 0, 6, None, None, None),
        ("PULSE", 50, 50, 25, 25, 0, 90, 40, 180, 500),
    ]
    found = find_glitches(record(*events), pl.DataFrame(rows, columns, orient="row"), load_profile())
    assert [name for name, flag in found.drop(ID).row(0, named=True).items() if flag] == [glitch][: bool(glitch)]


def test_one_impossible_patient_fails_unless_real_ones_are_like_it(case):
    carrier = case.long_record(case.stand_in)
    spoiled = canaries.with_both_sexes(canaries.with_early_death(carrier, "MEDS_DEATH"), "GENDER//F", "GENDER//M")
    synthetic = case.write(pl.concat([case.stand_in.filter(ID != carrier["subject_id"][0]), spoiled]))
    assert named(check_glitches(Evidence(case.real, synthetic))) == {"events after death", "two sexes"}
    messy = canaries.with_early_death(case.long_record(case.members), "MEDS_DEATH")
    real = case.write(pl.concat([case.real.frame(), messy]).unique(), splits=case.splits)
    assert named(check_glitches(Evidence(real, synthetic))) == {"two sexes"}


@pytest.mark.parametrize(("every", "failed"), [(50, set()), (6, {"unpaired hospital stays"})])
def test_other_glitches_fail_on_a_material_excess(case, every, failed):
    spoiled = canaries.with_event(case.stand_in.filter(ID.hash(0) % every == 0), "HOSPITAL_ADMISSION", TIME.max())
    synthetic = case.write(pl.concat([case.stand_in, spoiled]).unique())
    assert named(check_glitches(Evidence(case.real, synthetic))) == failed


@pytest.mark.parametrize(
    ("synthetic", "real", "verdict"),
    [
        (Rate(0.05, 20), Rate(0.0, 20), "PASS"),
        (Rate(0.32, 500), Rate(0.3, 500), "PASS"),
        (Rate(0.5, 20), Rate(0.3, 500), "INCONCLUSIVE"),
        (Rate(0.5, 1000), Rate(0.3, 20), "INCONCLUSIVE"),
        (Rate(0.42, 1000), Rate(0.3, 500), "FAIL"),
    ],
)
def test_glitches(synthetic, real, verdict):
    assert glitch_verdict(synthetic, real, POLICY.level(10), POLICY) == verdict
