"""The generator's loss and its stored weights, once training has gone wrong."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse

from benchmarks.toy import toy_generator, toy_prompts, toy_vocab
from synthehr.errors import InputError
from synthehr.generate.sample.engine import Prompts, sample_all
from synthehr.generate.sample.step import SamplingParams
from synthehr.generate.train.corrections import estimate_corrections
from synthehr.generate.train.moments import MomentLayout, TargetMoments
from synthehr.model.corpus import build_corpus
from synthehr.model.likelihood import MemorisationWatch, timeline_losses
from synthehr.model.transformer import ModelConfig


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


@given(st.integers(0, 2**32 - 1))
def test_moments_that_are_not_finite_ask_for_no_tilt_that_is_not_finite(seed):
    rng, lexicon = np.random.default_rng(seed), toy_vocab(codes=3, bins=2)
    at = MomentLayout.of(lexicon)
    shape = (lexicon.outcomes, len(at))
    sums = rng.choice([np.nan, np.inf, -np.inf, -5, 0, 40, 900, 1e300], shape)
    sums[:, [at.records, at.steps]] = 1000
    wanted = TargetMoments(sums, np.ones(shape, bool), 1000, rng.choice([0, 1, np.nan], len(at)))
    error, precision = estimate_corrections(
        sparse.csr_array(rng.poisson(1.0, (30, sums.size)).astype(float)), wanted, at
    )
    assert precision.any() and np.isfinite(error).all() and np.isfinite(precision).all()
