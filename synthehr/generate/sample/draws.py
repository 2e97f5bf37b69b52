"""Random draws for the sampler: categorical draws, Gumbel noise and a counter-based generator."""

import torch
from torch import Tensor

KEY_STRIDE = 2**32  # between the keys of two copies of a prompt, so that their counters never meet

_GUMBEL_TABLE_SIZE = 2**20
_UNIFORM_BITS = 23  # a float32 holds this many exactly, together with the half step that keeps a number off 0 and 1
_GOLDEN_RATIO_32 = 0x9E3779B9  # 2**32 divided by the golden ratio

# SplitMix64's constants, written as signed 64-bit integers. Each round is a (right shift, multiplier).
_SPLITMIX_INCREMENT = -0x61C8864680B583EB
_SPLITMIX_ROUNDS = ((30, -0x40A7B892E31B1A47), (27, -0x6B2FB644ECCEEE15), (31, 1))

_SMALLEST_EXPONENTIAL = 3e-8  # keeps Gumbel noise finite when a uniform number is exactly 0
_JUST_BELOW_ONE = 1 - 2e-7  # keeps a float32 threshold under the total, which rounding could otherwise reach


def splitmix64(counter: Tensor) -> Tensor:
    """Hash int64 counters into pseudo-random int64s with SplitMix64. Products wrap around."""
    bits = counter * _SPLITMIX_INCREMENT
    for shift, multiplier in _SPLITMIX_ROUNDS:
        # `>>` copies the sign bit of a signed integer; the mask makes it the unsigned shift that SplitMix64 uses.
        low_bits = (1 << (64 - shift)) - 1
        shifted = (bits >> shift) & low_bits
        bits = (bits ^ shifted) * multiplier
    return bits


def uniform_from_bits(bits: Tensor) -> Tensor:
    """Turn random integers into float32 numbers that are uniform strictly between 0 and 1."""
    steps = 2**_UNIFORM_BITS
    return ((bits & (steps - 1)) + 0.5) / steps


def spread_over_copies(key: Tensor) -> Tensor:
    """Return a uniform number for each key, such that those of a prompt's copies cover (0, 1) evenly.

    Successive copies differ by 1 in a key's high 32 bits, so the numbers form the golden-ratio sequence, which has
    low discrepancy.
    """
    copy_counter = key >> 32
    fraction = (copy_counter * _GOLDEN_RATIO_32) & (2**32 - 1)
    return (fraction.double() + 0.5) / 2**32


def draw_categorical(logits: Tensor, uniform: Tensor | None = None) -> Tensor:
    """Draw one index from the softmax of each row of `logits` [rows, choices].

    With `uniform` [rows] in [0, 1), the draw is the inverse CDF at those numbers. Otherwise it uses torch's generator.
    """
    if uniform is not None:
        cdf = logits.double().softmax(-1).cumsum(-1)
        threshold = uniform[:, None] * cdf[:, -1:]
    elif logits.is_cuda:
        # Gumbel-max, since a GPU's parallel cumulative sum is not monotonic and could land on a banned token.
        exponential = torch.rand_like(logits).neg().log1p().neg().clamp(min=_SMALLEST_EXPONENTIAL)
        return (logits - exponential.log()).argmax(-1)
    else:
        cdf = logits.softmax(-1).cumsum(-1)
        threshold = torch.rand(len(logits), 1) * cdf[:, -1:] * _JUST_BELOW_ONE
    return torch.searchsorted(cdf, threshold, right=True)[:, 0]


def gumbel_table(longest_window: int) -> Tensor:
    """Return a fixed table of Gumbel noise: the distribution's exact quantiles, shuffled with a constant seed.

    The first `longest_window` entries are repeated at the end, so that a window may start anywhere in the table.
    """
    ranks = torch.randperm(_GUMBEL_TABLE_SIZE, generator=torch.Generator().manual_seed(0))
    quantiles = (ranks.double() + 0.5) / _GUMBEL_TABLE_SIZE
    noise = -quantiles.log().neg().log().float()
    return torch.cat([noise, noise[:longest_window]])


def gumbel_max(logits: Tensor, table: Tensor, uniform: Tensor) -> Tensor:
    """Draw from each row of `logits` by the Gumbel-max trick, with the window of `table` that `uniform` [rows] picks.

    Similar logits with the same `uniform` mostly give the same token, which the inverse CDF does not ensure.
    """
    windows = table.unfold(0, logits.shape[1], 1)
    start = (uniform * _GUMBEL_TABLE_SIZE).long()
    return (logits + windows[start]).argmax(-1)
