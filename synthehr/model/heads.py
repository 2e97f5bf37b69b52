"""Predict a step's three tokens in turn: the gap, the code given the gap, and the value given both."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from synthehr.model.clock import seconds_to_next_boundary
from synthehr.model.stored_names import store_as
from synthehr.model.transformer import FeedForward, linear, norm, zero_init
from synthehr.model.windows import StepState
from synthehr.timeline.clock import PERIODS, SINCE_START
from synthehr.timeline.vocab_arrays import END, NO_BIN, SAME_INSTANT, VocabArrays

BANNED = -1e9  # finite, so that a row with every token banned still has a distribution
NO_VALUE, REPEATED_VALUE, NEW_VALUE = range(3)  # kinds of value
_SPANS = 48  # half-octaves of time from a minute up; the last stands for "never"
_COMPONENTS = 4
LENGTH_STAGES = 4


def length_stage(code: Tensor, position: Tensor, length: Tensor, lexicon: VocabArrays) -> Tensor:
    """Say how near its header's length a timeline is: 0 not known, 1 too early to close, 2 near it, 3 past it.

    Only a private model has a `pace` for each stage. It would make the records of others too long.
    """
    stage = 1 + (position + 5 >= 0.87 * length).long() + (position >= length)
    return stage * ((code >= lexicon.first_event) & (length > 0))


def is_banned(logits: Tensor, token: Tensor) -> Tensor:
    """Say where the grammar rules out `token`, which indexes the last axis of `logits`."""
    return logits.detach().gather(-1, token[..., None])[..., 0] == BANNED


def _span(seconds: Tensor) -> Tensor:
    """Read half-octaves off a float's exponent and first fraction bit, which is far cheaper than a logarithm."""
    return ((seconds + 64).view(torch.int32) >> 22).sub_(2 * (127 + 6)).clamp_(0, _SPANS - 1).long()


