"""No count of a few patients can be worked out from a model's or a pack's numbers."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from synthehr.audit.verdict import Verdict
from synthehr.generate.checkpoint import Checkpoint
from synthehr.generate.pack import Contribution, PackLabel, read_label, read_pack, write_pack
from synthehr.generate.sample.cells import CELLS_PER_OUTCOME, POOLED_CELL, cell_shares
from synthehr.generate.train.model_size import config_of_size
from synthehr.model.generator import Generator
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


@pytest.fixture(scope="module")
def untrained(tmp_path_factory):
    tokenizer = tokenizer_of(frame(*[[(0, "A"), (1, "B")]] * 20), tmp_path_factory.mktemp("data"))
    return Generator(vocab_arrays_of(tokenizer), config_of_size(1)), tokenizer


@given(st.lists(st.integers(20, 300), min_size=1, max_size=30), st.integers(0, 10), st.sampled_from([11, 20]))
def test_every_count_in_a_pack_is_a_multiple_of_the_threshold(untrained, tmp_path_factory, counts, left_out, step):
    """Earlier versions left a small pool out of the cells that they stored."""
    model, tokenizer = untrained
    patients, out = sum(counts) + left_out, tmp_path_factory.mktemp("pack")
    shares = {cell: count / sum(counts) for cell, count in enumerate(counts)}
    check = {"name": "loss", "group": "membership", "verdict": "PASS"}
    own = Contribution(
        "north", "id", patients, Verdict.PASS, [check | {"finding": f"{patients} members", "n": patients}]
    )
    write_pack(
        out, Checkpoint(model, replace(tokenizer, min_people=step), patients, shares), PackLabel("north", "", [own], {})
    )

    config = json.loads((out / "config.json").read_text())
    assert config["patients"] % step == 0 and 0 <= patients - config["patients"] < step
    given_away = np.array([config["patients"] * config["cells"].get(str(cell), 0) for cell in shares])
    assert np.allclose(given_away / step, np.round(given_away / step))
    assert given_away.sum() == pytest.approx(config["patients"])
    assert np.abs(given_away - counts).max() < 2 * step
    assert read_label(out).contributions == [replace(own, patients=config["patients"], checks=[check])]
    assert read_pack(out, torch.device("cpu")).patients == config["patients"]
