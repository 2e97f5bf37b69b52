"""An untrained generator of any size, for timing and testing the sampler without data or a tokenizer."""

import numpy as np
import torch

from synthehr.conventions import MINUTE
from synthehr.model.generator import Generator
from synthehr.model.heads import NO_VALUE, REPEATED_VALUE
from synthehr.model.transformer import ModelConfig
from synthehr.timeline.clock import PERIODS
from synthehr.timeline.tokens import RECORD, STEP, Timelines
from synthehr.timeline.vocab_arrays import END, NO_CONTROL, SAME_INSTANT, START, VocabArrays

GAPS = 19
SAME_INSTANT_SHARE, BARE_SHARE = 0.82, 0.03  # as in PhysioNet 2012, which gives about 2.15 tokens an event


def toy_vocab(codes, bins):
    """Any code may follow any gap, and no timeline ends by itself. Two codes make a stay, so the grammar has work."""
    first = NO_CONTROL + 1
    index, count = np.arange(first + codes), first + codes
    edges = torch.special.ndtri(torch.linspace(0, 1, 2 * bins + 1)).clamp(-30, 30).numpy()
    sets, clears, raises, lowers, banned_by = np.zeros((5, count), np.int64)
    sets[START], raises[first], lowers[first + 1], banned_by[first + 1] = 1, 3, 6, 1 << 40

    def per_bin(unvalued, column):
        return np.concatenate([[unvalued], np.tile(column, codes)]).astype(np.float32)

    return VocabArrays(
        first_control=first,
        first_event=first,
        end_banned_by=0,
        wait_banned_by=0,
        allows_repeats=True,
        ancestors=(index // 10 + 1)[:, None],
        follow_from=index.clip(min=first),
        follow_to=np.full(count, count),
        may_wait=index >= 0,
        may_end=index < 0,
        sets=sets,
        clears=clears,
        raises=raises,
        lowers=lowers,
        banned_by=banned_by,
        outcome=0 * index,
        may_lack_value=index >= 0,
        may_have_value=index >= first,
        bin_code=np.concatenate([[START], index[first:].repeat(bins)]),
        bin_low=per_bin(-1, edges[:-1:2]),
        bin_high=per_bin(1, edges[2::2]),
        bin_middle=per_bin(0, edges[1::2]),
        bin_tie_chance=per_bin(1, np.full(bins, 0.1)),
        gap_resolution=np.full(END + 1 + GAPS, PERIODS.index(MINUTE)),
        gap_units=np.arange(END + 1 + GAPS)[:, None] * 8 + np.arange(1, 9),
    )


@torch.no_grad()
def toy_generator(shape: ModelConfig, codes, bins=10, noise=0.01):
    torch.manual_seed(0)
    model = Generator(toy_vocab(codes, bins), shape).eval()
    for parameter in model.parameters():
        parameter.add_(noise * torch.randn_like(parameter))
    model.gap_head.out.bias[SAME_INSTANT] = np.log(GAPS * SAME_INSTANT_SHARE / (1 - SAME_INSTANT_SHARE))
    model.value_head.out.bias[[NO_VALUE, REPEATED_VALUE]] = torch.tensor([np.log(BARE_SHARE), -2.0]).float()
    return model


def toy_prompts(count):
    steps, records = np.zeros(count, STEP), np.zeros(count, RECORD)
    steps["gap"], records["steps"], records["age"], records["length"] = END, 1, 60, 500
    return Timelines(steps, records)
