"""The inverted index, and what is counted from it."""

from collections import defaultdict

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from synthehr.audit.overlap import index
from synthehr.audit.overlap.matching import count_rare_ngrams, score_ngram_pairs, sum_log_ratios
from synthehr.audit.overlap.ngrams import mix_bits

ngram_sets = st.lists(st.sets(st.integers(0, 30), min_size=1), min_size=4, max_size=8)


def indexed(held):
    ngram_index = index.NgramIndex(len(held), None)
    for owner, items in enumerate(held):
        ngram_index.add(mix_bits(np.array([*items, *items], np.uint64) + np.uint64(1)), np.full(2 * len(items), owner))
    return ngram_index.postings()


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


@given(ngram_sets)
def test_rare_grams_match_counting_with_sets(held):
    is_real = np.arange(len(held)) < 3
    shared = count_rare_ngrams(indexed(held), is_real, {"all": ~is_real}, max_holders=1)
    for person in range(3):
        own = held[person].difference(*(held[other] for other in range(3) if other != person))
        assert shared.held[person] == len(own)
        assert shared.found["all"][person] == len(own & set().union(*held[3:]))


@given(ngram_sets)
def test_pairs_are_those_that_share_a_gram_with_one_real_owner(held):
    owners = defaultdict(list)
    for owner, items in enumerate(held):
        for item in items:
            owners[item].append(owner)
    real = {item: [owner for owner in holders if owner < 3] for item, holders in owners.items()}
    expected = {(people[0], other) for item, people in real.items() if len(people) == 1 for other in owners[item][1:]}
    expected |= {tuple(people) for people in real.values() if len(people) == 2}
    parts = score_ngram_pairs(indexed(held), np.arange(len(held)) < 3, 1, None)
    assert {pair for part in parts for pair in zip(part.person, part.other, strict=True)} == expected


def test_an_n_gram_that_sixty_thousand_people_share_is_as_common_in_a_release_that_has_it_too():
    is_real = np.arange(120_000) < 60_000
    ngram_index = index.NgramIndex(len(is_real), None)
    ngram_index.add(np.full(len(is_real), 2**60, np.uint64), np.arange(len(is_real)))
    found = sum_log_ratios(ngram_index.postings(), is_real, {"release": ~is_real}).found["release"]
    assert np.abs(found).max() < 1e-3
