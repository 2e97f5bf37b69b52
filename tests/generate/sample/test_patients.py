"""Closing, rejecting and capping timelines, with generators that are rigged to end at once or never."""

import numpy as np
import pytest
import torch

from synthehr.errors import InputError
from synthehr.generate.checkpoint import Checkpoint
from synthehr.generate.sample import patients
from synthehr.generate.sample.constraints import Constraints
from synthehr.generate.sample.engine import Continuations
from synthehr.generate.sample.params import SamplingParams
from synthehr.generate.sample.patients import SamplingCounts, _is_rejected, sample_patients
from synthehr.generate.sample.quotas import CohortPlan
from synthehr.generate.sample.rows import CAPPED, ENDED
from synthehr.generate.settings import Request
from synthehr.model.corpus import build_corpus
from synthehr.model.generator import Generator
from synthehr.model.transformer import ModelConfig
from synthehr.model.windows import StepState, read_windows
from synthehr.timeline.encode import encode
from synthehr.timeline.grammar import vocab_arrays_of
from synthehr.timeline.tokens import RECORD, STEP, Timelines, concatenate
from synthehr.timeline.vocab_arrays import END, SAME_INSTANT
from tests.records import frame, tokenizer_of

PATIENTS = 5
RECORD_OF_VISITS = [(hour, "VISIT") for hour in range(4)]
OWED = 0b100  # stands for the grammar's bits that forbid an end


def blank_timeline(steps, length=np.nan, age=np.nan):
    records = np.zeros(1, RECORD)
    records["steps"], records["length"], records["age"] = steps, length, age
    return Timelines(np.zeros(steps, STEP), records)


@pytest.mark.parametrize(
    ("events", "length", "age", "state", "status", "rejected"),
    [
        pytest.param(20, 24, 50, 0b011, ENDED, False, id="as its header said"),
        pytest.param(20, 24, 50, OWED, ENDED, True, id="owes an event"),
        pytest.param(0, 4, 50, 0, ENDED, True, id="an age but no event"),
        pytest.param(0, 4, np.nan, 0, ENDED, False, id="no age and no event"),
        pytest.param(60, 24, 50, 0, CAPPED, False, id="long"),
        pytest.param(20, 610, 50, 0, ENDED, False, id="short"),
    ],
)
def test_a_timeline_is_rejected_for_a_broken_promise_and_never_for_its_length(
    events, length, age, state, status, rejected
):
    shard = Continuations(blank_timeline(events), np.array([status]), np.array([state]), np.empty((events, 0)))
    with_header = blank_timeline(4, length, age).followed_by(shard.timelines)
    assert _is_rejected(with_header, shard, OWED).tolist() == [rejected]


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


def test_a_timeline_that_is_unlikely_to_end_is_closed_soon_after_its_stated_length(sample_rigged):
    events, totals = sample_rigged(end_bias=-9, header_length=200)
    assert 200 < np.median(events) < max(events) < 1.6 * 200
    assert (totals.redrawn, totals.capped) == (0, 0)


def test_only_the_end_of_an_inner_stay_is_held_back_early_and_every_promised_event_is_favoured_late(tmp_path):
    names = ["HOSPITAL_ADMISSION", "ICU_ADMISSION", "LAB", "ICU_DISCHARGE", "HOSPITAL_DISCHARGE//HOME"]
    stay = list(enumerate(names))
    tokenizer = tokenizer_of(frame(*[stay] * 400), tmp_path)
    model = Generator(vocab_arrays_of(tokenizer), ModelConfig(1, 32, 1, 8))
    corpus = build_corpus(encode(frame(stay), tokenizer), model.vocab)
    lab = np.flatnonzero(corpus.steps["code"] == tokenizer.index["event", "LAB"])
    in_icu = read_windows(corpus, lab, lab + 1, np.array([False]), model.vocab, model.device).step_state
    constraints = Constraints(model, grammar=True)
    classes = constraints.class_of_code[[tokenizer.index["event", name] for name in names[2:]]]

    def signs_at(position):
        now = StepState(*(field[:, 1] for field in in_icu))
        now = now._replace(position=torch.tensor([position]), length=torch.tensor([100.0]))
        return constraints.code_bias(now, now.clock)[0, classes].sign().tolist()

    assert [signs_at(position) for position in (20, 90, 112, 150)] == [[0, -1, 0], [0, 0, 0], [0, 0, 0], [0, 1, 1]]


def test_a_timeline_that_never_ends_is_cut_at_the_cap_and_kept(sample_rigged):
    events, totals = sample_rigged(end_bias=-100, header_length=4)
    assert events == [(4 + 16) * 3] * PATIENTS
    assert (totals.patients, totals.redrawn, totals.capped) == (PATIENTS, 0, PATIENTS)


def test_an_unlikely_death_that_the_header_promises_comes_soon_after_the_stated_length(tmp_path):
    dies = [*RECORD_OF_VISITS, (5, "MEDS_DEATH")]
    tokenizer = tokenizer_of(frame(*[RECORD_OF_VISITS, dies] * 20), tmp_path)
    death = tokenizer.index["event", "MEDS_DEATH"]
    model = Generator(vocab_arrays_of(tokenizer), ModelConfig(1, 32, 1, 8)).eval()
    with torch.no_grad():
        model.code_head.recency[death] = -12
        model.gap_head.out.bias[SAME_INSTANT] = -20
    whole = encode(frame(dies), tokenizer)
    header_steps = whole.steps[whole.steps["code"] < model.vocab.first_event]
    header = Timelines(header_steps, blank_timeline(len(header_steps), 100).records)
    (shard,) = patients.sample_from_headers(
        model, header, [np.zeros(20, int)], SamplingParams(), np.random.default_rng(0)
    )
    assert shard.kept.steps["code"][shard.kept.offsets[1:] - 1].tolist() == [death] * 20
    assert 100 < shard.kept.records["steps"].min() and shard.kept.records["steps"].max() < 200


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
