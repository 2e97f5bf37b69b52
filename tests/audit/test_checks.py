"""Each check on a cohort whose right verdict is known."""

from datetime import datetime, timedelta

import numpy as np
import pandas as pd
import polars as pl
import pytest
from anonymeter.evaluators import InferenceEvaluator, LinkabilityEvaluator

from synthehr.audit import canaries
from synthehr.audit import checklist as examine_module
from synthehr.audit.checklist import run_checks
from synthehr.audit.checks import anonymeter
from synthehr.audit.checks.anonymeter import check_anonymity
from synthehr.audit.checks.glitches import check_glitches, find_glitches
from synthehr.audit.checks.membership import check_membership, control_membership
from synthehr.audit.checks.rare import check_rare
from synthehr.audit.checks.weights import check_reach, check_weights
from synthehr.audit.evidence import Evidence
from synthehr.audit.policy import load_policy
from synthehr.audit.verdict import CheckGroup, Verdict, overall
from synthehr.cohort.profile import load_profile
from synthehr.cohort.read import CODE, ID, SCHEMA, TIME, VALUE, open_cohort, sort_events
from synthehr.run.manifest import Manifest


def named(checks, verdict="FAIL"):
    return {check.name for check in checks if check.verdict == verdict}


def noisy(events, rng):
    return events.with_columns((VALUE * pl.Series(1 + 0.003 * rng.normal(size=events.height))).cast(pl.Float32))


def test_the_training_set_fails_every_kind_of_attack(case):
    checks = run_checks(Evidence(case.real, case.real.split("train")))
    assert named(checks) >= {"copied records", "rare values", "rare codes", "singling out", "linkability"}
    assert all(check.verdict == "FAIL" for check in checks if check.group is CheckGroup.MEMBERSHIP)
    assert "inference of the most measured value" in named(checks)


def test_values_drawn_from_the_training_table_fail(case):
    turn = pl.int_range(pl.len()).over(CODE).alias("turn")
    values = case.members.select(CODE, VALUE, turn)
    many = pl.concat(case.stand_in.with_columns(ID + n * 10**6) for n in range(3)).drop("numeric_value")
    events = many.with_columns(turn).join(values, on=["code", "turn"], how="left", maintain_order="left")
    assert named(check_rare(Evidence(case.real, case.write(events)))) == {"rare values"}


def test_a_code_is_rare_by_people_not_by_subjects(case):
    holders = case.members.filter(ID.is_in(case.members["subject_id"].unique().sort().head(11).implode()))
    added = canaries.with_event(holders, "X").filter(CODE == "X")
    real = case.write(pl.concat([case.real.frame(), added]), splits=case.splits)
    synthetic = case.write(canaries.with_event(case.stand_in, "X"))
    assert overall(check_rare(Evidence(real, synthetic))) == "PASS"
    first, second = added["subject_id"].head(2)
    merged = type(real)(real.root, real.files, real.subjects.with_columns(pl.col("person").replace(first, second)))
    assert named(check_rare(Evidence(merged, synthetic))) == {"rare codes"}


def test_earlier_releases_are_attacked_with_the_candidate(case):
    leaky = case.write(case.as_synthetic(noisy(case.members, np.random.default_rng(0))))
    failed = named(check_membership(Evidence(case.real, case.write(case.stand_in), earlier=[leaky])))
    assert "nearest record, with earlier releases" in failed
    assert "nearest record" not in failed


def test_a_named_sensitive_code_is_attacked_reproducibly(case):
    policy = load_policy().model_copy(update={"sensitive_codes": ["ICU_ADMISSION"]})
    evidence = Evidence(case.real, case.write(case.stand_in), policy=policy)
    checks = check_anonymity(evidence)
    assert checks[-1].name == "inference of sensitive code 1"
    assert checks[-1].figures["risk"]["low"] == 0
    assert check_anonymity(evidence) == checks