class GapHead(nn.Module):
    reach: Tensor

    def __init__(self, lexicon: VocabArrays, width: int) -> None:
        super().__init__()
        self.out = zero_init(nn.Linear(width, lexicon.gaps + _SPANS + 1))
        self.length_stage_bias = nn.Parameter(torch.zeros(LENGTH_STAGES, lexicon.gaps), requires_grad=False)
        store_as(self, length_stage_bias="pace")
        ticks, grid = torch.as_tensor(lexicon.gap_units), torch.as_tensor(lexicon.gap_resolution)
        typical = (ticks[:, ticks.shape[1] // 2] - 1) * torch.tensor(PERIODS)[grid]
        self.register_buffer("reach", typical.float(), persistent=False)

    def forward(self, hidden: Tensor, moment: StepState, stage: Tensor, lexicon: VocabArrays[Tensor]) -> Tensor:
        """Score each gap by itself, by the time it would take from here, and by whether it skips a day's turn."""
        logits, by_span, skipping = self.out(hidden).float().split([lexicon.gaps, _SPANS, 1], -1)
        until = seconds_to_next_boundary(moment.clock, moment.start, moment.hourly_phase).float()
        wait = until[..., lexicon.gap_resolution] + self.reach
        timed = by_span.gather(-1, _span(wait)) + skipping * (wait > until[..., SINCE_START, None])
        gap = torch.arange(lexicon.gaps, device=hidden.device)
        logits = logits + F.embedding(stage, self.length_stage_bias) + torch.where(gap > END, timed, 0)
        ends = torch.where(gap == END, lexicon.may_end[moment.code, None], lexicon.may_wait[moment.code, None])
        goes_on = (lexicon.follow_from < lexicon.follow_to)[moment.code, None]
        return torch.where(torch.where(gap == SAME_INSTANT, goes_on, ends), logits, BANNED)


def allowed_next_codes(code: Tensor, gap: Tensor, lexicon: VocabArrays[Tensor]) -> Tensor:
    """Return [..., codes]: which codes the order of a timeline allows after `code` and `gap`."""
    same = gap == SAME_INSTANT
    low = torch.where(same, lexicon.follow_from[code], lexicon.first_event)
    high = torch.where(same, lexicon.follow_to[code], lexicon.codes)
    index = torch.arange(lexicon.codes, device=code.device, dtype=torch.int32)
    return (index >= low.int()[..., None]) & (index < high.int()[..., None])


class CodeHead(nn.Module):
    def __init__(self, lexicon: VocabArrays, width: int) -> None:
        super().__init__()
        self.feed_forward = FeedForward(width, 2 * width)
        self.code = nn.Parameter(torch.zeros(lexicon.codes, width))
        self.part = nn.Parameter(torch.zeros(int(lexicon.ancestors.max()) + 1, width))
        self.rhythm = nn.Parameter(torch.zeros(_SPANS, width))
        self.recency = nn.Parameter(torch.zeros(lexicon.codes, _SPANS))
        self.length_stage_bias = nn.Parameter(torch.zeros(lexicon.codes, LENGTH_STAGES), requires_grad=False)
        store_as(self, length_stage_bias="pace")

    def weights(self, lexicon: VocabArrays[Tensor]) -> Tensor:
        shared = F.embedding(lexicon.ancestors, self.part).mul(lexicon.ancestors[..., None] > 0).sum(1)
        return torch.cat([self.code + shared, self.rhythm]) * self.code.shape[1] ** -0.5

    output_weights = weights

    def forward(self, x: Tensor, weights: Tensor, since: Tensor, stage: Tensor) -> tuple[Tensor, Tensor]:
        """Return x for the value head, and logits. `since` is [..., codes], the seconds since each code last came.

        Once-only events, daily labs and a patient's own drugs all show in `since`, beyond attention's reach.
        """
        x = x + self.feed_forward(x)
        hidden, span = norm(x), _span(since)
        logits, by_span = (F.linear(hidden, part) for part in weights.split([len(self.code), _SPANS]))
        own = self.recency.T.gather(0, span.flatten(0, -2)).view(span.shape)
        return x, by_span.float().gather(-1, span).add_(own).add_(logits).add_(
            F.embedding(stage, self.length_stage_bias.T.contiguous())
        )


class ValueDistribution(NamedTuple):
    """A kind of value and, if it is fresh, a mixture of logistics over its code's logistic scores."""

    kinds: Tensor  # [..., 3] logits
    weights: Tensor  # [..., components] logits
    centres: Tensor
    scales: Tensor

    def is_banned(self, bin: Tensor, repeat: Tensor) -> Tensor:
        """Say where the grammar rules out this kind of value."""
        return is_banned(
            self.kinds, torch.where(bin == NO_BIN, NO_VALUE, torch.where(repeat, REPEATED_VALUE, NEW_VALUE))
        )

    def log_probability(self, bin: Tensor, repeat: Tensor, lexicon: VocabArrays[Tensor]) -> Tensor:
        low, high = (
            (edge[bin][..., None] - self.centres) / self.scales for edge in (lexicon.bin_low, lexicon.bin_high)
        )
        inside = F.logsigmoid(high) + F.logsigmoid(-low) + (-(low - high).expm1()).log()
        bare, again, fresh = self.kinds.log_softmax(-1).unbind(-1)
        drawn = fresh + (self.weights.log_softmax(-1) + inside).logsumexp(-1)
        # A fresh draw can equal the last value too.
        repeated = torch.logaddexp(again, drawn + lexicon.bin_tie_chance[bin].log())
        return torch.where(bin == NO_BIN, bare, torch.where(repeat, repeated, drawn))


class ValueHead(nn.Module):
    spread: Tensor

    def __init__(self, lexicon: VocabArrays, width: int) -> None:
        super().__init__()
        self.up, self.out = linear(width, 2 * width), zero_init(nn.Linear(2 * width, 3 + 8 * _COMPONENTS))
        self.code = nn.Parameter(torch.zeros(lexicon.codes, 2 * width))
        self.register_buffer("spread", torch.linspace(-2, 0, _COMPONENTS), persistent=False)

    def forward(
        self, x: Tensor, summary: Tensor, code: Tensor, recalled: Tensor, last_bin: Tensor, lexicon: VocabArrays[Tensor]
    ) -> ValueDistribution:
        hidden = norm(x)
        kinds, mixture = self.out(F.gelu(self.up(hidden))).float().split([3, 8 * _COMPONENTS], -1)
        weights, offsets, log_scales, *pulls = mixture.split(_COMPONENTS, -1)
        # Each code also has its own regressions on the hidden state and on the summary. They pick up weak effects,
        # such as an outcome's on a lab, long before a layer that all codes share would.
        own = F.embedding(code, self.code).chunk(2, -1)
        shifts = [(a * b).sum(-1) * x.shape[-1] ** -0.5 for a, b in zip(own, (hidden, summary), strict=True)]
        # Each component starts between the last, recent and usual level, so values drift and do not jump.
        anchors = [*recalled[..., :3].unbind(-1), *shifts]
        centres = offsets + sum((pull + 0.3) * anchor[..., None] for pull, anchor in zip(pulls, anchors, strict=True))
        allowed = torch.stack(
            [lexicon.may_lack_value[code], (last_bin != NO_BIN) & lexicon.allows_repeats, lexicon.may_have_value[code]],
            -1,
        )
        scales = (log_scales + self.spread).clamp(-6, 2).exp()
        return ValueDistribution(torch.where(allowed, kinds, BANNED), weights, centres, scales)
