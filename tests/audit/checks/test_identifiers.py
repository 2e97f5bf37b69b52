"""The check of identifiers, on an extract with known ones."""

import numpy as np
import pytest

from synthehr.audit.checks.identifiers import check_identifier_controls, check_identifying_codes, identifiers_in
from synthehr.audit.verdict import Verdict
from synthehr.cohort.identifiers import classify
from synthehr.cohort.identifiers.find import find_identifiers
from synthehr.cohort.identifiers.screening import screened
from synthehr.cohort.profile import load_profile
from synthehr.cohort.read import open_cohort
from synthehr.cohort.write import write_cohort
from synthehr.fidelity.compare import prepare_reference
from tests.extracts import Extract, inside

PROFILE = load_profile()


@pytest.fixture(scope="module")
def real(tmp_path_factory):
    """`LATE` is a record number that only a few training people have, and many others."""
    extract = Extract(200)
    serial = 8_100_001 + np.arange(200)
    extract.add("A", serial).add(inside("B//", serial)).add("C", np.floor(extract.age * 12))
    extract.add(inside("D//", extract.age)).add("TEAM//Dr Placeholder").add("PULSE", extract.whole(80, 12))
    extract.add("LATE", serial, holders=55)
    split = ["held_out"] * 50 + ["train"] * 150
    return extract.write(tmp_path_factory.mktemp("real"), {"PULSE": "Ring 555-010-0123"}, split)


def test_a_cohort_that_was_screened_on_the_training_split_passes(real, tmp_path):
    view = screened(real, find_identifiers(real.split("train"), PROFILE))
    write_cohort(tmp_path, view.batches(), {}, view.descriptions())
    checks = check_identifying_codes(real, open_cohort(tmp_path), PROFILE)
    assert [check.verdict for check in checks] == [Verdict.PASS] * 4


def test_identifiers_fail_however_badly_they_were_learned_and_are_named_only_in_private(real, tmp_path):
    made = Extract(3).add("A", [1.5, 2, 3]).add("B//42").add("C", [500, 1080, 1081]).add("D//111").add("D//90")
    made.add("TEAM//Dr Nobody").add("PULSE", [120, 80, 99])
    found = identifiers_in(real, made.write(tmp_path, {"PULSE": "Mail desk@clinic.example"}), PROFILE)
    assert found.codes["code"].to_list() == ["A", "B//42", "C", "D//111", "PULSE", "TEAM//Dr Nobody"]
    assert "TEAM//Dr Nobody\ta person's name in the code" in found.lines()
    for check in found.checks():
        assert check.verdict is Verdict.FAIL
        assert "--retrain" in check.remedy and "--allow-code" in check.remedy
        assert not [word for word in ("Nobody", "TEAM", "111", "@") if word in str(check.as_json())]


def test_allowed_codes_pass_and_so_does_a_record_numbers_code_without_values(real, tmp_path):
    synthetic = Extract(3).add("A").add("TEAM//Dr Placeholder").add("C", [1, 2, 1200]).write(tmp_path)
    assert identifiers_in(real, synthetic, PROFILE, ["TEAM", "C"]).lines() == []


def test_the_control_notices_a_blind_check(real, monkeypatch):
    classify_series = classify.classify_series
    monkeypatch.setattr(classify, "classify_series", lambda summaries: classify_series(summaries).clear())
    assert check_identifier_controls(real, PROFILE)[0].verdict is Verdict.INCONCLUSIVE


def test_fidelity_screens_outside_data(real):
    reference = prepare_reference(real.split("train"), real.split("held_out"))
    for stats in (reference.training, reference.unseen):
        events = stats.cohort.frame()
        assert not {"A", "TEAM//Dr Placeholder"} & set(events["code"])
        assert events.filter(code="C")["numeric_value"].max() == 1080
