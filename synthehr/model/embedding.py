"""Turn a step's tokens into the vector that the transformer reads."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from synthehr.conventions import DAY, HOUR, MINUTE, POOLED_AGE, YEAR
from synthehr.model import value_stats
from synthehr.model.history import CodeHistory
from synthehr.model.rare.vectors import ShortVectors
from synthehr.model.stored_names import store_as
from synthehr.model.transformer import linear
from synthehr.model.windows import StepState
from synthehr.timeline.vocab_arrays import END, MAX_STAYS, NO_BIN, NO_CONTROL, STAY_BITS, VocabArrays

# The time since a timeline's start has a bucket for each hour at first, and then two for each doubling.
_HOURLY_BUCKETS = 96
_LOG_BUCKETS = 20  # these reach to about ten years
_TEN_YEARS_IN_HOURS = 10 * YEAR // HOUR
_YEARS_PER_AGE_BUCKET = 3
# Progress is the steps so far over the length token's number. With this cap, a timeline that outruns its length looks
# like the latest ones that training saw.
_MAX_PROGRESS = 1.1
_TIME_FEATURES = 16 + MAX_STAYS  # returned by `_time_features`
_NEW_VALUE_FEATURES = 8  # stacked in `Embedding.embed_value`


def current_age(step_state: StepState, clock: Tensor) -> Tensor:
    """Return the age in years at `clock`, capped at POOLED_AGE, or NaN if the timeline has no age."""
    return (step_state.age + (clock - step_state.start) / YEAR).clamp(max=POOLED_AGE)


def sum_over_ancestors(vectors: Tensor, vocab: VocabArrays[Tensor]) -> Tensor:
    """Return [clusters, width]: for each cluster, the sum of its ancestors' rows of `vectors` [ancestors, width]."""
    ancestors = vocab.clusters.ancestors
    is_ancestor = ancestors[..., None] > 0  # the rest is padding
    return F.embedding(ancestors, vectors, padding_idx=0).mul(is_ancestor).sum(1)


def _random_vectors(rows: int, width: int, std: float = 0.2) -> nn.Parameter:
    return nn.Parameter(torch.randn(rows, width) * std)


