"""The estimates and tests behind the verdicts, against outside libraries and simulation."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from sklearn.metrics import roc_auc_score

from synthehr.stats.auc import auc_with_error
from synthehr.stats.rates import attack_risk, compare_rates, stratified_rate
from synthehr.stats.roc import tpr_at
from synthehr.stats.significance import excess_p, ratio_excess_p
from tests.audit.examples import attack

scores = st.lists(st.integers(0, 9), min_size=2, max_size=30).map(np.array)


@given(scores, scores)
def test_auc_agrees_with_scikit_learn(members, non_members):
    labels = [1] * len(members) + [0] * len(non_members)
    assert auc_with_error(members, non_members)[0] == pytest.approx(roc_auc_score(labels, [*members, *non_members]))


def test_excess_is_fishers_exact_test():
    assert excess_p(9, 40, 2, 50) == pytest.approx(stats.fisher_exact([[9, 31], [2, 48]], "greater").pvalue)


def test_ratio_test_agrees_with_shuffling_the_people():
    rng = np.random.default_rng(0)
    held = rng.integers(1, 50, 400)
    is_member = np.arange(400) < 320
    found = rng.binomial(held, rng.beta(2, 4, 400) * np.where(is_member, 1.1, 1))
    shuffles = [is_member, *(rng.permutation(is_member) for _ in range(2000))]
    gaps = np.array([found[m].sum() / held[m].sum() - found[~m].sum() / held[~m].sum() for m in shuffles])
    assert ratio_excess_p(found, held, is_member) == pytest.approx((gaps >= gaps[0]).mean(), abs=0.03)


@pytest.mark.parametrize("non_members", [150, 3000])
def test_tpr_interval_covers_the_true_rate(non_members):
    truth = stats.norm.sf(stats.norm.isf(0.01) - np.sqrt(2) * stats.norm.ppf(0.8))
    found = [tpr_at(*attack(1000, non_members, 0.8, seed).split_scores(), 0.01, 0.025) for seed in range(1, 101)]
    assert np.mean([rate.low <= truth <= rate.high for rate in found]) >= 0.95
    assert np.median([rate.low for rate in found]) > truth / 8


def test_tied_scores_do_not_hide_true_positives():
    members = np.arange(2000) < 1000
    non_members = np.arange(1000) < 25
    # An attacker who names 2 in 5 of those with the top score errs on 1% of non-members and finds 20% of members.
    assert tpr_at(members.astype(int), non_members.astype(int), 0.01, 0.025).high > 0.2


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


def test_one_stratum_is_a_plain_rate_with_jeffreys_bounds():
    rate = stratified_rate(np.array([3]), np.array([40]), np.array([1]))
    assert rate == pytest.approx((3 / 40, 40))
    _, low, high = compare_rates(lambda own, _: own, rate, rate, 0.025)
    assert (low, high) == pytest.approx(stats.beta.ppf([0.025, 0.975], 3.5, 37.5), abs=0.003)
