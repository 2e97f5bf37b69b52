"""Read a task's answer off sampled futures, by the definition that `labels.true_labels` applies to real records.

With h the outcome's probability at each step of a future (Solo et al., 2026), that future's estimate of the risk is

    count   1 if the outcome came
    scope   the sum of h, until the outcome comes
    reach   1 - prod(1 - h), along a future in which the outcome is forbidden

All three have the same mean. `reach` varies least, but its futures serve one task only.
"""

from dataclasses import dataclass
from datetime import timedelta
from typing import Literal

import numpy as np

from synthehr.conventions import DAY, HOUR
from synthehr.generate.sample.engine import Continuations
from synthehr.generate.sample.rows import CAPPED, ENDED, PAST_HORIZON
from synthehr.predict.encoded_task import EncodedTask
from synthehr.predict.estimates import FutureOutcomes, TaskEstimates
from synthehr.predict.history import Histories
from synthehr.timeline.tokenizer import Tokenizer
from synthehr.timeline.vocab_arrays import NO_BIN

Estimator = Literal["auto", "count", "scope", "reach"]
_UNLIMITED = 2**40  # seconds: a span longer than any timeline, for a task that has no horizon or no `longer_than`
_NEVER = 2 * _UNLIMITED  # the time of an event that does not come: later even than an unlimited horizon


def _seconds(span: timedelta | None) -> int:
    return _UNLIMITED if span is None else int(span.total_seconds())


@dataclass(frozen=True)
class TaskTimes:
    """The times that define one task, for each history, in seconds on that history's clock."""

    now: np.ndarray  # the prediction time
    start: np.ndarray
    horizon: np.ndarray
    prolonged_at: np.ndarray  # `longer_than` after the start

    @classmethod
    def of(cls, encoded: EncodedTask, histories: Histories) -> "TaskTimes":
        start = histories.on_clock(encoded.start_column)
        return cls(
            now=histories.now,
            start=start,
            horizon=histories.now + _seconds(encoded.task.within),
            prolonged_at=start + _seconds(encoded.task.longer_than),
        )

    def __getitem__(self, rows: np.ndarray) -> "TaskTimes":
        return TaskTimes(self.now[rows], self.start[rows], self.horizon[rows], self.prolonged_at[rows])


class SampledFutures:
    """A shard of finished futures, whose steps lie end to end in flat [steps] arrays."""

    def __init__(self, shard: Continuations) -> None:
        self.timelines = shard.timelines
        self.status = shard.status  # [futures] why the sampler ended each
        self.owners = shard.timelines.owners  # [steps] the future that each step belongs to
        self.code = shard.timelines.steps["code"]
        self.bin = shard.timelines.steps["bin"]
        self.clock = shard.timelines.steps["clock"]

    def __len__(self) -> int:
        return len(self.timelines)

    def sum_per_future(self, amounts: np.ndarray) -> np.ndarray:
        """Add up [steps] amounts within each future."""
        return np.bincount(self.owners, amounts, len(self))

    def sum_of_earlier_steps(self, amounts: np.ndarray) -> np.ndarray:
        """Return, for each step, the sum of the [steps] amounts over the earlier steps of the same future."""
        running = np.concatenate([[0], np.cumsum(amounts, dtype=np.float64)])
        before_future = running[self.timelines.offsets[:-1]]
        return running[:-1] - np.repeat(before_future, self.timelines.records["steps"])

    def time_of_first(self, codes: np.ndarray) -> np.ndarray:
        """Return the time at which each future first has one of the codes in a [codes] mask, or `_NEVER`."""
        matches = codes[self.code]
        times = np.full(len(self), _NEVER)
        np.minimum.at(times, self.owners[matches], self.clock[matches])
        return times

    def followed_until(self) -> np.ndarray:
        """Return the time up to which each future is known: its last step's, or `_NEVER` if it passed its horizon."""
        times = np.where(self.status == PAST_HORIZON, _NEVER, -_UNLIMITED)
        np.maximum.at(times, self.owners, self.clock)
        return times


@dataclass(frozen=True)
class _FollowUp:
    """How one task turned out in each of some futures."""

    at_risk: np.ndarray  # [steps] an outcome at this step would count: it is in time, and none has come before
    is_outcome: np.ndarray  # [steps] the first outcome of its future that counts
    hours: np.ndarray  # [steps] since the prediction time
    has_outcome: np.ndarray  # [futures]
    is_prolonged: np.ndarray  # [futures] it lasted `longer_than` with no stop
    is_unfinished: np.ndarray  # [futures] it ended before the task was decided


