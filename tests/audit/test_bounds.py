"""The rule of two limits, on counts whose right verdict is known."""

import re

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from synthehr.audit.checks.anonymeter_risk import Successes, judge_risk
from synthehr.audit.checks.glitches import judge_glitch
from synthehr.audit.checks.rare import judge_excess
from synthehr.audit.policy import load_policy
from synthehr.audit.verdict import Verdict, by_bounds
from synthehr.stats.rates import Rate, attack_risk, compare_rates, stratified_rate
from synthehr.stats.roc import Interval

POLICY = load_policy()
LEVEL = POLICY.level(5)


def judged(size, hits, chance_hits):
    return judge_risk("attack", Successes.counted(size, hits, chance_hits), size, LEVEL, POLICY)


@pytest.mark.parametrize(
    ("figure", "significant", "verdict"),
    [
        ((0.0, -0.2, 0.2), False, "PASS"),
        ((0.05, 0.02, 0.08), True, "PASS"),
        ((0.15, -0.1, 0.3), False, "PASS"),
        ((0.15, 0.02, 0.3), True, "FAIL"),
        ((0.5, 0.11, 0.9), False, "FAIL"),
        ((0.0, -0.4, 0.35), False, "INCONCLUSIVE"),
        ((np.nan, np.nan, 0.2), False, "INCONCLUSIVE"),
        ((np.nan, 0.0, np.nan), False, "INCONCLUSIVE"),
    ],
)
def test_the_rule(figure, significant, verdict):
    assert by_bounds(Interval(*figure), 0.1, 0.35, significant=significant) == verdict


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


def test_the_bounds_of_a_risk_cover_the_truth_in_unequal_strata():
    rng = np.random.default_rng(0)
    weights = np.array([250, 40])
    chance = np.array([0.95, 0.2])
    leaky = chance + 0.3 * (1 - chance)

    def measured(rates, sizes):
        return stratified_rate(rng.binomial(sizes, rates), np.array(sizes), weights)

    found = [
        compare_rates(attack_risk, measured(leaky, [900, 80]), measured(chance, [450, 40]), 0.025) for _ in range(100)
    ]
    assert 0.9 <= np.mean([low <= 0.3 <= high for _, low, high in found]) < 1


def excess(members, non_members, holders, items, rate, chance):
    """Judge people of whom a share hold `items` each, all released or none, at these rates almost exactly."""
    held, found = [], []
    for size, share in ((members, rate), (non_members, chance)):
        held.append(items * (np.arange(size) < holders * size))
        found.append(items * (np.arange(size) < round(share * holders * size)))
    is_member = np.arange(members + non_members) < members
    return judge_excess(np.concatenate(found).astype(float), np.concatenate(held), is_member, POLICY.level(2), POLICY)


@pytest.mark.parametrize(
    ("people", "holders", "items", "rate", "chance", "verdict"),
    [
        (500, 1, 1, 0.3, 0.3, "PASS"),
        (500, 1, 1, 0.45, 0.3, "FAIL"),
        (40, 1, 1, 0.45, 0.3, "INCONCLUSIVE"),
        (40, 1, 100, 0.45, 0.3, "INCONCLUSIVE"),  # one person's items are no independent evidence
        (500, 1, 1, 0, 0, "PASS"),
        (20, 1, 1, 0, 0, "INCONCLUSIVE"),
        (500, 0.01, 1, 0.6, 0.4, "PASS"),  # too few for odds, but hardly anyone could be exposed
        (500, 0.04, 1, 1, 0, "FAIL"),
    ],
)
def test_rare_items(people, holders, items, rate, chance, verdict):
    assert excess(people, people, holders, items, rate, chance)[0] == verdict


def test_rare_items_pass_with_as_many_more_people_as_advised():
    verdict, growth = excess(30, 30, 1, 1, 0.3, 0.3)
    assert verdict == "INCONCLUSIVE"
    assert excess(int(30 * growth), int(30 * growth), 1, 1, 0.34, 0.28)[0] == "PASS"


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
    assert judge_glitch(synthetic, real, POLICY.level(10), POLICY) == verdict


def test_one_stratum_is_a_plain_rate_with_jeffreys_bounds():
    rate = stratified_rate(np.array([3]), np.array([40]), np.array([1]))
    assert rate == pytest.approx((3 / 40, 40))
    _, low, high = compare_rates(lambda own, _: own, rate, rate, 0.025)
    assert (low, high) == pytest.approx(stats.beta.ppf([0.025, 0.975], 3.5, 37.5), abs=0.003)
