"""Pool a timeline of any length into a fixed-width row of features: one summary and a short sequence of spans.

The summary describes the whole history. The spans cut it into `SPANS` consecutive parts with equal numbers of steps.
Values enter as quantile scores, which are comparable between codes.
"""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from synthehr.conventions import HOUR
from synthehr.timeline.tokens import Timelines, sort_into_series, take_rows
from synthehr.timeline.vocab_arrays import NO_BIN, NO_CONTROL, VocabArrays

SPANS = 8
# A typical absolute quantile score. It is subtracted so that an ordinary value weighs about as much as a missing one.
_TYPICAL_SCORE = 0.7


class FeatureLayout(NamedTuple):
    """Which column of a row holds which feature. With C codes, of which V can have a value, a row is:

    summary:    presence [C], log count [C], then four statistics of the values [4, V]
    each span:  log count [C], mean value [V], log hours from the span's end to the history's end [1]
    """

    codes: int
    valued_codes: np.ndarray  # [V] ascending; a code's place here is its "value slot"

    @classmethod
    def from_vocab(cls, vocab: VocabArrays) -> "FeatureLayout":
        return cls(vocab.codes, np.flatnonzero(vocab.may_have_value))

    @property
    def summary_width(self) -> int:
        return 2 * self.codes + 4 * len(self.valued_codes)

    @property
    def span_width(self) -> int:
        return self.codes + len(self.valued_codes) + 1

    @property
    def width(self) -> int:
        return self.summary_width + SPANS * self.span_width

    def span_start(self, span: np.ndarray) -> np.ndarray:
        """Return the first column of each of these spans."""
        return self.summary_width + span * self.span_width


class _Entries(NamedTuple):
    """Entries of the sparse feature matrix, in coordinate format."""

    rows: np.ndarray
    columns: np.ndarray
    values: np.ndarray


class _SpannedSteps(NamedTuple):
    """The steps to pool, with all timelines end to end. Every field has one entry a step."""

    timeline: np.ndarray  # which is also the step's row in the feature matrix
    span: np.ndarray  # 0 to SPANS - 1
    code: np.ndarray
    bin: np.ndarray
    clock: np.ndarray  # seconds


class _CodeGroups(NamedTuple):
    """Steps sorted by code, then by timeline and time, so that a group can be reduced as one slice."""

    order: np.ndarray  # the steps' indices, in sorted order
    timeline_starts: np.ndarray  # where in `order` each (code, timeline) group starts
    span_starts: np.ndarray  # where in `order` each (code, timeline, span) group starts


def pool_timelines(timelines: Timelines, vocab: VocabArrays[np.ndarray]) -> sparse.csr_array:
    """Return the features of each timeline, as a sparse [timelines, FeatureLayout.width] matrix."""
    layout = FeatureLayout.from_vocab(vocab)
    steps = _cut_into_spans(timelines, vocab)
    entries = [
        _span_time_entries(steps, layout),
        *_count_entries(steps, layout),
        *_value_entries(steps, layout, vocab),
    ]
    rows = np.concatenate([part.rows for part in entries]).astype(np.int32)
    columns = np.concatenate([part.columns for part in entries]).astype(np.int32)
    values = np.concatenate([part.values for part in entries]).astype(np.float32)
    return sparse.csr_array((values, (rows, columns)), shape=(len(timelines), layout.width))


def _cut_into_spans(timelines: Timelines, vocab: VocabArrays[np.ndarray]) -> _SpannedSteps:
    """Give each step its span. Special tokens are dropped, and so are control tokens, which would leak the outcome."""
    code = timelines.steps["code"]
    kept = np.flatnonzero((code > NO_CONTROL) & ~vocab.is_control(code))
    steps = take_rows(timelines.steps, kept)
    timeline = timelines.owners[kept]
    lengths = np.bincount(timeline, minlength=len(timelines))
    starts = np.cumsum(lengths) - lengths
    position = np.arange(len(timeline)) - starts[timeline]
    span = (position * SPANS) // lengths[timeline]
    return _SpannedSteps(timeline, span, steps["code"], steps["bin"], steps["clock"])


