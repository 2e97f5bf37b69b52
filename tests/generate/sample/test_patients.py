"""Rejecting, redrawing and capping timelines, with generators that are rigged to end at once or never."""

import numpy as np
import pytest
import torch

from synthehr.errors import InputError
from synthehr.generate.checkpoint import Checkpoint
from synthehr.generate.sample import patients
from synthehr.generate.sample.engine import Continuations
from synthehr.generate.sample.patients import SamplingCounts, _is_rejected, sample_patients
from synthehr.generate.sample.quotas import CohortPlan
from synthehr.generate.sample.rows import CAPPED, ENDED
from synthehr.generate.settings import Request
from synthehr.model.generator import Generator
from synthehr.model.transformer import ModelConfig
from synthehr.timeline.encode import encode
from synthehr.timeline.grammar import vocab_arrays_of
from synthehr.timeline.tokens import RECORD, STEP, Timelines, concatenate
from synthehr.timeline.vocab_arrays import END
from tests.records import frame, tokenizer_of

PATIENTS = 5
RECORD_OF_VISITS = [(hour, "VISIT") for hour in range(4)]
OWED = 0b100  # stands for the grammar's bits that forbid an end


def blank_timeline(steps, length=np.nan, age=np.nan):
    records = np.zeros(1, RECORD)
    records["steps"], records["length"], records["age"] = steps, length, age
    return Timelines(np.zeros(steps, STEP), records)


@pytest.mark.parametrize(
    ("events", "length", "age", "state", "status", "strictly", "leniently"),
    [
        pytest.param(20, 24, 50, 0b011, ENDED, False, False, id="as its header said"),
        pytest.param(20, 24, 50, OWED, ENDED, True, True, id="owes an event"),
        pytest.param(0, 4, 50, 0, ENDED, True, True, id="an age but no event"),
        pytest.param(0, 4, np.nan, 0, ENDED, False, False, id="no age and no event"),
        pytest.param(60, 24, 50, 0, CAPPED, True, False, id="too long"),
        pytest.param(20, 61, 50, 0, ENDED, True, False, id="too short"),  # (4 + 20 + 16) * 1.5 = 60
        pytest.param(20, 60, 50, 0, ENDED, False, False, id="just long enough"),
    ],
)
def test_a_timeline_is_rejected_if_it_does_not_do_what_its_header_says(
    events, length, age, state, status, strictly, leniently
):
    shard = Continuations(blank_timeline(events), np.array([status]), np.array([state]), np.empty((events, 0)))
    with_header = blank_timeline(4, length, age).followed_by(shard.timelines)
    assert _is_rejected(with_header, shard, OWED, enforce_length=True).tolist() == [strictly]
    assert _is_rejected(with_header, shard, OWED, enforce_length=False).tolist() == [leniently]


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return tokenizer_of(frame(*[RECORD_OF_VISITS] * 20), tmp_path_factory.mktemp("meds"))


@pytest.fixture
def sample_rigged(tokenizer):
    """Sample PATIENTS patients from one header. Return each one's number of events, and the running totals."""

    def sample(end_bias, header_length, **options):
        model = Generator(vocab_arrays_of(tokenizer), ModelConfig(1, 32, 1, 8)).eval()
        with torch.no_grad():
            model.gap_head.out.bias[END] = end_bias
        whole = encode(frame(RECORD_OF_VISITS), tokenizer)
        header_steps = whole.steps[whole.steps["code"] < model.vocab.first_event]
        header = Timelines(header_steps, blank_timeline(len(header_steps), header_length).records)
        plan = CohortPlan(header, weights=np.ones(1), pattern=np.zeros(1, int), counts=np.array([PATIENTS]))
        checkpoint = Checkpoint(model, tokenizer, 0, {})
        totals = SamplingCounts()
        shards = sample_patients(checkpoint, plan, plan.counts, Request(**options), 100, totals, int, censored=False)
        records = concatenate(list(shards)).records
        assert sorted(records["id"]) == list(range(100, 100 + PATIENTS))
        return (records["steps"] - len(header_steps)).tolist(), totals

    return sample


def test_a_timeline_that_never_ends_is_redrawn_three_times_and_then_cut_at_the_doubled_cap(sample_rigged):
    events, totals = sample_rigged(end_bias=-100, header_length=4)
    assert events == [(4 + 16) * 3] * PATIENTS
    assert (totals.patients, totals.redrawn, totals.capped) == (PATIENTS, 3 * PATIENTS, PATIENTS)


def test_without_the_grammar_it_is_cut_at_the_first_cap_and_kept(sample_rigged):
    events, totals = sample_rigged(end_bias=-100, header_length=4, grammar=False)
    assert events == [(4 + 16) * 1.5] * PATIENTS
    assert (totals.redrawn, totals.capped) == (0, PATIENTS)


@pytest.mark.parametrize(("header_length", "redrawn"), [(10, 0), (200, 3 * PATIENTS)])
def test_a_timeline_that_ends_at_once_is_redrawn_only_if_its_header_is_long(sample_rigged, header_length, redrawn):
    events, totals = sample_rigged(end_bias=100, header_length=header_length)
    assert max(events) <= 1
    assert (totals.redrawn, totals.capped) == (redrawn, 0)


def test_sampling_gives_up_on_a_model_whose_every_timeline_is_rejected(sample_rigged, monkeypatch):
    monkeypatch.setattr(patients, "_MIN_ROUNDS", 2)
    monkeypatch.setattr(patients, "_MAX_REJECTIONS_IN_A_ROW", 4 * PATIENTS)
    rounds = []

    def reject_all(timelines, *rest, **options):
        rounds.append(len(timelines))
        return np.ones(len(timelines), bool)

    monkeypatch.setattr(patients, "_is_rejected", reject_all)
    with pytest.raises(InputError, match="keeps failing"):
        sample_rigged(end_bias=100, header_length=4)
    assert rounds == [PATIENTS] * 4
