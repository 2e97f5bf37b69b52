"""No count of a few patients can be worked out from a pack's numbers."""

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
from synthehr.generate.train.model_size import config_of_size
from synthehr.model.generator import Generator
from synthehr.timeline.grammar import vocab_arrays_of
from tests.records import frame, tokenizer_of


@pytest.fixture(scope="module")
def untrained(tmp_path_factory):
    tokenizer = tokenizer_of(frame(*[[(0, "A"), (1, "B")]] * 20), tmp_path_factory.mktemp("data"))
    return Generator(vocab_arrays_of(tokenizer), config_of_size(1)), tokenizer


@given(st.lists(st.integers(20, 300), min_size=1, max_size=30), st.integers(0, 10), st.sampled_from([11, 20]))
def test_every_count_in_a_pack_is_a_multiple_of_the_threshold(untrained, tmp_path_factory, counts, left_out, step):
    """A stored checkpoint's cells may leave out a small pool of patients, which `left_out` stands for."""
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