def _follow_up(encoded: EncodedTask, futures: SampledFutures, times: TaskTimes) -> _FollowUp:
    """Apply the task's definition to futures. `times` has an entry for each future."""
    task = encoded.task
    window_end = np.minimum(futures.time_of_first(encoded.stop), times.horizon)
    unless_time = futures.time_of_first(encoded.unless)
    deadline = np.minimum(window_end, times.prolonged_at)
    in_window = (futures.clock <= deadline[futures.owners]) & (futures.clock < unless_time[futures.owners])
    is_outcome = encoded.outcome[futures.code] & in_window
    if task.predicts_value:
        is_outcome &= futures.bin != NO_BIN
    at_risk = in_window & (futures.sum_of_earlier_steps(is_outcome) == 0)
    has_outcome = futures.sum_per_future(is_outcome) > 0

    followed_until = futures.followed_until()
    is_prolonged = np.zeros(len(futures), bool)
    if task.longer_than:
        is_prolonged = times.prolonged_at < np.minimum(window_end, followed_until)
    is_decided = has_outcome | is_prolonged | (followed_until >= window_end) | (unless_time < _NEVER)
    # A record that ends before a horizon has the answer "not recorded"; one that ends before a stop has no answer.
    ended_early = futures.status == CAPPED
    if task.within is None:
        ended_early |= futures.status == ENDED

    return _FollowUp(
        at_risk=at_risk,
        is_outcome=is_outcome & at_risk,
        hours=(futures.clock - times.now[futures.owners]) / HOUR,
        has_outcome=has_outcome,
        is_prolonged=is_prolonged,
        is_unfinished=ended_early & ~is_decided,
    )


def _number_outcomes(
    measure: str, futures: SampledFutures, follow_up: _FollowUp, times: TaskTimes, tokenizer: Tokenizer
) -> FutureOutcomes:
    """Return each future's number: the days from the start to its outcome, or the middle of the outcome's value bin."""
    outcome_steps = np.flatnonzero(follow_up.is_outcome)
    future = futures.owners[outcome_steps]
    numbers = np.full(len(futures), np.nan)
    if measure == "days":
        numbers[future] = (futures.clock[outcome_steps] - times.start[future]) / DAY
    else:
        numbers[future] = tokenizer.value_bins.draw(futures.bin[outcome_steps], np.full(len(future), 0.5))
    return FutureOutcomes(
        value=numbers,
        outcome_probability=futures.sum_per_future(follow_up.is_outcome),
        weighted_hours=futures.sum_per_future(follow_up.is_outcome * follow_up.hours),
        undecided_risk=follow_up.is_unfinished,
    )


def _step_contributions(
    encoded: EncodedTask, futures: SampledFutures, follow_up: _FollowUp, probabilities: np.ndarray, estimator: Estimator
) -> np.ndarray:
    """Return [steps, classes]: what each step adds to its future's estimate of each class's probability.

    `probabilities` is h, in the same shape. The `count` estimator does not use it.
    """
    at_risk = follow_up.at_risk[:, None]
    if estimator == "count":
        return encoded.class_masks[futures.code] * at_risk
    hazards = probabilities * at_risk
    if estimator == "scope":
        return hazards
    log_survival = np.log1p(-hazards.sum(1, np.float64).clip(max=1 - 1e-12))
    survived_so_far = np.exp(futures.sum_of_earlier_steps(log_survival))
    return hazards * survived_so_far[:, None]


def _risk_outcomes(
    futures: SampledFutures, follow_up: _FollowUp, times: TaskTimes, step_risk: np.ndarray, estimator: Estimator
) -> FutureOutcomes:
    """Return each future's estimate of the risk: the sum of its `step_risk`, plus the rest if it is prolonged."""
    event_risk = futures.sum_per_future(step_risk)
    no_event = 1 - event_risk if estimator == "reach" else ~follow_up.has_outcome
    prolonged_risk = follow_up.is_prolonged * no_event
    risk = event_risk + prolonged_risk

    event_hours = futures.sum_per_future(step_risk * follow_up.hours)
    prolonged_hours = prolonged_risk * (times.prolonged_at - times.now).clip(0) / HOUR
    return FutureOutcomes(
        value=risk,
        outcome_probability=risk,
        weighted_hours=event_hours + prolonged_hours,
        undecided_risk=follow_up.is_unfinished * no_event,
    )


class TaskAccumulator:
    """Collects one task's estimates for some histories, from shards of their finished futures."""

    def __init__(
        self, encoded: EncodedTask, histories: Histories, max_futures: int, estimator: Estimator, tokenizer: Tokenizer
    ) -> None:
        self.encoded = encoded
        self.estimator = estimator
        self.tokenizer = tokenizer
        self.times = TaskTimes.of(encoded, histories)
        self.classes = encoded.class_masks.shape[1]
        self.estimates = TaskEstimates.empty(len(histories), max_futures, self.classes)

    def add(self, futures: SampledFutures, probabilities: np.ndarray, history: np.ndarray, column: np.ndarray) -> None:
        """Add finished futures to `estimates`.

        `probabilities` is [steps, classes]: the model's probability of each outcome class at each step. For each
        future, `history` says which history it continues, and `column` which of that history's futures it is.
        """
        task = self.encoded.task
        times = self.times[history]
        follow_up = _follow_up(self.encoded, futures, times)
        if task.answer == "number":
            outcomes = _number_outcomes(task.measure, futures, follow_up, times, self.tokenizer)
        else:
            contributions = _step_contributions(self.encoded, futures, follow_up, probabilities, self.estimator)
            outcomes = _risk_outcomes(futures, follow_up, times, contributions.sum(1), self.estimator)
            history_of_step = history[futures.owners[follow_up.at_risk]]
            np.add.at(self.estimates.class_probabilities, history_of_step, contributions[follow_up.at_risk])
        self.estimates.add(history, column, outcomes)