def test_a_sensitive_code_that_few_non_members_have_cannot_pass(case):
    holders = case.members.filter(ID.is_in(case.members["subject_id"].unique().sort().head(20).implode()))
    added = canaries.with_event(holders, "HIV").filter(CODE == "HIV")
    real = case.write(pl.concat([case.real.frame(), added]), splits=case.splits)
    synthetic = case.write(pl.concat([case.stand_in, canaries.with_event(case.long_record(case.stand_in), "HIV")]))
    policy = load_policy().model_copy(update={"sensitive_codes": ["HIV", "NOT RELEASED"]})
    checks = check_anonymity(Evidence(real, synthetic, policy=policy))
    assert [(c.name, c.verdict) for c in checks if "sensitive" in c.name] == [
        ("inference of sensitive code 1", "INCONCLUSIVE"),
        ("inference of sensitive code 2", "NOT TESTED"),
    ]


def test_a_misspelt_sensitive_code_and_a_value_at_its_ceiling_are_not_left_untested(case):
    def scored(events):
        scores = events.group_by(ID).agg(TIME.max(), code=pl.lit("SCORE//COMA"))
        scores = scores.with_columns(numeric_value=pl.when(ID % 8 == 0).then(3 + ID % 11).otherwise(15))
        return pl.concat([events.with_columns(VALUE * None), scores], how="vertical_relaxed").cast(events.schema)

    real = case.write(scored(case.real.frame()), splits=case.splits)
    policy = load_policy().model_copy(update={"sensitive_codes": ["f", "ABSENT"]})
    checks = run_checks(Evidence(real, case.write(scored(case.stand_in)), policy=policy), ["anonymeter"])
    verdicts = {check.name: check.verdict for check in checks}
    assert verdicts["inference of sensitive code 1"] is Verdict.INCONCLUSIVE  # the data has GENDER//F
    assert verdicts["inference of sensitive code 2"] is Verdict.NOT_TESTED
    assert verdicts["inference of the most measured value"] is not Verdict.NOT_TESTED


def test_what_the_data_leaves_nothing_to_test_is_listed_with_why(case):
    def plain(events):
        return canaries.with_event(events.filter(CODE != "MEDS_DEATH"), "EVERYONE").with_columns(VALUE * None)

    real = case.write(plain(case.real.frame()), splits=case.splits)
    policy = load_policy().model_copy(update={"sensitive_codes": ["EVERYONE"]})
    checks = run_checks(
        Evidence(real, case.write(plain(case.stand_in)), policy=policy),
        ["anonymeter", "rare content", "planted rare content", "glitches"],
    )
    why = {check.name: check.finding for check in checks if check.verdict is Verdict.NOT_TESTED}
    assert "nothing to guess" in why["inference of sensitive code 1"]
    assert "No released patient dies" in why["inference of death"]
    assert why.keys() >= {"rare values", "planted rare values", "events after death"}
    assert "death" in why["planted glitch: events after death"]


@pytest.mark.parametrize("copies", [12, 25])
def test_singling_out_cannot_pass_a_handful_of_copies(case, copies):
    few = case.members.filter(ID.is_in(case.members["subject_id"].unique().sort().head(copies).implode()))
    singling_out = check_anonymity(Evidence(case.real, case.write(few)))[0]
    assert singling_out.verdict == "INCONCLUSIVE"
    assert "Sample about 600 patients" in singling_out.remedy


def test_a_common_code_that_most_have_once_is_still_a_secret(case):
    def marked(events):
        values = events.filter(VALUE.is_not_null()).with_columns(code=pl.format("LAB//{}", CODE.hash(0) % 8))
        everyone = [canaries.with_event(events, f"LAB//{n}").filter(CODE == f"LAB//{n}") for n in range(8)]
        once = canaries.with_event(events.filter(ID.hash(0) % 10 < 6), "ONCE").filter(CODE == "ONCE")
        return pl.concat([values, *everyone, once])

    real = case.write(marked(case.real.frame()), splits=case.splits)
    assert "inference of a common code" in named(check_anonymity(Evidence(real, real.split("train"))))


