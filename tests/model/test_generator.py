"""The generator's loss and its stored weights, above all once training has gone wrong."""

import copy

import numpy as np
import pytest
import torch
from scipy import sparse
from torch import nn

from benchmarks.toy import toy_generator, toy_prompts, toy_vocab
from synthehr.errors import InputError
from synthehr.generate.sample.engine import Prompts, sample_all
from synthehr.generate.sample.params import SamplingParams
from synthehr.generate.train.corrections import estimate_corrections
from synthehr.generate.train.moments import MomentLayout, TargetMoments
from synthehr.model.corpus import build_corpus
from synthehr.model.generator import Generator
from synthehr.model.likelihood import MemorisationWatch, timeline_losses
from synthehr.model.training.optimise import fit
from synthehr.model.training.schedule import TrainConfig
from synthehr.model.transformer import ModelConfig
from synthehr.model.windows import read_windows


@pytest.fixture
def model():
    return toy_generator(ModelConfig(1, 32, 1, 16), codes=12, bins=6, noise=0.15)


@pytest.fixture
def corpus(model):
    return build_corpus(sample_all(model, Prompts(toy_prompts(4)), SamplingParams(max_steps=12), seed=0), model.vocab)


def mean_loss(model, corpus):
    return timeline_losses(model, corpus, np.arange(len(corpus)), max_windows=1)[0].mean()


@pytest.mark.parametrize("head", ["gap_head", "code_head", "value_head"])
@pytest.mark.parametrize("factor", [np.nan, np.inf, 1e12])
@torch.no_grad()
def test_diverged_weights_never_score_better(model, corpus, head, factor):
    before = mean_loss(model, corpus)
    for weight in getattr(model, head).parameters():
        weight.mul_(factor)
    assert not mean_loss(model, corpus) <= before


def test_steps_that_break_the_grammar_add_no_loss(model, corpus):
    before = mean_loss(model, corpus)
    model.vocab_tensors.may_have_value[:] = False
    assert 0 < mean_loss(model, corpus) < before


@torch.no_grad()
def test_nan_weights_do_not_become_the_reference(model, corpus, tmp_path):
    watch = MemorisationWatch(model, corpus, corpus, tmp_path / "reference")
    model.gap_head.out.bias.fill_(np.nan)
    assert np.isnan(watch().loss) and not (tmp_path / "reference").exists()


def test_stored_nan_weights_are_refused(model):
    stored = model.state_dict() | {"gap_tilt": torch.full_like(model.gap_calibration, np.nan)}
    with pytest.raises(InputError, match="diverged"):
        model.load_state_dict(stored)


def test_weights_are_stored_under_their_stored_names_also_inside_a_copy_in_a_larger_model(model):
    model.gap_calibration.fill_(1)
    model.code_head.length_stage_bias.fill_(2)
    stored = nn.ModuleDict({"reader": copy.deepcopy(model)}).state_dict()
    assert (stored["reader.gap_tilt"] == 1).all()
    assert (stored["reader.code_head.pace"] == 2).all()
    assert torch.equal(stored["reader.embedding.timing.weight"], model.embedding.time_projection.weight)
    assert not [key for key in stored if "calibration" in key or "stage" in key or "projection" in key]

    loaded = nn.ModuleDict({"reader": Generator(model.vocab, model.config)})
    loaded.load_state_dict(stored)
    torch.testing.assert_close(dict(loaded.reader.named_parameters()), dict(model.named_parameters()), atol=0, rtol=0)
    assert (loaded.reader.gap_calibration == 1).all()


def test_a_training_loss_that_turns_nan_leaves_the_last_sound_weights(model, corpus, caplog):
    starts = corpus.offsets[:-1]
    stops = corpus.offsets[1:]
    windows = read_windows(corpus, starts, stops, np.zeros(len(corpus), bool), model.vocab, model.device)
    factors = iter([1, 1, np.nan, 1, 1, 1])
    watch = MemorisationWatch(model, corpus, corpus)

    def backward(_rng):
        (model(windows).mean() * next(factors)).backward()

    result = fit(model, backward, watch, TrainConfig(steps=6, checks=3))
    assert (result.steps, result.best_check) == (4, 1)
    assert "diverged" in caplog.text
    assert watch().loss == result.best_loss


def test_moments_that_are_not_finite_give_finite_corrections():
    vocab = toy_vocab(codes=3, bins=2)
    layout = MomentLayout.of(vocab)
    shape = (vocab.outcomes, len(layout))
    for seed in range(25):
        rng = np.random.default_rng(seed)
        sums = rng.choice([np.nan, np.inf, -np.inf, -5, 0, 40, 900, 1e300], shape)
        sums[:, [layout.records, layout.steps]] = 1000
        noise = rng.choice([0, 1, np.nan], len(layout))
        noise[layout.steps] = 0  # some moments must stay measurable, or the test would show nothing
        target = TargetMoments(sums, np.ones(shape, bool), 1000, noise)
        sample = sparse.csr_array(rng.poisson(1.0, (30, sums.size)).astype(float))
        corrections, precision = estimate_corrections(sample, target, layout)
        assert precision.any()
        assert np.isfinite(corrections).all()
        assert np.isfinite(precision).all()
