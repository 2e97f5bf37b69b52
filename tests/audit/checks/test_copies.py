"""The search for copies, on cohorts whose right verdict is known."""

import numpy as np
import polars as pl
import pytest

from synthehr.audit import canaries
from synthehr.audit import evidence as evidence_module
from synthehr.audit.checks.copies import _highest_by_chance, check_copies, copy_scores, list_copies
from synthehr.audit.checks.copy_controls import (
    check_copy_controls,
    check_splits_are_disjoint,
    copy_sensitivity,
    describe_copy_sensitivity,
)
from synthehr.audit.evidence import Evidence
from synthehr.audit.overlap.ngrams import EVENTS_AND_GAPS
from synthehr.audit.overlap.sets import SetIndex
from synthehr.audit.policy import load_policy
from synthehr.audit.verdict import overall
from synthehr.cohort.profile import load_profile
from synthehr.cohort.read import CODE, ID, TIME, sort_events
from tests.audit.examples import named, noisy, record

DISGUISED = (canaries.EDITED, canaries.SHUFFLED, canaries.UNDATED)


def stretched(events):
    return events.with_columns(time=TIME.max() + (TIME - TIME.max()) * 0.9)


DISGUISES = {
    "whole": lambda target, carrier, rng: canaries.whole_copies(target),
    "edited": lambda target, carrier, rng: canaries.edited_copies(target, rng),
    "fragment": lambda target, carrier, rng: canaries.fragments(target, carrier, 40, rng),
    "no values": lambda target, carrier, rng: target.with_columns(numeric_value=pl.lit(None, pl.Float32)),
    "shuffled": lambda target, carrier, rng: canaries.shuffled_copies(target, load_profile(), rng),
    "undated and edited": lambda target, carrier, rng: canaries.undated_copies(
        canaries.edited_copies(target, rng), load_profile()
    ),
    "other gaps": lambda target, carrier, rng: stretched(target),
    "other gaps and values": lambda target, carrier, rng: noisy(stretched(target), rng),
}


@pytest.mark.parametrize("disguise", DISGUISES)
def test_one_copied_patient_is_found(case, disguise):
    target = case.long_record(case.members)
    copy = DISGUISES[disguise](target, case.long_record(case.stand_in), np.random.default_rng(0))
    evidence = Evidence(case.real, case.beside_stand_in(copy))
    assert named(check_copies(evidence)) == {"copied records"}
    assert list_copies(evidence)["real_subject_id"].unique().to_list() == [target["subject_id"][0]]


def test_a_copy_is_found_though_the_patient_was_entered_three_times(case):
    target = case.long_record(case.members)
    twins = pl.concat(target.with_columns(subject_id=pl.lit(-n, pl.Int64)) for n in (1, 2))
    splits = pl.concat([case.splits, twins.select(ID.unique(), split=pl.lit("train"))])
    real = case.write(pl.concat([case.real.frame(), twins]), splits=splits)
    assert overall(check_copies(Evidence(real, case.beside_stand_in(target)))) == "FAIL"


def test_one_duplicate_in_the_source_does_not_excuse_a_short_exact_copy(case):
    twin = case.long_record(case.members).with_columns(subject_id=pl.lit(-1, pl.Int64))
    code = case.members["code"].mode().min()
    brief = record(*((day, code, None) for day in [0] * 3 + [3] * 3)).with_columns(-ID - 1)
    splits = pl.concat([case.splits, pl.DataFrame({"subject_id": [-1, -2], "split": "train"})])
    real = case.write(pl.concat([case.real.frame(), twin, brief]), splits=splits)
    matches = list_copies(Evidence(real, case.beside_stand_in(brief)))
    assert matches.select("real_subject_id", "matched_on").rows() == [(-2, "whole record")]