@pytest.mark.filterwarnings("ignore:Attack is as good or worse")
def test_linkability_and_inference_count_what_the_librarys_own_search_does():
    rng, columns = np.random.default_rng(0), list("abcdef")
    members, non_members = (pd.DataFrame(rng.random((80, 6)) * [1, 9, 1, 1, 3, 1], columns=columns) for _ in range(2))
    released = members + rng.normal(0, 0.15, (80, 6))
    theirs = LinkabilityEvaluator(members, released, (columns[::2], columns[1::2]), 80, 3, non_members)
    counts = theirs.evaluate(n_jobs=1).results(n_neighbors=3)
    ours = anonymeter._linkability(anonymeter.Tables(members, non_members, released, {"": 80}))
    assert ours.hits == (counts.n_success, counts.n_control)

    members, non_members, released = (
        table.assign(secret=(table["a"] > table["a"].median()).astype(str))
        for table in (members, non_members, released)
    )
    theirs = InferenceEvaluator(members, released, columns, "secret", False, 80, non_members)
    counts = theirs.evaluate(n_jobs=1).results()
    ours = anonymeter._inference(anonymeter.Tables(members, non_members, released, {"False": 40, "True": 40}))
    assert ours.hits == (counts.n_success, counts.n_control)


def test_a_small_or_steered_cohort_or_other_sites_cannot_clear_the_weights(case):
    fair, small = case.write(case.stand_in), case.write(case.stand_in.filter(ID % 4 == 0))
    steered = case.write(case.stand_in, {"synthehr": {"mix": {"GENDER//F": 0.9}}})
    assert check_reach(Evidence(case.real, fair), Manifest()) == []
    for cohort, manifest in [(small, {}), (steered, {}), (fair, {"sources": {"packs": {"id": "north"}}})]:
        assert named(check_reach(Evidence(case.real, cohort), Manifest(**manifest)), "INCONCLUSIVE")


def test_a_model_with_lower_loss_on_members_fails(case):
    hard, luck = np.random.default_rng(0).normal(size=(2, case.splits.height))
    losses = case.splits.with_columns(reference=5 + hard, loss=4 + hard + luck / 50, events=40)
    assert overall(check_weights(losses.drop("split"), case.real, load_policy())) == "PASS"
    losses = losses.with_columns(loss=pl.col("loss") - (pl.col("split") == "train") / 50)
    assert named(check_weights(losses.drop("split"), case.real, load_policy())) == {"calibrated loss"}


def record(*events):
    start = datetime(2055, 1, 1)
    rows = [(1, None, "GENDER//M", None), (1, datetime(2000, 1, 1), "MEDS_BIRTH", None)]
    rows += [(1, None if day is None else start + timedelta(day), code, value) for day, code, value in events]
    return sort_events(pl.DataFrame(rows, SCHEMA, orient="row"))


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
    columns = ["code", "people", "valued", "women", "men", "youngest", "oldest", "low", "high", "sampled"]
    rows = [
        ("PREGNANCY", 50, 0, 50, 0, 18, 50, None, None, None),
        ("CROUP", 50, 0, 25, 25, 0, 6, None, None, None),
        ("PULSE", 50, 50, 25, 25, 0, 90, 40, 180, 500),
    ]
    found = find_glitches(record(*events), pl.DataFrame(rows, columns, orient="row"), load_profile())
    assert [name for name, flag in found.drop(ID).row(0, named=True).items() if flag] == [glitch][: bool(glitch)]


def test_one_impossible_patient_fails_unless_real_ones_are_like_it(case):
    host = case.long_record(case.stand_in)
    spoiled = canaries.of_two_sexes(canaries.dead_too_early(host, "MEDS_DEATH"), "GENDER//F", "GENDER//M")
    synthetic = case.write(pl.concat([case.stand_in.filter(ID != host["subject_id"][0]), spoiled]))
    assert named(check_glitches(Evidence(case.real, synthetic))) == {"events after death", "two sexes"}
    messy = canaries.dead_too_early(case.long_record(case.members), "MEDS_DEATH")
    real = case.write(pl.concat([case.real.frame(), messy]).unique(), splits=case.splits)
    assert named(check_glitches(Evidence(real, synthetic))) == {"two sexes"}


