import numpy as np
import pytest
import torch
from scipy.stats import chisquare

from synthehr.generate.sample.draws import (
    KEY_STRIDE,
    draw_categorical,
    gumbel_max,
    gumbel_table,
    splitmix64,
    spread_over_copies,
    uniform_from_bits,
)


def unsigned_splitmix64(counter):
    """The usual algorithm, on Python's integers."""
    bits = counter * 0x9E3779B97F4A7C15 % 2**64
    bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9 % 2**64
    bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EB % 2**64
    return bits ^ (bits >> 31)


def test_splitmix64_on_signed_tensors_equals_the_unsigned_algorithm():
    counters = [0, 1, 2, 12345, 2**63 - 1, -1, -(2**63)]
    hashed = splitmix64(torch.tensor(counters)).numpy().view(np.uint64)
    assert hashed.tolist() == [unsigned_splitmix64(counter) for counter in counters]


def test_uniform_numbers_never_reach_0_or_1():
    lowest, highest = uniform_from_bits(torch.tensor([0, -1])).tolist()
    assert 0 < lowest < 1e-6 and 1 - 1e-6 < highest < 1


def test_given_uniform_numbers_invert_the_cumulative_distribution():
    logits = torch.tensor([0.2, 0.0, 0.5, 0.3]).log().expand(6, -1)
    uniform = torch.tensor([0.0, 0.19, 0.21, 0.69, 0.71, 0.999])
    assert draw_categorical(logits, uniform).tolist() == [0, 0, 2, 2, 3, 3]


def test_gumbel_max_draws_from_the_softmax():
    chances, rows = np.array([0.1, 0.2, 0.3, 0.4]), 20_000
    uniform = uniform_from_bits(splitmix64(torch.arange(rows)))
    drawn = gumbel_max(torch.tensor(chances).log().expand(rows, -1), gumbel_table(4), uniform)
    assert chisquare(np.bincount(drawn), rows * chances).pvalue > 1e-3


@pytest.mark.parametrize("key", [0, 987654321987654321, -5 * 10**17])
def test_the_copies_of_a_prompt_cover_the_unit_interval_evenly(key):
    spread = spread_over_copies(key + KEY_STRIDE * torch.arange(100))
    assert np.abs(np.histogram(spread, bins=10, range=(0, 1))[0] - 10).max() <= 2
