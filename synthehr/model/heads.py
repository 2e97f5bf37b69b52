"""The output heads, which predict a step's three tokens in turn: the gap, the code given it, the value given both."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from synthehr.model.clock import seconds_to_next_boundary
from synthehr.model.embedding import sum_over_ancestors
from synthehr.model.stored_names import store_as
from synthehr.model.transformer import FeedForward, linear, norm, zero_init
from synthehr.model.value_stats import SCORE_FEATURES
from synthehr.model.windows import StepState
from synthehr.timeline.clock import PERIODS, SINCE_START
from synthehr.timeline.vocab_arrays import END, NO_BIN, SAME_INSTANT, VocabArrays

# The logit of a token that the grammar rules out. It is finite, so that a row with every token banned still has a
# distribution.
BANNED = -1e9

LENGTH_STAGES = 4  # see `length_stage`
# A timeline is near its end once it is within so many steps of this share of its length token's number.
_NEAR_END_STEPS = 5
_NEAR_END_SHARE = 0.87

DURATION_BUCKETS = 48  # see `duration_bucket`
_SHORTEST_DURATION_LOG2 = 6  # 64 seconds
_FLOAT32_FRACTION_BITS = 23
_FLOAT32_EXPONENT_BIAS = 127

_VALUE_KINDS = 3
NO_VALUE, REPEATED_VALUE, NEW_VALUE = range(_VALUE_KINDS)
_COMPONENTS = 4  # of the mixture that a new value is drawn from
_ANCHORS = SCORE_FEATURES + 2  # numbers that a component's centre is a weighted sum of; see `ValueHead`
_INITIAL_ANCHOR_WEIGHT = 0.3  # an untrained head centres on about the mean of the three earlier scores
_LOG_SCALE_RANGE = (-6, 2)  # of a component


def length_stage(code: Tensor, position: Tensor, length: Tensor, vocab: VocabArrays) -> Tensor:
    """Say how far a timeline has come towards the `length` that its length token states, after a step of `code`.

    The stage is 0 in the header or without a length token, 1 while it is too early to end, 2 near that length, and 3 at
    or past it. The gap and code heads add a `length_stage_bias` to their logits for each stage. Only DP training sets
    and learns those biases; in other models they stay zero, because they would make the records too long.
    """
    is_near_end = position + _NEAR_END_STEPS >= _NEAR_END_SHARE * length
    is_past_end = position >= length
    stage = 1 + is_near_end.long() + is_past_end.long()
    is_known = (code >= vocab.first_event) & (length > 0)
    return torch.where(is_known, stage, 0)


def is_banned(logits: Tensor, token: Tensor) -> Tensor:
    """Mark where the grammar rules out `token` [...], which indexes the last axis of `logits` [..., tokens]."""
    return logits.detach().gather(-1, token[..., None])[..., 0] == BANNED


class CodeRange(NamedTuple):
    """The codes that the order of a timeline allows at some steps [...]."""

    lowest: Tensor
    past_highest: Tensor

    def holds(self, candidates: Tensor) -> Tensor:
        """Mark [..., candidates] those in the range. A cluster may come if its last code may."""
        candidates = candidates.int()  # narrower integers compare faster
        return (candidates >= self.lowest.int()[..., None]) & (candidates < self.past_highest.int()[..., None])


def next_code_range(code: Tensor, gap: Tensor, vocab: VocabArrays[Tensor]) -> CodeRange:
    """Return the codes that may come after `code` and then `gap`.

    Within an instant, the vocabulary gives a range for each code. Once time has passed, any clinical event may come.
    """
    same_instant = gap == SAME_INSTANT
    lowest = torch.where(same_instant, vocab.follow_from[code], vocab.first_event)
    return CodeRange(lowest, torch.where(same_instant, vocab.follow_to[code], vocab.codes))


def duration_bucket(seconds: Tensor) -> Tensor:
    """Put float32 durations into logarithmic buckets: two for each doubling, from about a minute up.

    An infinite duration, which stands for "never", falls in the last bucket. The bucket is read off the float's
    exponent and first fraction bit, which is far cheaper than a logarithm.
    """
    bits = (seconds + 2**_SHORTEST_DURATION_LOG2).view(torch.int32)
    half_doublings = bits >> (_FLOAT32_FRACTION_BITS - 1)
    at_zero_seconds = 2 * (_FLOAT32_EXPONENT_BIAS + _SHORTEST_DURATION_LOG2)
    return half_doublings.sub_(at_zero_seconds).clamp_(0, DURATION_BUCKETS - 1).long()


class GapHead(nn.Module):
    """Predicts the gap before the next step: the same instant, the timeline's end, or a bin of time."""

    typical_extra_seconds: Tensor  # [gaps] each gap's median length beyond its first, perhaps partial, unit

    def __init__(self, vocab: VocabArrays, width: int) -> None:
        super().__init__()
        self.out = zero_init(nn.Linear(width, vocab.gaps + DURATION_BUCKETS + 1))
        self.length_stage_bias = nn.Parameter(torch.zeros(LENGTH_STAGES, vocab.gaps), requires_grad=False)
        store_as(self, length_stage_bias="pace")

        units = torch.as_tensor(vocab.gap_units)
        median_units = units[:, units.shape[1] // 2]
        unit_seconds = torch.tensor(PERIODS)[torch.as_tensor(vocab.gap_resolution)]
        extra_seconds = (median_units - 1) * unit_seconds
        self.register_buffer("typical_extra_seconds", extra_seconds.float(), persistent=False)

    def forward(self, hidden: Tensor, step_state: StepState, stage: Tensor, vocab: VocabArrays[Tensor]) -> Tensor:
        """Return the logits [..., gaps] after a step with this hidden state [..., width] and length stage.

        Each gap has a logit of its own. A bin of time gets two more terms, which bins of different resolutions share:
        one for how long it would typically take from here, and one if that would skip past the next whole day since
        the timeline's start.
        """
        outputs = self.out(hidden).float()
        own_logits, by_duration, for_skipping_day = outputs.split([vocab.gaps, DURATION_BUCKETS, 1], -1)

        to_boundary = seconds_to_next_boundary(step_state.clock, step_state.start, step_state.hourly_phase).float()
        typical_wait = to_boundary[..., vocab.gap_resolution] + self.typical_extra_seconds  # [..., gaps]
        skips_day = typical_wait > to_boundary[..., SINCE_START, None]
        time_logits = by_duration.gather(-1, duration_bucket(typical_wait)) + for_skipping_day * skips_day

        gap = torch.arange(vocab.gaps, device=hidden.device)
        logits = own_logits + F.embedding(stage, self.length_stage_bias) + torch.where(gap > END, time_logits, 0)
        return torch.where(_allowed_gaps(step_state.code, gap, vocab), logits, BANNED)


def _allowed_gaps(code: Tensor, gap: Tensor, vocab: VocabArrays[Tensor]) -> Tensor:
    """Return the mask [..., gaps] of which gap tokens, `gap` [gaps], the order of a timeline allows after `code`."""
    may_stay_in_instant = (vocab.follow_from < vocab.follow_to)[code, None]
    may_leave_instant = torch.where(gap == END, vocab.may_end[code, None], vocab.may_wait[code, None])
    return torch.where(gap == SAME_INSTANT, may_stay_in_instant, may_leave_instant)


class CodeHead(nn.Module):
    """Predicts the cluster of the next step's code, given its time. For a common code, that is the code itself.

    Besides the usual output layer, each code's logit depends on how long ago the timeline last had that code. This
    shows once-only events, daily labs and a patient's own drugs, even when they lie beyond attention's reach.
    """

    def __init__(self, vocab: VocabArrays, width: int) -> None:
        super().__init__()
        self.feed_forward = FeedForward(width, 2 * width)
        clusters = vocab.clusters
        # Output vectors: by cluster, by ancestor in the codes' hierarchy, and by the time since a cluster's last event.
        self.code = nn.Parameter(torch.zeros(clusters.count, width))
        self.part = nn.Parameter(torch.zeros(int(clusters.ancestors.max()) + 1, width))
        self.recency_vector = nn.Parameter(torch.zeros(DURATION_BUCKETS, width))
        # Each cluster's logit bias for each time since its last event.
        self.recency = nn.Parameter(torch.zeros(clusters.count, DURATION_BUCKETS))
        self.length_stage_bias = nn.Parameter(torch.zeros(clusters.count, LENGTH_STAGES), requires_grad=False)
        store_as(self, recency_vector="rhythm", length_stage_bias="pace")

    def output_weights(self, vocab: VocabArrays[Tensor]) -> Tensor:
        """Return the output layer [clusters + duration buckets, width], in which relatives share vectors.

        `forward` takes this as an argument, so that the sampler can compute it once for all steps.
        """
        code_vectors = self.code + sum_over_ancestors(self.part, vocab)
        width = self.code.shape[1]
        return torch.cat([code_vectors, self.recency_vector]) * width**-0.5

    def forward(self, x: Tensor, output_weights: Tensor, seconds_since: Tensor, stage: Tensor) -> tuple[Tensor, Tensor]:
        """Return `x` after this head's feed-forward network, for the later heads, and the logits [..., clusters].

        `x` [..., width] is the hidden state plus the embedding of the next step's time. `seconds_since` [..., clusters]
        runs from each cluster's last event to that time, and is infinite for one that has not come. Nothing is banned
        here: see `next_code_range`.
        """
        x = x + self.feed_forward(x)
        hidden = norm(x)
        bucket = duration_bucket(seconds_since)
        code_weights, recency_weights = output_weights.split([len(self.code), DURATION_BUCKETS])
        code_logits = F.linear(hidden, code_weights)
        logits_by_bucket = F.linear(hidden, recency_weights)
        recency_bias = self.recency.T.gather(0, bucket.flatten(0, -2)).view(bucket.shape)

        # The terms are added in place, because [..., clusters] tensors are the largest in the model.
        logits = logits_by_bucket.float().gather(-1, bucket)
        logits.add_(recency_bias)
        logits.add_(code_logits)
        logits.add_(F.embedding(stage, self.length_stage_bias.T.contiguous()))
        return x, logits


class ValueDistribution(NamedTuple):
    """The distribution of a step's value. The step has no value, repeats the code's last one exactly, or has a new one.

    A new value's quantile score follows a mixture of logistic distributions, and a bin's probability is the mixture's
    mass between its edges, as in PixelCNN++ (Salimans et al., 2017).
    """

    kinds: Tensor  # [..., 3] logits of NO_VALUE, REPEATED_VALUE and NEW_VALUE
    weights: Tensor  # [..., components] logits of the mixture's components
    centres: Tensor  # [..., components]
    scales: Tensor  # [..., components]

    def is_banned(self, bin: Tensor, repeat: Tensor) -> Tensor:
        """Mark where the grammar rules out the kind of this value."""
        kind = torch.where(bin == NO_BIN, NO_VALUE, torch.where(repeat, REPEATED_VALUE, NEW_VALUE))
        return is_banned(self.kinds, kind)

    def log_probability(self, bin: Tensor, repeat: Tensor, vocab: VocabArrays[Tensor]) -> Tensor:
        """Return the log probability of a value in `bin`, which equals the code's last value where `repeat` is set.

        A value that is no repeat gets the whole mass of its bin. For the last value's own bin that is too much,
        since a chance tie is counted there as well.
        """
        low = (vocab.bin_low[bin][..., None] - self.centres) / self.scales
        high = (vocab.bin_high[bin][..., None] - self.centres) / self.scales
        # This is log(sigmoid(high) - sigmoid(low)), in a form that stays accurate far out in the tails.
        log_mass_in_bin = F.logsigmoid(high) + F.logsigmoid(-low) + (-(low - high).expm1()).log()

        log_no_value, log_repeated, log_new = self.kinds.log_softmax(-1).unbind(-1)
        log_new_in_bin = log_new + (self.weights.log_softmax(-1) + log_mass_in_bin).logsumexp(-1)
        # A new value can also equal the last one, by chance.
        log_equals_last = torch.logaddexp(log_repeated, log_new_in_bin + vocab.bin_tie_chance[bin].log())
        return torch.where(bin == NO_BIN, log_no_value, torch.where(repeat, log_equals_last, log_new_in_bin))


class ValueHead(nn.Module):
    """Predicts the next step's value, given its time and its code.

    Each component of the mixture is centred on an offset plus a weighted sum of five anchors. Three are the code's last
    score and its two running averages, so that values drift and do not jump. Two are the code's own linear regressions,
    on the hidden state and on the timeline's summary. Those pick up weak effects, such as an outcome's on a lab, long
    before a layer that all codes share would.
    """

    base_log_scales: Tensor  # [components] these differ, so that the components start out from narrow to wide

    def __init__(self, vocab: VocabArrays, width: int) -> None:
        super().__init__()
        outputs_per_component = 3 + _ANCHORS  # a logit, an offset, a log scale, and a weight for each anchor
        self.up = linear(width, 2 * width)
        self.out = zero_init(nn.Linear(2 * width, _VALUE_KINDS + outputs_per_component * _COMPONENTS))
        self.code = nn.Parameter(torch.zeros(vocab.clusters.count, 2 * width))  # the two regressions' coefficients
        self.register_buffer("base_log_scales", torch.linspace(-2, 0, _COMPONENTS), persistent=False)

    def forward(
        self,
        x: Tensor,
        summary: Tensor,
        code: Tensor,
        value_features: Tensor,
        last_bin: Tensor,
        vocab: VocabArrays[Tensor],
    ) -> ValueDistribution:
        """Return the distribution of the value of a step of `code`.

        `x` [..., width] is the code head's state plus the embedding of the code. `summary`, and the code's
        `value_features` and `last_bin`, describe the timeline before the step.
        """
        hidden = norm(x)
        outputs = self.out(F.gelu(self.up(hidden))).float()
        kind_logits, mixture = outputs.split([_VALUE_KINDS, outputs.shape[-1] - _VALUE_KINDS], -1)
        component_logits, offsets, log_scales, *anchor_weights = mixture.split(_COMPONENTS, -1)

        earlier_scores = value_features[..., :SCORE_FEATURES].unbind(-1)
        anchors = [*earlier_scores, *self._regressions(vocab.clusters.of_code[code], hidden, summary)]
        centres = offsets + sum(
            (weight + _INITIAL_ANCHOR_WEIGHT) * anchor[..., None]
            for weight, anchor in zip(anchor_weights, anchors, strict=True)
        )
        scales = (log_scales + self.base_log_scales).clamp(*_LOG_SCALE_RANGE).exp()

        may_repeat = (last_bin != NO_BIN) & vocab.allows_repeats
        allowed_kinds = torch.stack([vocab.may_lack_value[code], may_repeat, vocab.may_have_value[code]], -1)
        return ValueDistribution(torch.where(allowed_kinds, kind_logits, BANNED), component_logits, centres, scales)

    def _regressions(self, cluster: Tensor, hidden: Tensor, summary: Tensor) -> tuple[Tensor, Tensor]:
        """Return two linear predictions of the quantile score by the cluster's coefficients, one from each input."""
        for_hidden, for_summary = F.embedding(cluster, self.code).chunk(2, -1)
        scale = hidden.shape[-1] ** -0.5
        from_hidden = (for_hidden * hidden).sum(-1) * scale
        from_summary = (for_summary * summary).sum(-1) * scale
        return from_hidden, from_summary
