"""Cells, and that no count of a few patients can be worked out from their shares."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from synthehr.generate.sample.cells import (
    CELLS_PER_OUTCOME,
    FEMALE,
    MALE,
    POOLED_CELL,
    UNKNOWN_DECADE,
    CellParts,
    cell_shares,
    cells_of,
    header_weights,
    pack_cells,
    unpack_cells,
)
from synthehr.model.corpus import build_corpus
from synthehr.timeline.encode import encode
from synthehr.timeline.grammar import vocab_arrays_of
from tests.records import frame, tokenizer_of

DIED = CELLS_PER_OUTCOME


def counts_of(people, min_people=11):
    """Return the counts that `cell_shares` gives for cells with these numbers of people."""
    cells = np.repeat(list(people), list(people.values()))
    shares = cell_shares(cells, np.arange(len(cells)), min_people)
    return {cell: round(share * len(cells), 6) for cell, share in shares.items()}


def test_a_small_cell_loses_its_outcome_and_then_is_pooled():
    people = {1: 50, DIED + 1: 15, 2: 6, DIED + 2: 7, 5: 4, DIED + 6: 8}
    assert counts_of(people) == {1: 50, DIED + 1: 15, 2: 13, POOLED_CELL: 12}
    assert counts_of(people, min_people=20) == {1: 65, POOLED_CELL: 25}


def test_a_small_pool_joins_the_largest_cell():
    assert counts_of({1: 30, 2: 50, 5: 3}) == {1: 30, 2: 53}


def test_many_timelines_of_one_person_make_no_cell():
    assert cell_shares(np.repeat([1, 2], [20, 30]), np.arange(50).clip(max=20)) == {1: 1.0}


@given(st.dictionaries(st.integers(0, 40), st.integers(1, 40), min_size=1), st.sampled_from([11, 20]))
def test_the_cells_account_for_everyone_and_none_is_small(people, min_people):
    people[41] = people.get(0, 0) + min_people
    counts = counts_of(people, min_people).values()
    assert all(count >= min_people and count == round(count) for count in counts)


def test_a_cell_has_the_number_that_checkpoints_store():
    parts = CellParts(outcome=np.array([2]), conditions=np.array([0b101]), decade=np.array([6]), sex=np.array([MALE]))
    cells = pack_cells(parts)
    assert cells.tolist() == [((2 * 256 + 5) * 11 + 6) * 4 + 2]
    assert np.array_equal(unpack_cells(cells), parts)


WOMAN_OF_45 = [(None, "GENDER//F"), (-45.5 * 365 * 24, "MEDS_BIRTH"), (0, "VISIT")]
WOMAN_OF_45_WHO_DIES = [*WOMAN_OF_45, (5, "MEDS_DEATH")]
MAN_WITH_ASTHMA = [(None, "GENDER//M"), (0, "VISIT"), (1, "ASTHMA")]


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    events = frame(*[WOMAN_OF_45, WOMAN_OF_45_WHO_DIES, MAN_WITH_ASTHMA] * 11)
    return tokenizer_of(events, tmp_path_factory.mktemp("meds"), conditions=["ASTHMA"])


def test_a_cell_holds_the_sex_decade_conditions_and_outcome_of_a_timeline(tokenizer):
    vocab = vocab_arrays_of(tokenizer)
    timelines = encode(frame(WOMAN_OF_45, WOMAN_OF_45_WHO_DIES, MAN_WITH_ASTHMA), tokenizer)
    parts = unpack_cells(cells_of(build_corpus(timelines, vocab), vocab))
    death, asthma = (1 << tokenizer.conditions.index(name) for name in ("MEDS_DEATH", "ASTHMA"))
    assert parts.sex.tolist() == [FEMALE, FEMALE, MALE]
    assert parts.decade.tolist() == [4, 4, UNKNOWN_DECADE]
    assert parts.conditions.tolist() == [0, death, asthma]
    assert parts.outcome[0] != parts.outcome[1]


def test_header_weights_share_out_a_cell_its_outcome_free_form_or_the_pool(tokenizer):
    vocab = vocab_arrays_of(tokenizer)
    headers = encode(frame(WOMAN_OF_45, WOMAN_OF_45, WOMAN_OF_45_WHO_DIES, MAN_WITH_ASTHMA), tokenizer)
    lives, _, dies, _ = cells_of(build_corpus(headers, vocab), vocab)
    shares = {lives: 0.5, dies % CELLS_PER_OUTCOME: 0.3, POOLED_CELL: 0.2}
    assert header_weights(headers, vocab, shares).tolist() == [0.25, 0.25, 0.3, 0.2]
