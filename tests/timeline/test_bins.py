"""Bins rest on enough people, give away no rare value, and keep the shape of their series."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import expit

from synthehr.timeline.bin_table import BinTable
from synthehr.timeline.bins import fit_bins


@st.composite
def series(draw):
    """Values, and whose each is: constant or skewed, of either sign, and at several precisions."""
    rng = np.random.default_rng(draw(st.integers(0, 10**6)))
    size = draw(st.integers(11, 3000))
    people = draw(st.integers(11, 400))
    decimals = draw(st.integers(-1, 4))
    values = draw(st.sampled_from([-50, 0, 1000])) + draw(st.sampled_from([0, 1, 30])) * rng.lognormal(size=size)
    return values.round(decimals).astype(np.float32), np.arange(size) % people


@given(series(), st.sampled_from([11, 20, 50]))
def test_every_bin_and_common_value_rests_on_enough_people(sample, min_people):
    values, people = sample
    min_people = min(min_people, len(set(people)))
    bins = fit_bins(values, people, 64, min_people=min_people)
    located = BinTable([bins], 0).locate(np.zeros(len(values)), values)
    assert all(len(set(people[located == bin])) >= min_people for bin in range(len(bins.smooth)))
    assert all(len(set(people[values == np.float32(value)])) >= min_people for value in bins.common)
    assert np.isclose(sum(bins.smooth) + sum(bins.shares), 1)


@given(series())
def test_draws_stay_in_their_bin(sample):
    table = BinTable([None, fit_bins(*sample, 64), fit_bins(*sample, 8)], 5)
    bins = np.arange(len(table.series)).repeat(20) + 5
    drawn = table.draw(bins, np.random.default_rng(0).random(len(bins)))
    assert np.array_equal(table.locate(table.series[bins - 5], drawn), bins)


def test_values_of_either_sign_are_located_as_a_search_of_the_edges_would():
    rng = np.random.default_rng(0)
    bins = fit_bins(rng.normal(0, 3, 2000).round(1), np.arange(2000), 32)
    values = np.concatenate([rng.normal(0, 6, 500), bins.edges, [-0.0, 0.0]]).astype(np.float32)
    located = BinTable([bins, bins], 0).locate(np.ones(len(values)), values)
    bins_of_first_series = len(bins.smooth)
    assert np.array_equal(located - bins_of_first_series, np.searchsorted(bins.edges[1:-1], values, "right"))


def test_rare_values_come_back_no_more_often_than_those_of_unseen_people():
    rng = np.random.default_rng(0)
    members, others = rng.normal(100, 20, (2, 5000)).round(3).astype(np.float32)
    table = BinTable([fit_bins(members, np.arange(5000), 128)], 0)
    drawn = table.draw(table.locate(np.zeros(5000), members), rng.random(5000)).astype(np.float32)
    shared, by_chance = (np.isin(side, drawn).sum() for side in (members, others))
    assert abs(shared - by_chance) < 3 * np.sqrt(shared + by_chance)


def test_one_patients_outlier_leaves_no_trace():
    values = np.append(np.random.default_rng(0).normal(7, 1, 500).round(1), 735.1)
    assert max(fit_bins(values, np.arange(501), 64).edges) < 11


def test_one_logistic_over_the_scores_gives_every_bin_its_real_share_in_the_tails_too():
    values = np.random.default_rng(0).lognormal(size=50_000).round(2)
    table = BinTable([fit_bins(values, np.arange(len(values)), 128)], 0)
    shares = np.bincount(table.locate(np.zeros(len(values)), values)) / len(values)
    assert np.allclose(expit(1.8 * table.high) - expit(1.8 * table.low), shares, rtol=1e-3)
