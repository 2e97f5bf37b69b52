"""Cutting records into n-grams."""

import numpy as np
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from synthehr.audit.code_stats import real_code_stats
from synthehr.audit.overlap.ngrams import _distinct_in_windows, ngrams_of
from synthehr.cohort.profile import load_profile
from synthehr.cohort.read import ID, TIME, sort_events


@pytest.mark.parametrize("seed", range(3))
def test_grams_ignore_ids_dates_and_the_order_within_an_instant(case, seed):
    code_stats = real_code_stats(case.real, load_profile())
    events = case.members.filter(ID % 20 == seed)
    disguised = events.sample(fraction=1, shuffle=True, seed=seed).with_columns(ID + 5, TIME + pl.duration(hours=999))
    for (_, plain), (_, other) in zip(
        ngrams_of(events, code_stats), ngrams_of(sort_events(disguised), code_stats), strict=True
    ):
        assert len(plain.hashes)
        assert (plain.hashes == other.hashes).all()


@given(st.lists(st.integers(0, 5), max_size=20))
@settings(max_examples=50, derandomize=True)
def test_distinct_tokens_in_a_window_match_counting_with_sets(tokens):
    expected = [len(set(tokens[start : start + 8])) for start in range(len(tokens) - 7)]
    assert _distinct_in_windows(np.array(tokens), 8).tolist() == expected
