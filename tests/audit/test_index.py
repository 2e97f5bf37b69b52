from collections import defaultdict

import numpy as np
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from synthehr.audit.codebook import read_codebook
from synthehr.audit.overlap import index
from synthehr.audit.overlap.matching import log_ratios, rare_grams, scored_pairs
from synthehr.audit.overlap.ngrams import Grams, _distinct_in_windows, grams_of, mixed
from synthehr.audit.overlap.sets import SetIndex
from synthehr.cohort.profile import load_profile
from synthehr.cohort.read import ID, TIME, sort_events

holdings = st.lists(st.sets(st.integers(0, 30), min_size=1), min_size=4, max_size=8)


def indexed(held):
    grams = index.GramIndex(len(held), None)
    for owner, items in enumerate(held):
        grams.add(mixed(np.array([*items, *items], np.uint64) + np.uint64(1)), np.full(2 * len(items), owner))
    return grams.holdings()


def test_keys_that_spill_to_disk_come_back_sorted(monkeypatch, tmp_path):
    monkeypatch.setattr(index, "_BYTES_IN_MEMORY", 100)
    monkeypatch.setattr(index, "_PART_KEYS", 500)
    runs = np.random.default_rng(0).integers(0, 2**64, (5, 1000), np.uint64)
    keys = index.SortedKeys(tmp_path)
    for run in (*runs, runs[0, :0]):
        keys.add(run)
    parts = list(keys.parts())
    assert len(parts) == 10
    assert (np.concatenate(parts) == np.sort(runs.ravel())).all()
    assert not list(tmp_path.iterdir())


@given(holdings)
def test_rare_grams_match_counting_with_sets(held):
    is_real = np.arange(len(held)) < 3
    shared = rare_grams(indexed(held), is_real, {"all": ~is_real}, most=1)
    for person in range(3):
        own = held[person].difference(*(held[other] for other in range(3) if other != person))
        assert shared.held[person] == len(own)
        assert shared.found["all"][person] == len(own & set().union(*held[3:]))


@given(holdings)
def test_pairs_are_those_that_share_a_gram_with_one_real_owner(held):
    owners = defaultdict(list)
    for owner, items in enumerate(held):
        for item in items:
            owners[item].append(owner)
    real = {item: [owner for owner in holders if owner < 3] for item, holders in owners.items()}
    expected = {(people[0], other) for item, people in real.items() if len(people) == 1 for other in owners[item][1:]}
    expected |= {tuple(people) for people in real.values() if len(people) == 2}
    parts = scored_pairs(indexed(held), np.arange(len(held)) < 3, 1, None)
    assert {pair for part in parts for pair in zip(part.person, part.other, strict=True)} == expected


@pytest.mark.parametrize("seed", range(3))
def test_grams_ignore_ids_dates_and_the_order_within_an_instant(case, seed):
    codebook, events = read_codebook(case.real, load_profile()), case.members.filter(ID % 20 == seed)
    disguised = events.sample(fraction=1, shuffle=True, seed=seed).with_columns(ID + 5, TIME + pl.duration(hours=999))
    for (_, plain), (_, other) in zip(
        grams_of(events, codebook), grams_of(sort_events(disguised), codebook), strict=True
    ):
        assert len(plain.hashes)
        assert (plain.hashes == other.hashes).all()


def test_an_n_gram_that_sixty_thousand_people_share_is_as_common_in_a_release_that_has_it_too():
    is_real = np.arange(120_000) < 60_000
    grams = index.GramIndex(len(is_real), None)
    grams.add(np.full(len(is_real), 2**60, np.uint64), np.arange(len(is_real)))
    found = log_ratios(grams.holdings(), is_real, {"release": ~is_real}).found["release"]
    assert np.abs(found).max() < 1e-3


@given(st.lists(st.integers(0, 5), max_size=20))
@settings(max_examples=50, derandomize=True)
def test_distinct_tokens_in_a_window_match_counting_with_sets(tokens):
    expected = [len(set(tokens[start : start + 8])) for start in range(len(tokens) - 7)]
    assert _distinct_in_windows(np.array(tokens), 8).tolist() == expected


def set_scores(records, people):
    """Return the score of each proposed pair, and each real person's information."""
    sets = SetIndex(people)
    events = mixed(np.concatenate(records).astype(np.uint64) + np.uint64(1))
    owners = np.arange(len(records))
    sets.add(Grams(events, np.repeat(owners, [len(record) for record in records])), events, owners)
    pairs = (zip(*part, strict=True) for part in sets.scored_pairs(10, None))
    return {(person, other): score for part in pairs for person, other, score in part}, sets.information()


def test_sets_score_as_in_a_worked_example():
    scores, _ = set_scores([[1, 2, 3, 4], [1, 5, 6, 7], [1, 8, 9, 10], [4, 3, 2, 5]], people=3)
    everyone, one_person = np.log(5 / 4), np.log(5 / 2)
    assert scores[0, 3] == pytest.approx(3 * one_person - 0.75 * (everyone + one_person))


@given(st.lists(st.integers(0, 30), min_size=1, max_size=150), st.randoms())
@settings(max_examples=25, derandomize=True, deadline=None)
def test_a_record_in_any_order_scores_all_of_its_information(record, random):
    scores, information = set_scores([record, [100, 101], [102], random.sample(record, len(record))], people=3)
    assert scores[0, 3] == pytest.approx(information[0], rel=1e-4)
    assert information[0] > 0


def test_what_no_real_record_has_neither_counts_nor_costs():
    real = [[1, 2, 3], [4, 5, 6, 7, 8], [9, 10, 11, 12]]
    scores, information = set_scores([*real, [20, 21], [1, 2, 3, 20]], people=3)
    assert scores == {(0, 4): pytest.approx(information[0])}
