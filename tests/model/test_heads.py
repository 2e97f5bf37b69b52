"""The output heads: length stages and their biases, and the distribution of a value."""

import numpy as np
import pytest
import torch
from scipy.stats import logistic

from benchmarks.toy import toy_generator, toy_prompts, toy_vocab
from synthehr.generate.sample.engine import Prompts, sample_all
from synthehr.generate.sample.params import SamplingParams
from synthehr.model.heads import ValueDistribution, length_stage
from synthehr.model.transformer import ModelConfig
from synthehr.timeline.vocab_arrays import END, START

TOO_EARLY, NEAR_END, PAST_END = 1, 2, 3
CERTAIN = 40.0  # a logit bias that decides a draw


@pytest.fixture
def model():
    return toy_generator(ModelConfig(1, 32, 1, 16), codes=6, bins=2)


def sample_with_lengths(model, lengths, max_steps):
    prompts = toy_prompts(len(lengths))
    prompts.records["length"] = lengths
    return sample_all(model, Prompts(prompts), SamplingParams(max_steps=max_steps), seed=0)


def test_the_stages_of_a_timeline_whose_length_token_says_100(model):
    position = torch.tensor([1, 81, 82, 99, 100, 500])
    event = torch.full_like(position, model.vocab.first_event)
    length = torch.tensor(100.0)
    assert length_stage(event, position, length, model.vocab).tolist() == [1, 1, 2, 2, 3, 3]
    assert not length_stage(torch.full_like(position, START), position, length, model.vocab).any()
    assert not length_stage(event, position, torch.tensor(np.nan), model.vocab).any()


def test_the_gap_heads_stage_bias_can_end_each_timeline_at_its_stated_length(model):
    lengths = [5, 12, 30]
    model.vocab_tensors.may_end[model.vocab.first_event :] = True
    model.gap_head.length_stage_bias[:, END] = -CERTAIN
    assert sample_with_lengths(model, lengths, max_steps=35).records["steps"].tolist() == [36, 36, 36]

    model.gap_head.length_stage_bias[PAST_END, END] = CERTAIN
    assert sample_with_lengths(model, lengths, max_steps=35).records["steps"].tolist() == [6, 13, 31]  # with START


def test_the_code_heads_stage_bias_can_keep_a_code_for_the_end(model):
    closing_code = model.vocab.codes - 1
    model.code_head.length_stage_bias[closing_code, [0, TOO_EARLY]] = -CERTAIN
    model.code_head.length_stage_bias[closing_code, [NEAR_END, PAST_END]] = CERTAIN
    codes = sample_with_lengths(model, [20] * 8, max_steps=18).steps["code"].reshape(8, -1)
    # Step 13 is the first that is within 5 steps of 87% of 20, so the bias holds from step 14 on.
    assert (codes[:, :14] != closing_code).all()
    assert (codes[:, 14:] == closing_code).all()


def test_a_bins_probability_is_the_mixtures_mass_between_its_edges():
    vocab = toy_vocab(codes=2, bins=5)
    bins = np.arange(1, 6)  # those of the first code
    kinds = np.array([0.2, 0.3, 0.5])  # no value, repeated, new
    weights = np.array([0.25, 0.75])
    centres = np.array([-1.0, 0.5])
    scales = np.array([0.3, 1.5])
    values = ValueDistribution(*map(torch.tensor, (np.log(kinds), np.log(weights), centres, scales)))

    def probability(bin, repeat):
        return values.log_probability(torch.tensor(bin), torch.tensor(repeat), vocab.map_arrays(torch.as_tensor)).exp()

    cdf = logistic(centres, scales).cdf
    mass = (cdf(vocab.bin_high[bins, None]) - cdf(vocab.bin_low[bins, None])) @ weights
    assert mass.sum() == pytest.approx(1)
    assert probability(0, repeat=False).item() == pytest.approx(0.2)
    assert probability(bins, repeat=False).numpy() == pytest.approx(0.5 * mass)
    assert probability(bins, repeat=True).numpy() == pytest.approx(0.3 + 0.5 * mass * vocab.bin_tie_chance[bins])
