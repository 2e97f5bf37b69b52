"""Answer tasks by sampling futures of a history (ETHOS; Renc et al., 2024).

With h the outcome's chance at each step of a future (Solo et al., 2026), that future's estimate of the risk is

    count   1 if the outcome came
    scope   the sum of h, until the outcome comes
    reach   1 - prod(1 - h), along a future in which the outcome is forbidden

All three have the same mean. `reach` varies least, but its futures serve one task only.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Literal, get_args

import numpy as np
import torch

from synthehr.conventions import DAY, HOUR
from synthehr.errors import InputError
from synthehr.generate.checkpoint import Checkpoint
from synthehr.generate.sample.draws import KEY_STRIDE, splitmix64
from synthehr.generate.sample.engine import Continuations, Prompts, sample
from synthehr.generate.sample.rows import CAPPED, ENDED, PAST_HORIZON
from synthehr.generate.sample.step import SamplingParams
from synthehr.predict.encoded_task import EncodedTask
from synthehr.predict.estimates import Drawn, near
from synthehr.predict.history import Histories
from synthehr.timeline.tokenizer import Tokenizer
from synthehr.timeline.vocab_arrays import NO_BIN

Estimator = Literal["auto", "count", "scope", "reach"]
MOST_FUTURES = 10_000
_NEVER = 2**40  # on any clock


@dataclass(frozen=True)
class SimulationConfig:
    futures: int = 20
    estimator: Estimator = "auto"  # reach for a single task, scope for several
    threshold: float | None = None  # keep doubling the futures of a risk whose interval contains this
    max_futures: int = 160
    max_events: int = 10_000  # in one future, which is then unfinished
    seed: int = 0

    def __post_init__(self) -> None:
        if self.estimator not in get_args(Estimator):
            raise InputError(f"--estimator must be one of {', '.join(get_args(Estimator))}, not `{self.estimator}`.")
        if not (1 <= self.futures <= MOST_FUTURES and 1 <= self.max_futures <= MOST_FUTURES):
            raise InputError(f"--futures and --max-futures must be between 1 and {MOST_FUTURES:,}.")
        if self.threshold is not None and not 0 < self.threshold < 1:
            raise InputError("--threshold must be a risk between 0 and 1.")
        if self.max_events < 1:
            raise InputError("--max-events must be at least 1.")

    def estimator_for(self, questions: Sequence[EncodedTask]) -> Estimator:
        alone = len(questions) == 1 and questions[0].task.answer != "number"
        if self.estimator == "reach" and not alone:
            raise InputError("--estimator reach forbids the outcome, so it serves one probability or class at a time.")
        return ("reach" if alone else "scope") if self.estimator == "auto" else self.estimator


def keys_of(seed: int, *columns: np.ndarray) -> np.ndarray:
    """Give each row its own stream of random numbers, which only the seed and these integers decide."""
    keys = splitmix64(torch.tensor(seed + 1))
    for column in columns:
        keys = splitmix64(keys + torch.tensor(column))
    return keys.numpy()


def _seconds(span: timedelta | None) -> int:
    return _NEVER if span is None else int(span.total_seconds())


@dataclass(frozen=True)
class _Clocks:
    """One task's times for each history."""

    now: np.ndarray
    start: np.ndarray
    horizon: np.ndarray
    limit: np.ndarray  # of `longer_than`

    @classmethod
    def of(cls, question: EncodedTask, histories: Histories) -> "_Clocks":
        task, now = question.task, histories.now
        start = histories.clock(start_column(question))
        return cls(now, start, now + _seconds(task.within), start + _seconds(task.longer_than))


def start_column(question: EncodedTask) -> str:
    """Name the column of `Histories.at` that holds a task's start times."""
    return f"start of {question.task.name}"


def _before(amounts: np.ndarray, shard: Continuations) -> np.ndarray:
    """Return, for each step, the sum of `amounts` over the earlier steps of its future."""
    running = np.concatenate([[0], np.cumsum(amounts, dtype=np.float64)])
    return running[:-1] - np.repeat(running[shard.timelines.offsets[:-1]], shard.timelines.records["steps"])


