"""Records compared as multisets of events."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from synthehr.audit.overlap.ngrams import Ngrams, mix_bits
from synthehr.audit.overlap.sets import SetIndex


def set_scores(records, people):
    """Return the score of each proposed pair, and each real person's information."""
    sets = SetIndex(people)
    events = mix_bits(np.concatenate(records).astype(np.uint64) + np.uint64(1))
    owners = np.arange(len(records))
    sets.add(Ngrams(events, np.repeat(owners, [len(record) for record in records])), events, owners)
    pairs = (zip(*part, strict=True) for part in sets.scored_pairs(10, None))
    return {(person, other): score for part in pairs for person, other, score in part}, sets.information()


def test_sets_score_as_in_a_worked_example():
    scores, _ = set_scores([[1, 2, 3, 4], [1, 5, 6, 7], [1, 8, 9, 10], [4, 3, 2, 5]], people=3)
    everyone = np.log(5 / 4)
    one_person = np.log(5 / 2)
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
