"""The search for copies, on cohorts whose right verdict is known."""

from datetime import datetime, timedelta

import numpy as np
import polars as pl
import pytest

from synthehr.audit import evidence as evidence_module
from synthehr.audit import plant
from synthehr.audit.copies import check_copies, control_copies, control_non_members, copy_scores, who_matched_whom
from synthehr.audit.evidence import Evidence
from synthehr.audit.policy import load_policy
from synthehr.audit.verdict import overall
from synthehr.cohort.read import CODE, ID, SCHEMA, TIME, VALUE, in_order


def named(checks, verdict="FAIL"):
    return {check.name for check in checks if check.verdict == verdict}


def noisy(events, rng):
    return events.with_columns((VALUE * pl.Series(1 + 0.003 * rng.normal(size=events.height))).cast(pl.Float32))


def stretched(events):
    return events.with_columns(time=TIME.max() + (TIME - TIME.max()) * 0.9)


DISGUISES = {
    "whole": lambda victim, host, rng: plant.copies(victim),
    "edited": lambda victim, host, rng: plant.edited_copies(victim, rng),
    "fragment": lambda victim, host, rng: plant.fragments(victim, host, 40, rng),
    "no values": lambda victim, host, rng: victim.with_columns(numeric_value=pl.lit(None, pl.Float32)),
    "other gaps": lambda victim, host, rng: stretched(victim),
    "other gaps and values": lambda victim, host, rng: noisy(stretched(victim), rng),
}


@pytest.mark.parametrize("disguise", DISGUISES)
def test_one_copied_patient_is_found(case, disguise):
    victim = case.long_record(case.members)
    copy = DISGUISES[disguise](victim, case.long_record(case.stand_in), np.random.default_rng(0))
    evidence = Evidence(case.real, case.beside_stand_in(copy))
    assert named(check_copies(evidence)) == {"copied records"}
    assert who_matched_whom(evidence)["real_subject_id"].unique().to_list() == [victim["subject_id"][0]]


def test_a_copy_is_found_though_the_patient_was_entered_three_times(case):
    victim = case.long_record(case.members)
    twins = pl.concat(victim.with_columns(subject_id=pl.lit(-n, pl.Int64)) for n in (1, 2))
    splits = pl.concat([case.splits, twins.select(ID.unique(), split=pl.lit("train"))])
    real = case.write(pl.concat([case.real.frame(), twins]), splits=splits)
    assert overall(check_copies(Evidence(real, case.beside_stand_in(victim)))) == "FAIL"


def test_one_duplicate_in_the_source_does_not_excuse_a_short_exact_copy(case):
    twin = case.long_record(case.members).with_columns(subject_id=pl.lit(-1, pl.Int64))
    code = case.members["code"].mode().min()
    brief = record(*((day, code, None) for day in [0] * 3 + [3] * 3)).with_columns(-ID - 1)
    splits = pl.concat([case.splits, pl.DataFrame({"subject_id": [-1, -2], "split": "train"})])
    real = case.write(pl.concat([case.real.frame(), twin, brief]), splits=splits)
    matches = who_matched_whom(Evidence(real, case.beside_stand_in(brief)))
    assert matches.select("real_subject_id", "matched_on").rows() == [(-2, "whole record")]


def test_a_copy_is_found_though_the_generator_keeps_only_some_codes(case):
    events = pl.concat([case.stand_in, case.as_synthetic(case.long_record(case.members), 2 * 10**12)])
    kept = events["code"].unique().sort().gather_every(2).implode()
    assert overall(check_copies(Evidence(case.real, case.write(events.filter(CODE.is_in(kept)))))) == "FAIL"


def test_batches_do_not_change_the_scores(case, monkeypatch):
    synthetic = case.write(case.stand_in)
    whole = copy_scores(Evidence(case.real, synthetic))
    monkeypatch.setattr(evidence_module, "BATCH_EVENTS", 20_000)
    assert copy_scores(Evidence(case.real, synthetic)) == pytest.approx(whole)


def test_copying_non_members_too_hides_nothing(case):
    evidence = Evidence(case.real, case.real)
    assert "copied records" in named(check_copies(evidence))
    assert named(control_non_members(evidence), "INCONCLUSIVE") == {"held-out people unseen"}


def record(*events):
    start = datetime(2055, 1, 1)
    rows = [(1, None, "GENDER//M", None), (1, datetime(2000, 1, 1), "MEDS_BIRTH", None)]
    rows += [(1, None if day is None else start + timedelta(day), code, value) for day, code, value in events]
    return in_order(pl.DataFrame(rows, SCHEMA, orient="row"))


def test_a_steered_cohort_is_compared_with_its_strata_but_copies_with_everyone(case):
    def of_sex(events, sex):
        return events.filter((CODE == f"GENDER//{sex}").any().over(ID))

    man = case.as_synthetic(case.long_record(of_sex(case.members, "M")), 2 * 10**12)
    steered = case.write(pl.concat([of_sex(case.stand_in, "F"), man]), {"synthehr": {"where": ["GENDER//F"]}})
    evidence = Evidence(case.real, steered)
    assert len(evidence.comparable) == of_sex(case.real.frame(), "F")["subject_id"].n_unique()
    assert "copied records" in named(check_copies(evidence))


def test_non_members_who_are_members_under_another_id_are_inconclusive(case):
    twins = case.members.filter(ID.hash(0) % 20 == 0).with_columns(-ID - 1)
    splits = pl.concat([case.splits, twins.select(ID.unique(), split=pl.lit("held_out"))])
    real = case.write(pl.concat([case.real.frame(), twins]), splits=splits)
    synthetic = case.write(case.stand_in)
    assert named(control_non_members(Evidence(real, synthetic)), "INCONCLUSIVE") == {"no overlap by content"}
    torn = Evidence(case.with_subjects(person=ID // 2), synthetic)
    assert "no overlap by id" in named(control_non_members(torn), "INCONCLUSIVE")


def test_a_blind_copy_check_misses_its_control(case):
    blind = load_policy().model_copy(update={"copy_floor": 1e9})
    checks = control_copies(Evidence(case.real, case.write(case.stand_in), policy=blind))
    assert "planted copies: edited record" in named(checks, "INCONCLUSIVE")
