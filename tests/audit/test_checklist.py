"""All checks together, on cohorts whose right verdict is known."""

from datetime import datetime

import numpy as np
import polars as pl
import pytest

from synthehr.audit import canaries, checklist
from synthehr.audit.checklist import run_checks
from synthehr.audit.checks.rare import check_rare
from synthehr.audit.evidence import Evidence
from synthehr.audit.policy import load_policy
from synthehr.audit.verdict import CheckGroup, Verdict, overall
from synthehr.cohort.read import CODE, ID, SCHEMA, VALUE, open_cohort, sort_events
from tests.audit.examples import named


def test_the_training_set_fails_every_kind_of_attack(case):
    checks = run_checks(Evidence(case.real, case.real.split("train")))
    assert named(checks) >= {"copied records", "rare values", "rare codes", "singling out", "linkability"}
    assert all(check.verdict == "FAIL" for check in checks if check.group is CheckGroup.MEMBERSHIP)
    assert "inference of the most measured value" in named(checks)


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

    monkeypatch.setattr(checklist, "CHECKLIST", {"a": (CheckGroup.RARE, crash), "b": (CheckGroup.RARE, check_rare)})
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


def test_every_attack_behind_a_pass_comes_with_its_positive_control():
    control_of = {
        "copies": "planted copies",
        "membership attacks": "planted members",
        "rare content": "planted rare content",
        "anonymeter": "anonymeter's controls",
    }
    attacks = checklist.checks_in_groups(set(CheckGroup) - {CheckGroup.GLITCHES, CheckGroup.CONTROLS})
    assert attacks == list(control_of)
    for names in (checklist.CHECKLIST, checklist.LEAK_CHECKS, checklist.PACK_CHECKS):
        assert all(control_of[name] in names for name in attacks if name in names)
