"""anonymeter's attacks and their risk, on cohorts and counts whose right verdict is known."""

import re

import numpy as np
import pandas as pd
import polars as pl
import pytest
from anonymeter.evaluators import InferenceEvaluator, LinkabilityEvaluator
from hypothesis import given, settings
from hypothesis import strategies as st

from synthehr.audit import canaries
from synthehr.audit.checklist import run_checks
from synthehr.audit.checks import anonymeter_attacks
from synthehr.audit.checks.anonymeter import check_anonymeter
from synthehr.audit.checks.anonymeter_attacks import AttackSuccess
from synthehr.audit.checks.anonymeter_risk import check_risk
from synthehr.audit.evidence import Evidence
from synthehr.audit.policy import load_policy
from synthehr.audit.verdict import Verdict
from synthehr.cohort.read import CODE, ID, TIME, VALUE
from tests.audit.examples import named

POLICY = load_policy()


LEVEL = POLICY.level(5)


def test_a_named_sensitive_code_is_attacked_reproducibly(case):
    policy = load_policy().model_copy(update={"sensitive_codes": ["ICU_ADMISSION"]})
    evidence = Evidence(case.real, case.write(case.stand_in), policy=policy)
    checks = check_anonymeter(evidence)
    assert checks[-1].name == "inference of sensitive code 1"
    assert checks[-1].figures["risk"]["low"] == 0
    assert check_anonymeter(evidence) == checks


def test_a_sensitive_code_that_few_non_members_have_cannot_pass(case):
    holders = case.members.filter(ID.is_in(case.members["subject_id"].unique().sort().head(20).implode()))
    added = canaries.with_event(holders, "HIV").filter(CODE == "HIV")
    real = case.write(pl.concat([case.real.frame(), added]), splits=case.splits)
    synthetic = case.write(pl.concat([case.stand_in, canaries.with_event(case.long_record(case.stand_in), "HIV")]))
    policy = load_policy().model_copy(update={"sensitive_codes": ["HIV", "NOT RELEASED"]})
    checks = check_anonymeter(Evidence(real, synthetic, policy=policy))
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


@pytest.mark.parametrize("copies", [12, 25])
def test_singling_out_cannot_pass_a_handful_of_copies(case, copies):
    few = case.members.filter(ID.is_in(case.members["subject_id"].unique().sort().head(copies).implode()))
    singling_out = check_anonymeter(Evidence(case.real, case.write(few)))[0]
    assert singling_out.verdict == "INCONCLUSIVE"
    assert "Sample about 600 patients" in singling_out.remedy


def test_a_common_code_that_most_have_once_is_still_a_secret(case):
    def marked(events):
        values = events.filter(VALUE.is_not_null()).with_columns(code=pl.format("LAB//{}", CODE.hash(0) % 8))
        everyone = [canaries.with_event(events, f"LAB//{n}").filter(CODE == f"LAB//{n}") for n in range(8)]
        once = canaries.with_event(events.filter(ID.hash(0) % 10 < 6), "ONCE").filter(CODE == "ONCE")
        return pl.concat([values, *everyone, once])

    real = case.write(marked(case.real.frame()), splits=case.splits)
    assert "inference of a common code" in named(check_anonymeter(Evidence(real, real.split("train"))))


@pytest.mark.filterwarnings("ignore:Attack is as good or worse")
def test_linkability_and_inference_count_what_the_librarys_own_search_does():
    rng = np.random.default_rng(0)
    columns = list("abcdef")
    members, non_members = (pd.DataFrame(rng.random((80, 6)) * [1, 9, 1, 1, 3, 1], columns=columns) for _ in range(2))
    released = members + rng.normal(0, 0.15, (80, 6))
    theirs = LinkabilityEvaluator(members, released, (columns[::2], columns[1::2]), 80, 3, non_members)
    counts = theirs.evaluate(n_jobs=1).results(n_neighbors=3)
    ours = anonymeter_attacks.linkability(anonymeter_attacks.AttackTables(members, non_members, released, {"": 80}))
    assert ours.hits == (counts.n_success, counts.n_control)

    members, non_members, released = (
        table.assign(secret=(table["a"] > table["a"].median()).astype(str))
        for table in (members, non_members, released)
    )
    theirs = InferenceEvaluator(members, released, columns, "secret", False, 80, non_members)
    counts = theirs.evaluate(n_jobs=1).results()
    ours = anonymeter_attacks.attribute_inference(
        anonymeter_attacks.AttackTables(members, non_members, released, {"False": 40, "True": 40})
    )
    assert ours.hits == (counts.n_success, counts.n_control)


def judged(size, hits, chance_hits):
    return check_risk("attack", AttackSuccess.from_counts(size, hits, chance_hits), size, LEVEL, POLICY)


@pytest.mark.parametrize(
    ("size", "hits", "chance_hits", "verdict"),
    [
        (22, 22, 15, "INCONCLUSIVE"),  # a risk of 0.78
        (22, 22, 10, "FAIL"),
        (22, 11, 11, "INCONCLUSIVE"),
        (100, 79, 62, "INCONCLUSIVE"),  # 0.43
        (100, 98, 95, "INCONCLUSIVE"),  # 0.43 too
        (100, 20, 20, "PASS"),
        (500, 260, 250, "PASS"),
        (500, 320, 250, "FAIL"),
        (500, 498, 498, "NOT TESTED"),
        (500, 500, 480, "FAIL"),
    ],
)
def test_anonymeters_risk(size, hits, chance_hits, verdict):
    assert judged(size, hits, chance_hits).verdict == verdict


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.integers(11, 500), st.floats(0, 1), st.floats(0.35, 1))
def test_a_risk_as_high_as_the_second_limit_never_passes(size, chance, excess):
    chance_hits = int(chance * size)
    hits = int(np.ceil(chance_hits + excess * (size - chance_hits)))
    assert judged(size, hits, chance_hits).verdict is not Verdict.PASS


def test_an_attack_that_finds_nothing_passes_at_the_advised_size():
    advised = int(re.search(r"about ([\d,]+)", judged(60, 42, 42).remedy)[1].replace(",", ""))
    draws = np.random.default_rng(0).binomial(advised, 0.7, (40, 2))
    assert np.mean([judged(advised, *map(int, hits)).verdict == "PASS" for hits in draws]) >= 0.87