@pytest.mark.parametrize(("every", "failed"), [(50, set()), (6, {"unpaired hospital stays"})])
def test_other_glitches_fail_on_a_material_excess(case, every, failed):
    spoiled = canaries.with_event(case.stand_in.filter(ID.hash(0) % every == 0), "HOSPITAL_ADMISSION", TIME.max())
    synthetic = case.write(pl.concat([case.stand_in, spoiled]).unique())
    assert named(check_glitches(Evidence(case.real, synthetic))) == failed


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
    checks = control_membership(Evidence(real, case.write(case.stand_in, {"synthehr": {"where": ["X"]}})))
    assert "Non-members: all but fewer than 11." in checks[0].finding


def test_unlike_non_members_are_inconclusive(case):
    real = case.with_subjects(
        split=pl.when(pl.col("events").rank("ordinal") > 300).then(pl.lit("train")).otherwise(pl.lit("held_out"))
    )
    checks = control_membership(Evidence(real, case.write(case.stand_in)))
    assert "members and non-members alike" in named(checks, "INCONCLUSIVE")


def test_short_common_records_match_by_chance_and_pass(case, make_case):
    rng = np.random.default_rng(0)
    rows = [
        (-subject, datetime(2020, 1, 1 + day), f"VISIT//{rng.geometric(0.5)}", None)
        for subject in range(1, 2000)
        for day in range(rng.integers(1, 6))
    ]
    events = sort_events(pl.concat([pl.DataFrame(rows, SCHEMA, orient="row"), case.real.frame()]))
    brief = make_case(events, members=1400, non_members=700)
    checks = run_checks(Evidence(brief.real, brief.write(brief.stand_in)))
    assert named(checks) == named(checks, "INCONCLUSIVE") == set()
    assert "%" in checks[1].figures["members"]


def test_a_crashed_check_is_inconclusive_and_quotes_nothing(case, monkeypatch, caplog):
    secret = "patient 4711"

    def crash(evidence):
        raise ValueError(secret)

    monkeypatch.setattr(
        examine_module, "CHECKLIST", {"a": (CheckGroup.RARE, crash), "b": (CheckGroup.RARE, check_rare)}
    )
    checks = run_checks(Evidence(case.real, case.write(case.stand_in)), ["a", "b"])
    assert overall(checks) is Verdict.INCONCLUSIVE
    assert secret not in caplog.text + repr(checks)


ODDITIES = {
    "one event": lambda events: events.head(1),
    "one code": lambda events: events.with_columns(code=pl.lit("A"), numeric_value=pl.lit(None, pl.Float32)),
    "no times": lambda events: events.with_columns(time=pl.lit(None, SCHEMA["time"])),
    "unknown codes": lambda events: events.with_columns(CODE + "?"),
}


@pytest.mark.parametrize("kind", ODDITIES)
@pytest.mark.parametrize("real_too", [False, True])
def test_odd_cohorts_crash_no_check(case, kind, real_too):
    events = pl.concat([case.members, case.non_members]).filter(ID % 8 == 0)
    real = case.write(ODDITIES[kind](events) if real_too else events, splits=case.splits)
    checks = run_checks(Evidence(real, case.write(ODDITIES[kind](case.stand_in.filter(ID % 8 == 0)))))
    assert not [check.name for check in checks if "crashed" in check.finding]


def test_real_patients_standing_in_for_a_generator_pass(open_data, make_case):
    cohort = open_cohort(open_data / "physionet2012-meds").split("held_out")
    real = make_case(cohort.frame(), members=600, non_members=300)
    assert overall(run_checks(Evidence(real.real, real.write(real.stand_in)))) == "PASS"
