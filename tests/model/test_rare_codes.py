"""A large vocabulary: choosing its clusters, remembering its rare codes, and learning them."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.toy import CODES_PER_ANCESTOR, toy_generator, toy_prompts, toy_vocab
from synthehr.generate.sample.engine import Prompts, sample_all
from synthehr.generate.sample.params import SamplingParams
from synthehr.generate.sample.rows import prefill
from synthehr.generate.sample.step import Stepper
from synthehr.generate.train.next_event import pretrain
from synthehr.model import history
from synthehr.model.corpus import build_corpus
from synthehr.model.generator import Generator
from synthehr.model.rare.clusters import COMMON_CODES, MAX_UNCLUSTERED_CODES, NEW, choose_clusters
from synthehr.model.training.optimise import ValidationScore
from synthehr.model.transformer import ModelConfig
from synthehr.model.windows import read_windows
from synthehr.timeline.tokens import STEP, Timelines
from synthehr.timeline.vocab_arrays import END, START

CONFIG = ModelConfig(1, 32, 1, 16)


def clustered(codes, seed=0):
    vocab = toy_vocab(codes, bins=1)
    counts = np.random.default_rng(seed).permutation(vocab.codes)
    return vocab.clustered(choose_clusters(vocab, counts)), counts


@pytest.fixture(scope="module")
def model():
    return toy_generator(CONFIG, codes=40, bins=3, noise=0.2, clusters=np.append([0, 1], 2 + np.arange(38) // 7))


def read(model, corpus, starts, stops):
    return read_windows(
        corpus, np.array(starts), np.array(stops), np.zeros(len(starts), bool), model.vocab, model.device
    )


def test_a_small_vocabulary_has_no_rare_codes():
    vocab, _ = clustered(MAX_UNCLUSTERED_CODES)
    assert vocab.clusters.of_code.tolist() == list(range(vocab.codes))


@given(st.integers(MAX_UNCLUSTERED_CODES + 3, 3000), st.integers(0, 9))
def test_clusters_hold_each_code_once_and_leave_the_commonest_alone(codes, seed):
    vocab, counts = clustered(codes, seed)
    clusters = vocab.clusters
    assert np.array_equal(clusters.members[clusters.of_code, clusters.place], np.arange(vocab.codes))
    assert np.count_nonzero(clusters.members) == vocab.codes - 1  # all but START
    assert np.array_equal(clusters.members.max(1), clusters.last_code) and (np.diff(clusters.last_code) > 0).all()
    assert not clusters.is_rare[np.argsort(-counts)[:COMMON_CODES]].any()
    assert not clusters.is_rare[: vocab.first_event + 2].any()  # the header, an admission and a discharge
    assert clusters.count < COMMON_CODES + 5 * codes**0.5


def test_codes_share_a_cluster_only_if_the_same_rules_ban_them_even_after_a_warm_start():
    vocab, counts = clustered(2000)
    inherited = np.where(np.arange(vocab.codes) < 1200, vocab.clusters.of_code, NEW)
    vocab.banned_by[::3] |= 1 << 20
    clusters = vocab.clustered(choose_clusters(vocab, counts, inherited)).clusters
    assert np.array_equal(vocab.banned_by, vocab.banned_by[clusters.last_code[clusters.of_code]])
    assert np.array_equal(inherited, inherited[clusters.last_code[clusters.of_code]])
    assert clusters.is_rare[1200:].any()


def test_a_family_is_not_split_between_clusters_that_have_room_for_it():
    clusters = clustered(4000)[0].clusters
    rare = np.flatnonzero(clusters.is_rare)
    family = rare // CODES_PER_ANCESTOR
    assert len(set(zip(family, clusters.of_code[rare], strict=True))) == len(set(family))


def test_sixteen_times_the_codes_take_under_four_times_the_arithmetic():
    def operations(codes):
        model = Generator(clustered(codes)[0], CONFIG)
        with FlopCounterMode(display=False) as counter:
            sample_all(model, Prompts(toy_prompts(256)), SamplingParams(max_steps=16), seed=0)
        return counter.get_total_flops()

    assert operations(32_000) < 4 * operations(2_000)


def test_a_window_from_mid_timeline_points_at_what_came_before(model):
    timelines = sample_all(model, Prompts(toy_prompts(3), max_steps=np.array([9, 60, 20])), SamplingParams(), seed=0)
    corpus = build_corpus(timelines, model.vocab)
    whole, late = (model(read(model, corpus, [start], [90]))[0] for start in (0, 30))
    torch.testing.assert_close(late[CONFIG.context :], whole[30 + CONFIG.context :], atol=1e-4, rtol=1e-4)


@torch.no_grad()
def test_a_full_memory_forgets_the_code_that_has_gone_unused_longest(model, monkeypatch):
    monkeypatch.setattr(history, "MEMORY", 5)
    stepper = Stepper(model, SamplingParams(exact=True))
    stepper.model.gap_head.out.bias[0] = -1e4  # each event has its own instant, so there are no ties
    rows = prefill(stepper.model, build_corpus(toy_prompts(1), model.vocab), np.array([0]), drop_controls=False)
    rows.last_position.fill_(10**6)
    rows.horizon.fill_(10**12)
    stepper.draw_gap(rows)
    steps = np.array([tuple(column.item() for column in stepper.step(rows)[1:6]) for _ in range(80)], STEP)

    latest_first = dict.fromkeys(code for code in steps["code"][::-1] if model.vocab.clusters.is_rare[code])
    assert len(latest_first) > 5
    records = toy_prompts(1).records
    records["steps"] = len(steps)
    corpus = build_corpus(toy_prompts(1).followed_by(Timelines(steps, records)), model.vocab)
    read_back = prefill(model, corpus, np.array([0]), drop_controls=False)
    for memory in (rows.history.memory, read_back.history.memory):
        assert set(memory[0].tolist()) == set(list(latest_first)[:5])


def test_avoiding_codes_leaves_the_others_in_their_proportions(model):
    avoid = np.isin(np.arange(model.vocab.codes), [2, 4, 5, *range(11, 20)])  # a whole cluster, and parts of two
    prompt = sample_all(model, Prompts(toy_prompts(1)), SamplingParams(max_steps=12), seed=0)
    corpus = build_corpus(prompt, model.vocab)
    stepper = Stepper(model, SamplingParams(avoid=avoid, watch=np.eye(len(avoid), dtype=bool), exact=True))
    with torch.no_grad():
        rows = prefill(stepper.model, corpus, np.array([0]), drop_controls=False).select(torch.zeros(8000, dtype=int))
        rows.gap.fill_(END + 1)
        rows.arrival.copy_(rows.step_state.clock + 60)
        output = stepper.step(rows)
    expected = output.chances[0].numpy() * ~avoid
    drawn = np.bincount(output.code, minlength=len(avoid)) / len(output.code)
    assert not drawn[avoid].any() and output.chances[0, avoid].sum() > 0.1
    np.testing.assert_allclose(drawn, expected / expected.sum(), atol=0.012)


def test_a_patients_own_rare_code_comes_back_from_beyond_attentions_reach():
    """Each patient has one rare code of 1,000, at every 20th step, and a common one between."""
    patients, length, filler = 400, 61, 4
    own = np.random.default_rng(0).integers(10, 1000, patients)
    steps = np.zeros((patients, length), STEP)
    steps["code"] = filler
    steps["code"][:, 1::20] = own[:, None]
    steps["code"][:, 0] = START
    steps["gap"] = END + 1
    steps["gap"][:, 0] = END
    steps["clock"] = 60 * np.arange(length)
    records = toy_prompts(patients).records
    records["steps"] = length
    vocab = toy_vocab(1000, bins=1)
    corpus = build_corpus(Timelines(steps.ravel(), records), vocab)
    torch.manual_seed(0)
    model = Generator(vocab.clustered(choose_clusters(vocab, corpus.code_counts(vocab.codes))), CONFIG)
    falling = (1 / check for check in range(1, 99))
    pretrain(model, corpus, lambda: ValidationScore(next(falling)), epochs=8, learning_rate=0.03)

    unseen = np.setdiff1d(np.flatnonzero(model.vocab.clusters.is_rare), own)[:50]
    steps["code"][:50, 1::20] = unseen[:, None]
    corpus = build_corpus(Timelines(steps[:50].ravel(), records[:50]), vocab)
    code_losses = model.eval()(read(model, corpus, corpus.offsets[:-1], corpus.offsets[1:]))[..., 1]
    assert code_losses[:, 0].mean() > 5 and code_losses[:, 40].mean() < 3.5  # by its frequency alone, about 10
