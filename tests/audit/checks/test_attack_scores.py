"""The verdict on a membership attack, from scores whose AUC is known."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from synthehr.audit.checks.attack_scores import Attack, check_attacks
from synthehr.audit.policy import load_policy
from synthehr.audit.verdict import Verdict, count_in_words, overall, share_in_words
from tests.audit.examples import attack

POLICY = load_policy()


@pytest.mark.parametrize(
    ("members", "non_members", "auc", "verdict"),
    [
        (1500, 184, 0.5, "PASS"),
        (150, 150, 0.5, "INCONCLUSIVE"),
        (9000, 9000, 0.54, "PASS"),
        (9000, 9000, 0.56, "FAIL"),
        (9000, 9000, 0.4, "FAIL"),
        (1500, 184, 0.56, "INCONCLUSIVE"),
        (1500, 184, 0.44, "INCONCLUSIVE"),
        (1500, 184, 0.41, "FAIL"),
        (1500, 184, 0.59, "FAIL"),
        (100, 100, 0.54, "INCONCLUSIVE"),
        (1500, 99, 0.5, "INCONCLUSIVE"),
        (80, 10, 0.5, "INCONCLUSIVE"),
        (80, 0, 0.5, "INCONCLUSIVE"),
    ],
)
def test_the_auc_rule(members, non_members, auc, verdict):
    checks = check_attacks([attack(members, non_members, auc)] * 5, POLICY)
    assert overall(checks) == verdict
    assert ("non-members" in checks[0].remedy) == (verdict == "INCONCLUSIVE")


def test_a_few_exposed_members_fail_though_the_average_is_fine():
    few = attack(5000, 3000)
    few.score[:300] += 10
    (check,) = check_attacks([few], POLICY)
    assert check.figures["auc"]["value"] < 0.55
    assert check.verdict is Verdict.FAIL


@pytest.mark.parametrize("non_members", [300, 500, 1000, 3000])
@pytest.mark.parametrize("members", [600, 5000])
def test_an_attack_that_names_7_percent_of_members_for_certain_does_not_pass(members, non_members):
    for seed in range(1, 9):
        certain = attack(members, non_members, seed=seed)
        certain.score[: round(0.07 * members)] += 10
        # A tenth of the false alarms, as among ten attacks, makes the lower bounds weakest.
        (check,) = check_attacks([certain], POLICY.model_copy(update={"false_alarm": POLICY.false_alarm / 10}))
        assert check.verdict is not Verdict.PASS


@settings(max_examples=12, deadline=None, derandomize=True)
@given(st.integers(100, 1000), st.floats(0.5, 0.62), st.floats(0, 0.08), st.integers(1, 1000))
def test_an_attack_turned_round_gets_the_same_verdict(non_members, auc, certain, seed):
    forward = attack(1000, non_members, auc, seed)
    forward.score[: int(1000 * certain)] += 10
    turned = Attack("attack", -forward.score, forward.is_member)
    assert overall(check_attacks([forward], POLICY)) == overall(check_attacks([turned], POLICY))


def test_a_subgroup_passes_only_if_its_auc_is_bounded():
    plain = attack(3000, 3000)
    few = np.arange(6000) % 60 == 0

    def judged(subgroups, shift):
        scores = plain.score.copy()
        scores[few] = attack(50, 50, shift).score
        return check_attacks([Attack("attack", scores, plain.is_member, subgroups)], POLICY)[-1]

    assert judged({"few": few}, 0.5).verdict == "PASS"
    assert judged({"few": few}, 0.645).verdict == judged({"few": few}, 0.355).verdict == "INCONCLUSIVE"
    tiny = judged({"tiny": np.arange(6000) % 400 == 0}, 0.5)
    assert tiny.verdict == "INCONCLUSIVE"
    assert "Too small to test: tiny." in tiny.finding


def test_an_exposed_subgroup_fails_though_the_average_is_fine():
    plain = attack(4000, 4000)
    old = np.arange(8000) % 10 == 0
    subgroups = {"old": old, "tiny": np.arange(8000) % 400 == 0}
    whole, by_group = check_attacks(
        [Attack("attack", plain.score + 0.6 * (old & plain.is_member), plain.is_member, subgroups)], POLICY
    )
    assert (whole.verdict, by_group.verdict) == ("PASS", "FAIL")
    assert [row["verdict"] for row in by_group.figures["subgroups"]] == ["FAIL", None]


def test_a_nan_or_no_check_is_never_a_pass():
    broken = attack(1000, 1000)
    broken.score[3] = np.nan
    assert overall(check_attacks([broken], POLICY)) == overall([]) == "INCONCLUSIVE"


def test_rates_that_rest_on_few_people_are_not_shown():
    figures = check_attacks([attack(500, 300)], POLICY)[0].figures
    assert figures["tpr_at_0.1_percent"]["note"] == "too few non-members"
    assert figures["tpr_at_1_percent"]["value"] is None
    assert min(tpr for _, tpr in figures["roc"]) * 500 >= 10.5
    assert [count_in_words(n, POLICY, 100) for n in (0, 10, 11, 95)] == [
        "0",
        "fewer than 11",
        "11",
        "all but fewer than 11",
    ]
    assert share_in_words(40, 100, POLICY, people=(3, 60)) == "fewer than 11"