def _judge(
    question: EncodedTask,
    shard: Continuations,
    chances: np.ndarray,
    clocks: _Clocks,
    estimator: Estimator,
    tokenizer: Tokenizer,
    drawn: Drawn,
    place: tuple[np.ndarray, np.ndarray],
) -> None:
    """Apply the definition in `labels.true_labels` to futures, and write each one's estimate at its `place`."""
    task, steps, owner, row = question.task, shard.timelines.steps, shard.timelines.owners, place[0]
    code, clock, count = steps["code"], steps["clock"], len(row)

    def first(among: np.ndarray) -> np.ndarray:
        times = np.full(count, 2 * _NEVER)
        np.minimum.at(times, owner[among], clock[among])
        return times

    def total(amounts: np.ndarray) -> np.ndarray:
        return np.bincount(owner, amounts, count)

    stop, barred, limit = first(question.stop[code]), first(question.unless[code]), clocks.limit[row]
    end = np.minimum(stop, clocks.horizon[row])
    counts = (clock <= np.minimum(end, limit)[owner]) & (clock < barred[owner])
    hit = question.outcome[code] & counts
    if task.answer == "number" and task.measure == "value":
        hit &= steps["bin"] != NO_BIN
    counts &= _before(hit, shard) == 0
    last = np.where(shard.status == PAST_HORIZON, 2 * _NEVER, -_NEVER)
    np.maximum.at(last, owner, clock)
    outlasts = (limit < np.minimum(end, last)) & bool(task.longer_than)
    settled = (total(hit) > 0) | outlasts | (last >= end) | (barred <= last) & (barred < _NEVER)
    unfinished = ~settled & ((shard.status == CAPPED) | (shard.status == ENDED) & (task.within is None))
    hours = (clock - clocks.now[row][owner]) / HOUR

    if task.answer == "number":
        found = np.flatnonzero(hit & counts)
        numbers = np.full(count, np.nan)
        if task.measure == "days":
            numbers[owner[found]] = (clock[found] - clocks.start[row][owner[found]]) / DAY
        else:
            numbers[owner[found]] = tokenizer.values.draw(steps["bin"][found], np.full(len(found), 0.5))
        drawn.put(place, numbers, total(hit & counts), total(hit * counts * hours), unfinished)
        return

    masses = (question.answers[code] if estimator == "count" else chances) * counts[:, None]
    if estimator == "reach":
        masses = masses * np.exp(_before(np.log1p(-masses.sum(1, np.float64).clip(max=1 - 1e-12)), shard))[:, None]
    mass = masses.sum(1)
    risk = total(mass)
    spared = 1 - risk if estimator == "reach" else total(hit) == 0
    lasting = outlasts * spared
    timed = total(mass * hours) + lasting * (limit - clocks.now[row]).clip(0) / HOUR
    drawn.put(place, risk + lasting, risk + lasting, timed, unfinished * spared)
    np.add.at(drawn.classes, row[owner[counts]], masses[counts])


def _rules(
    questions: Sequence[EncodedTask], estimator: Estimator, simulation: SimulationConfig, bare: np.ndarray
) -> SamplingParams:
    """A future runs until an instant that settles every task."""
    settles = [
        q.stop | q.unless | q.outcome & ~(bare & (q.task.answer == "number" and q.task.measure == "value"))
        for q in questions
    ]
    return SamplingParams(
        max_steps=simulation.max_events,
        stop_after_timestamp=np.logical_and.reduce(settles),
        avoid=questions[0].outcome if estimator == "reach" else None,
        watch=None if estimator == "count" else np.hstack([q.answers for q in questions]),
        exact=True,
        keyed=True,
    )


def simulate(
    trained: Checkpoint,
    questions: Sequence[EncodedTask],
    histories: Histories,
    keys: np.ndarray,
    simulation: SimulationConfig,
    estimator: Estimator,
    tick: Callable[[float], object] = lambda rows: None,
) -> list[Drawn]:
    """Score every question from the same futures. Histories with equal `keys` get the same random numbers."""
    most = max(simulation.futures, simulation.max_futures if simulation.threshold else 0)
    results = [Drawn.empty(len(histories), most, question.answers.shape[1]) for question in questions]
    clocks = [_Clocks.of(question, histories) for question in questions]
    horizon = np.max([np.minimum(own.horizon, own.limit) for own in clocks], 0)
    rules = _rules(questions, estimator, simulation, trained.model.vocab.may_lack_value)
    columns = np.cumsum([result.classes.shape[1] for result in results])[:-1]
    risks = [result for q, result in zip(questions, results, strict=True) if q.task.answer == "probability"]

    rows, done = np.argsort(histories.timelines.records["steps"], kind="stable"), 0  # like lengths are read together
    while len(rows) and (copies := min(done or simulation.futures, most - done)):
        prompts = Prompts(
            histories.timelines[rows],
            copies=copies,
            drop_controls=True,
            after=histories.now[rows],
            horizon=horizon[rows],
            keys=keys[rows] + done * KEY_STRIDE,
        )
        progress = (lambda finished: None) if done else (lambda finished: tick(finished / simulation.futures))
        for shard in sample(trained.model, [prompts], rules, simulation.seed, on_progress=progress):
            prompt, copy = np.divmod(shard.timelines.records["id"], copies)
            chances = np.split(shard.chances, columns, axis=1)
            for question, own, times, drawn in zip(questions, chances, clocks, results, strict=True):
                _judge(question, shard, own, times, estimator, trained.tokenizer, drawn, (rows[prompt], done + copy))
        done += copies
        rows = rows[near(risks, simulation.threshold, len(histories))[rows]]
    return results