def _group_by_code(steps: _SpannedSteps, selected: np.ndarray) -> _CodeGroups:
    """Group the steps with the indices `selected` by code and timeline, and more finely by span too."""
    by_code, starts_timeline = sort_into_series(steps.timeline[selected], steps.code[selected])
    order = selected[by_code]
    starts_span = starts_timeline | (np.diff(steps.span[order], prepend=-1) != 0)
    return _CodeGroups(order, np.flatnonzero(starts_timeline), np.flatnonzero(starts_span))


def _scaled_log_count(counts: np.ndarray) -> np.ndarray:
    return np.log1p(counts) / 2


def _span_time_entries(steps: _SpannedSteps, layout: FeatureLayout) -> _Entries:
    """Return the last feature of each span: the log of the hours from its last step to its timeline's last step."""
    span_id = steps.timeline * SPANS + steps.span
    last_of_span = np.flatnonzero(np.diff(span_id, append=-1))
    timeline = steps.timeline[last_of_span]
    last_of_timeline = np.searchsorted(steps.timeline, timeline, side="right") - 1
    hours_ago = (steps.clock[last_of_timeline] - steps.clock[last_of_span]) / HOUR
    column = layout.span_start(steps.span[last_of_span]) + layout.span_width - 1
    return _Entries(timeline, column, np.log1p(hours_ago) / 4)


def _count_entries(steps: _SpannedSteps, layout: FeatureLayout) -> list[_Entries]:
    """Return each code's presence and log count in the summary, and its log count in each span."""
    groups = _group_by_code(steps, np.arange(len(steps.code)))

    first = groups.order[groups.timeline_starts]
    counts = np.diff(groups.timeline_starts, append=len(groups.order))
    presence = _Entries(steps.timeline[first], steps.code[first], np.ones(len(first)))
    summary_counts = _Entries(steps.timeline[first], layout.codes + steps.code[first], _scaled_log_count(counts))

    first = groups.order[groups.span_starts]
    counts = np.diff(groups.span_starts, append=len(groups.order))
    column = layout.span_start(steps.span[first]) + steps.code[first]
    span_counts = _Entries(steps.timeline[first], column, _scaled_log_count(counts))
    return [presence, summary_counts, span_counts]


def _value_entries(steps: _SpannedSteps, layout: FeatureLayout, vocab: VocabArrays[np.ndarray]) -> list[_Entries]:
    """Return four statistics of each code's values in the summary, and their mean in each span."""
    groups = _group_by_code(steps, np.flatnonzero(steps.bin != NO_BIN))
    scores = vocab.bin_middle[steps.bin[groups.order]]
    entries = []

    first = groups.order[groups.timeline_starts]
    slot = np.searchsorted(layout.valued_codes, steps.code[first])
    for index, statistic in enumerate(_value_statistics(scores, groups.timeline_starts)):
        column = 2 * layout.codes + index * len(layout.valued_codes) + slot
        entries.append(_Entries(steps.timeline[first], column, statistic))

    first = groups.order[groups.span_starts]
    slot = np.searchsorted(layout.valued_codes, steps.code[first])
    means = np.add.reduceat(scores, groups.span_starts) / np.diff(groups.span_starts, append=len(scores))
    column = layout.span_start(steps.span[first]) + layout.codes + slot
    entries.append(_Entries(steps.timeline[first], column, means))
    return entries


def _value_statistics(scores: np.ndarray, starts: np.ndarray) -> list[np.ndarray]:
    """Return the level, trend, distance from normal and spread of each group of time-ordered quantile scores.

    Group i runs from `starts[i]` up to the next start. Level and trend are half the sum and half the difference of the
    last score and the mean. They are less correlated than those two, so gradient clipping wastes less on them.
    """
    counts = np.diff(starts, append=len(scores))
    mean = np.add.reduceat(scores, starts) / counts
    last = scores[starts + counts - 1]
    level = (last + mean) / 2
    trend = (last - mean) / 2
    distance_from_normal = np.abs(level) - _TYPICAL_SCORE
    spread = (np.maximum.reduceat(scores, starts) - np.minimum.reduceat(scores, starts)) / 2
    return [level, trend, distance_from_normal, spread]