def test_a_copy_is_found_though_the_generator_keeps_only_some_codes(case):
    events = pl.concat([case.stand_in, case.as_synthetic(case.long_record(case.members), 2 * 10**12)])
    kept = events["code"].unique().sort().gather_every(2).implode()
    assert overall(check_copies(Evidence(case.real, case.write(events.filter(CODE.is_in(kept)))))) == "FAIL"


def test_batches_do_not_change_the_scores(case, monkeypatch):
    synthetic = case.write(case.stand_in)
    whole = copy_scores(Evidence(case.real, synthetic))
    monkeypatch.setattr(evidence_module, "AUDIT_BATCH_EVENTS", 20_000)
    assert copy_scores(Evidence(case.real, synthetic)) == pytest.approx(whole)


def test_copying_non_members_too_hides_nothing(case):
    evidence = Evidence(case.real, case.real)
    assert "copied records" in named(check_copies(evidence))
    assert named(check_splits_are_disjoint(evidence), "INCONCLUSIVE") == {"held-out people unseen"}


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
    assert named(check_splits_are_disjoint(Evidence(real, synthetic)), "INCONCLUSIVE") == {"no overlap by content"}
    torn = Evidence(case.with_subjects(person=ID // 2), synthetic)
    assert "no overlap by id" in named(check_splits_are_disjoint(torn), "INCONCLUSIVE")


def test_a_blind_copy_check_misses_its_control(case):
    blind = load_policy().model_copy(update={"copy_floor": 1e9})
    checks = check_copy_controls(Evidence(case.real, case.write(case.stand_in), policy=blind))
    assert named(checks, "INCONCLUSIVE") >= {f"planted copies: {kind}" for kind in DISGUISED}


def claims(people, codes=150):
    """Records of 5 to 15 codes without values, on a few days, some codes far commoner than others."""
    rng = np.random.default_rng(0)
    subjects = np.repeat(np.arange(people), rng.integers(5, 16, people))
    frequency = 1 / np.arange(1, codes + 1)
    drawn = rng.choice(codes, len(subjects), p=frequency / frequency.sum())
    events = pl.DataFrame({"subject_id": subjects, "day": rng.integers(0, 30, len(subjects)), "number": drawn})
    time = pl.datetime(2010, 1, 1) + pl.duration(days="day")
    return events.select(ID, time=time, code=pl.format("DX//{}", "number"), numeric_value=pl.lit(None, pl.Float32))


@pytest.fixture(scope="module")
def short(make_case):
    return make_case(sort_events(claims(2400)), members=1200, non_members=600)


def test_short_records_pass_and_the_report_says_what_would_be_found(short):
    evidence = Evidence(short.real, short.write(short.stand_in))
    checks = check_copies(evidence) + check_copy_controls(evidence) + check_splits_are_disjoint(evidence)
    assert {check.verdict for check in checks} == {"PASS"}
    found = copy_sensitivity(evidence)
    assert found["copies_caught"][canaries.SHUFFLED] < 0.5
    assert all(0.01 < share <= 0.05 for share in found["smallest_share"].values())
    assert "undated copies of 2% of the training people would have been found" in " ".join(
        describe_copy_sensitivity(found)
    )


UNORDERED = {
    "shuffled": lambda targets, rng: canaries.shuffled_copies(targets, load_profile(), rng),
    "undated": lambda targets, rng: canaries.undated_copies(targets, load_profile()),
    "undated and edited": lambda targets, rng: canaries.undated_copies(
        canaries.edited_copies(targets, rng), load_profile()
    ),
}


@pytest.mark.parametrize("disguise", UNORDERED)
def test_a_twentieth_of_short_records_copied_without_order_fails(short, disguise):
    copies = UNORDERED[disguise](short.members.filter(ID % 20 == 0), np.random.default_rng(0))
    assert "near copies" in named(check_copies(Evidence(short.real, short.beside_stand_in(copies))))


def test_close_matches_of_members_and_non_members_alike_are_no_near_copies(short):
    copies = canaries.undated_copies(short.real.frame().filter(ID % 10 == 0), load_profile())
    assert "near copies" in named(check_copies(Evidence(short.real, short.beside_stand_in(copies))), "PASS")


def test_short_records_with_too_few_non_members_miss_their_controls(make_case):
    few = make_case(sort_events(claims(1200)), members=600, non_members=60)
    evidence = Evidence(few.real, few.write(few.stand_in))
    assert named(check_copy_controls(evidence), "INCONCLUSIVE") >= {f"planted copies: {kind}" for kind in DISGUISED[1:]}
    assert "copies of 5% of them could have been missed" in " ".join(
        describe_copy_sensitivity(copy_sensitivity(evidence))
    )


def test_a_blind_comparison_of_sets_misses_its_controls(short, monkeypatch):
    monkeypatch.setattr(SetIndex, "scored_pairs", lambda *_: iter(()))
    checks = check_copy_controls(Evidence(short.real, short.write(short.stand_in)))
    assert named(checks, "INCONCLUSIVE") >= {f"planted copies: {kind}" for kind in DISGUISED[1:]}


def test_records_that_only_their_dates_tell_apart_leave_no_unordered_copy_to_plant(make_case):
    alike = make_case(sort_events(claims(1200, codes=2)))
    checks = check_copy_controls(Evidence(alike.real, alike.write(alike.stand_in)))
    assert named(checks, "NOT TESTED") == {f"planted copies: {kind}" for kind in DISGUISED[1:]}


def with_extra_events(case, member_ids, events):
    """Give some members, and one synthetic patient, the same events a year after their records."""

    def extended(records, ids):
        extra = pl.DataFrame(events, ["day", "code"], orient="row").join(pl.DataFrame({"subject_id": ids}), how="cross")
        ends = records.group_by(ID).agg(end=TIME.max())
        time = pl.col("end") + pl.duration(days=365 + pl.col("day"))
        extra = extra.join(ends, on="subject_id").select(ID, time.alias("time"), CODE)
        return pl.concat([records, extra], how="diagonal")

    real = case.write(extended(case.real.frame(), member_ids), splits=case.splits)
    return Evidence(real, case.write(extended(case.stand_in, [case.stand_in["subject_id"][0]])))


def test_a_rare_panel_in_common_is_no_copy(short):
    holders = short.members["subject_id"].unique().sort().head(12)
    evidence = with_extra_events(short, holders, [(0, f"ALLERGEN//{n}") for n in range(40)])
    assert copy_scores(evidence).max() < 1


def test_a_rare_schedule_in_common_is_no_copy(short):
    days = np.cumsum(np.random.default_rng(0).choice([2, 3], 12)).tolist()
    visits = [(day, code) for day in days for code in ("DX//0", "DX//1")]
    evidence = with_extra_events(short, short.members["subject_id"].head(1), visits)
    assert EVENTS_AND_GAPS not in list_copies(evidence)["matched_on"]


def test_long_series_that_cover_the_same_range_are_no_copy(short):
    def with_series(records, seed):
        values = np.random.default_rng(seed).integers(100, 200, 400).astype(np.float32)
        series = records.head(1).select(ID, TIME).join(pl.DataFrame({"numeric_value": values}), how="cross")
        timed = series.with_columns(TIME + pl.duration(hours=pl.int_range(400)), code=pl.lit("PRESSURE"))
        return pl.concat([records, timed], how="diagonal")

    real = short.write(with_series(short.real.frame(), 0), splits=short.splits)
    assert copy_scores(Evidence(real, short.write(with_series(short.stand_in, 1)))).max() < 1


def test_chance_is_measured_where_under_a_hundredth_of_a_large_cohort_has_any_match():
    best = np.zeros(50_000)
    best[:10] = 1000  # duplicate records
    assert _highest_by_chance(best, tries=10_000, floor=50) == 0
    best[10:50] = 17
    assert _highest_by_chance(best, tries=25_000, floor=50) == pytest.approx(34)
    best[10:50] = 1000
    assert _highest_by_chance(best, tries=25_000, floor=50) == 50
