"""An untrained generator of any size, for timing and testing the sampler without data or a tokenizer."""

import numpy as np
import torch

from synthehr.conventions import MINUTE
from synthehr.model.generator import Generator
from synthehr.model.heads import NO_VALUE, REPEATED_VALUE
from synthehr.model.transformer import ModelConfig
from synthehr.timeline.clock import PERIODS
from synthehr.timeline.tokens import RECORD, STEP, Timelines
from synthehr.timeline.vocab_arrays import END, NO_CONTROL, SAME_INSTANT, START, VocabArrays, clusters_of

GAPS = 19  # bins of time
MINUTES_PER_GAP = 8  # the width of each
CODES_PER_ANCESTOR = 10
# These two are as in PhysioNet 2012, which gives about 2.15 tokens an event.
SAME_INSTANT_SHARE = 0.82
NO_VALUE_SHARE = 0.03
REPEATED_VALUE_LOGIT = -2.0

# Bits of the grammar's state. Nothing sets the last: a ban by it makes the sampler test bans, yet bans nothing.
NO_STAY_OPEN, ONE_STAY_OPEN, TWO_STAYS_OPEN = 0b001, 0b010, 0b100
UNUSED_BIT = 1 << 40


def toy_vocab(codes, bins):
    """Return a vocabulary of `codes` clinical events, each with `bins` value bins, and no header.

    Any event may follow any gap, and no timeline ends by itself. The first two events open and close a stay, so that
    the grammar has work to do.
    """
    first_event = NO_CONTROL + 1
    all_codes = first_event + codes
    code = np.arange(all_codes)
    all_gaps = END + 1 + GAPS
    ancestors = (code // CODES_PER_ANCESTOR + 1)[:, None]

    admission = first_event
    discharge = first_event + 1
    sets, clears, raises, lowers, banned_by = np.zeros((5, all_codes), np.int64)
    sets[START] = NO_STAY_OPEN
    raises[admission] = NO_STAY_OPEN | ONE_STAY_OPEN
    lowers[discharge] = ONE_STAY_OPEN | TWO_STAYS_OPEN
    banned_by[discharge] = UNUSED_BIT

    # The edges and the middles, in turn, of bins that are equally likely under a normal distribution.
    scores = torch.special.ndtri(torch.linspace(0, 1, 2 * bins + 1)).clamp(-30, 30).numpy()

    def per_bin(for_no_bin, for_each_code):
        return np.concatenate([[for_no_bin], np.tile(for_each_code, codes)]).astype(np.float32)

    return VocabArrays(
        first_control=first_event,
        first_event=first_event,
        end_banned_by=0,
        wait_banned_by=0,
        allows_repeats=True,
        clusters=clusters_of(code, ancestors),
        ancestors=ancestors,
        follow_from=code.clip(min=first_event),
        follow_to=np.full(all_codes, all_codes),
        may_wait=np.ones(all_codes, bool),
        may_end=np.zeros(all_codes, bool),
        sets=sets,
        clears=clears,
        raises=raises,
        lowers=lowers,
        banned_by=banned_by,
        outcome=np.zeros_like(code),
        may_lack_value=np.ones(all_codes, bool),
        may_have_value=code >= first_event,
        bin_code=np.concatenate([[START], code[first_event:].repeat(bins)]),
        bin_low=per_bin(-1, scores[:-1:2]),
        bin_high=per_bin(1, scores[2::2]),
        bin_middle=per_bin(0, scores[1::2]),
        bin_tie_chance=per_bin(1, np.full(bins, 0.1)),
        gap_resolution=np.full(all_gaps, PERIODS.index(MINUTE)),
        gap_units=np.arange(all_gaps)[:, None] * MINUTES_PER_GAP + np.arange(1, MINUTES_PER_GAP + 1),
    )


@torch.no_grad()
def toy_generator(config: ModelConfig, codes, bins=10, noise=0.01, clusters=None):
    """Return a generator over `toy_vocab`, the same at every call, that draws a realistic mix of tokens.

    `noise` is added to every weight, so that the layers which start at zero have an effect. `clusters` gives each
    event a label, and events with the same one are rare.
    """
    torch.manual_seed(0)
    vocab = toy_vocab(codes, bins)
    if clusters is not None:
        vocab = vocab.clustered(np.append(np.arange(vocab.first_event), vocab.first_event + np.asarray(clusters)))
    model = Generator(vocab, config).eval()
    for parameter in model.parameters():
        parameter.add_(noise * torch.randn_like(parameter))
    model.gap_head.out.bias[SAME_INSTANT] = np.log(GAPS * SAME_INSTANT_SHARE / (1 - SAME_INSTANT_SHARE))
    model.value_head.out.bias[NO_VALUE] = np.log(NO_VALUE_SHARE)
    model.value_head.out.bias[REPEATED_VALUE] = REPEATED_VALUE_LOGIT
    return model


def toy_prompts(count):
    """Return `count` timelines that hold only their START step, for patients aged 60 with a stated length of 500."""
    steps = np.zeros(count, STEP)
    steps["gap"] = END
    records = np.zeros(count, RECORD)
    records["steps"] = 1
    records["age"] = 60
    records["length"] = 500
    return Timelines(steps, records)