class Embedding(nn.Module):
    """Embeds a step as the sum of four vectors: its time, its code, its value, and a summary of the timeline so far.

    Each has a method of its own, because the heads need the time before the code is drawn, and the code before the
    value is. The summary adds up a vector for every code that the timeline has had and one for each code's latest
    value, so the model can use events that are beyond attention's reach.

    The tables have a row for each cluster. Rare codes share their cluster's row, and `short_vectors` tells them apart.
    """

    def __init__(self, vocab: VocabArrays, width: int) -> None:
        super().__init__()
        clusters = vocab.clusters
        self.code = _random_vectors(clusters.count, width, std=0.4)
        self.part = _random_vectors(int(clusters.ancestors.max()) + 1, width)  # by ancestor in the codes' hierarchy
        self.gap = _random_vectors(vocab.gaps, width)
        # Row 0 of these two is for steps whose time or age is not known.
        self.elapsed = _random_vectors(_HOURLY_BUCKETS + _LOG_BUCKETS + 1, width, std=0.05)
        self.age = _random_vectors(POOLED_AGE // _YEARS_PER_AGE_BUCKET + 2, width, std=0.0)
        self.time_projection = linear(_TIME_FEATURES, width)
        self.history_projection = linear(value_stats.FEATURES, width)
        self.score_vector = _random_vectors(clusters.count, width)  # is multiplied by the value's quantile score
        self.value_projection = linear(_NEW_VALUE_FEATURES, width)
        # Two vectors side by side: one for having had the code, and one that is multiplied by its latest score.
        self.summary = _random_vectors(clusters.count, 2 * width, std=0.02)
        # An outcome moves each value only a little. Unless the control tokens' vectors stand out from the start,
        # training barely finds that effect.
        nn.init.normal_(self.summary.data[vocab.first_control : vocab.first_event, :width], std=0.4)
        self.short_vectors = ShortVectors(vocab, width) if clusters.has_rare_codes else None
        store_as(
            self,
            time_projection="timing",
            history_projection="history",
            score_vector="level",
            value_projection="change",
        )

    def code_vectors(self, code: Tensor, vocab: VocabArrays[Tensor]) -> Tensor:
        """Return [..., width] for each `code`: its cluster's vector, those of its ancestors, and its short vector."""
        vectors = F.embedding(vocab.clusters.of_code[code], self.code + sum_over_ancestors(self.part, vocab))
        if self.short_vectors is None:
            return vectors
        return vectors + self.short_vectors.to_width(self.short_vectors(code, vocab))

    def embed_time(self, before: StepState, gap: Tensor, clock: Tensor, vocab: VocabArrays[Tensor]) -> Tensor:
        """Return [..., width] for the time of the step that comes at `clock`, by the token `gap`, after `before`.

        Up to and including a timeline's first event, and at its end, only the gap token is embedded.
        """
        is_timed = (before.code >= vocab.first_event) & (gap != END)
        elapsed_hours = (clock - before.start).clamp(min=0) / HOUR
        age = current_age(before, clock)
        age_bucket = (age / _YEARS_PER_AGE_BUCKET + 1).nan_to_num(0).long()
        features = _time_features(before, clock, elapsed_hours, age)
        return (
            F.embedding(gap, self.gap)
            + F.embedding(_elapsed_bucket(elapsed_hours) * is_timed, self.elapsed)
            + F.embedding(age_bucket * is_timed, self.age)
            + self.time_projection(features * is_timed[..., None])
        )

    def embed_code(self, code_vectors: Tensor, value_features: Tensor) -> Tensor:
        """Return [..., width] for a step's code, from its `code_vectors` and its earlier events' `value_features`."""
        return code_vectors + self.history_projection(value_features)

    def embed_value(self, code: Tensor, bin: Tensor, value_features: Tensor, vocab: VocabArrays[Tensor]) -> Tensor:
        """Return [..., width] for a step's value: its quantile score, and the change from the code's last value."""
        score = vocab.bin_middle[bin]
        has_value = bin != NO_BIN
        change = _score_change(bin, value_features, vocab)
        features = [
            score,
            score.abs(),
            (2 * score).tanh(),
            change,
            change.abs(),
            (4 * change).tanh(),
            has_value.float(),
            (has_value & (change == 0)).float(),
        ]
        shared_by_all_codes = self.value_projection(torch.stack(features, -1))
        per_score = F.embedding(vocab.clusters.of_code[code], self.score_vector)
        return torch.addcmul(shared_by_all_codes, per_score, score[..., None])

    def summary_delta(
        self, code: Tensor, bin: Tensor, value_features: Tensor, opens_cluster: Tensor, vocab: VocabArrays[Tensor]
    ) -> Tensor:
        """Return [..., width]: what one step adds to the timeline's summary.

        A timeline's first event of a cluster, which `opens_cluster` marks, adds the vector for having had it. Each
        value of a common code replaces that code's last score with its own.
        """
        is_first_event = opens_cluster & (code > NO_CONTROL)
        change = _score_change(bin, value_features, vocab) * ~vocab.clusters.is_rare[code]
        had_code, per_score = F.embedding(vocab.clusters.of_code[code], self.summary).chunk(2, -1)
        return torch.addcmul(had_code * is_first_event[..., None], per_score, change[..., None])

    def summarise(self, history: CodeHistory, vocab: VocabArrays[Tensor]) -> Tensor:
        """Return [rows, width]: the summary of timelines with this history, which equals the sum of their deltas."""
        clusters = vocab.clusters
        is_summarised = clusters.last_code > NO_CONTROL  # all but the two special codes
        seen = (history.seen_at[:, : clusters.count] > -torch.inf) & is_summarised
        latest_score = vocab.bin_middle[history.value_stats[:, : clusters.count, value_stats.LAST_BIN].long()]
        with torch.autocast(seen.device.type, enabled=False):
            had_code, per_score = self.summary.chunk(2, -1)
            return seen.float() @ had_code + latest_score @ per_score


def _score_change(bin: Tensor, value_features: Tensor, vocab: VocabArrays[Tensor]) -> Tensor:
    """Return the value's quantile score minus the code's last one, which starts at 0; or 0 for a step with no value."""
    return (vocab.bin_middle[bin] - value_features[..., value_stats.LAST_SCORE]) * (bin != NO_BIN)


def _elapsed_bucket(hours: Tensor) -> Tensor:
    """Number the bucket of a time since the timeline's start, from 1: hourly at first, then two for each doubling."""
    doublings = (hours / _HOURLY_BUCKETS).clamp(min=1).log2()
    log_bucket = _HOURLY_BUCKETS + (2 * doublings).clamp(max=_LOG_BUCKETS - 1)
    return torch.minimum(hours, log_bucket).long() + 1


def _time_features(before: StepState, clock: Tensor, elapsed_hours: Tensor, age: Tensor) -> Tensor:
    """Return [..., _TIME_FEATURES] numbers, scaled to about 1, that describe a step at `clock` after `before`."""
    elapsed = clock - before.start
    calendar_day_angle = 2 * math.pi / DAY * (clock % DAY)
    record_day_angle = 2 * math.pi / DAY * (elapsed % DAY)  # for days that are counted from the timeline's start
    past_hourly_phase = (clock - before.hourly_phase) % HOUR
    gap_minutes = (clock - before.clock).clamp(min=0) / MINUTE
    steps_so_far = before.position + 1.0
    progress = (steps_so_far / before.length).nan_to_num(0).clamp(max=_MAX_PROGRESS)  # 0 without a length token
    has_length = progress > 0
    # A kind of stay has bits for none, one and two open, so its upper two bits spell the number that are open.
    open_stays = [(before.state >> (STAY_BITS * stay + 1)) & 0b11 for stay in range(MAX_STAYS)]
    features = [
        calendar_day_angle.sin(),
        calendar_day_angle.cos(),
        record_day_angle.sin(),
        record_day_angle.cos(),
        elapsed % DAY == 0,
        elapsed_hours.frac(),
        past_hourly_phase == 0,
        past_hourly_phase / HOUR,
        gap_minutes.log1p() / 4,
        elapsed_hours.clamp(max=_TEN_YEARS_IN_HOURS).log1p() / 4,
        steps_so_far.log() / 4,
        progress,
        (8 * progress - 8).tanh() * has_length,  # steep where the timeline reaches its length
        has_length,
        (age / 30 - 2).nan_to_num(0),
        clock % DAY == 0,  # midnight, which is usually a date without a time
        *open_stays,
    ]
    return torch.stack([feature.float() for feature in features], -1)
