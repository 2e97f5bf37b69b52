"""Answer tasks by sampling futures of each history from the generator (ETHOS; Renc et al., 2024)."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import get_args

import numpy as np
import torch

from synthehr.errors import InputError
from synthehr.generate.checkpoint import Checkpoint
from synthehr.generate.sample.draws import KEY_STRIDE, splitmix64
from synthehr.generate.sample.engine import Prompts, sample
from synthehr.generate.sample.params import SamplingParams
from synthehr.predict.encoded_task import EncodedTask
from synthehr.predict.estimates import TaskEstimates, interval_contains
from synthehr.predict.estimators import Estimator, SampledFutures, TaskAccumulator
from synthehr.predict.history import Histories

MAX_FUTURES = 10_000  # for one history


@dataclass(frozen=True)
class SimulationConfig:
    """How many futures to sample for each history, and how to turn them into a risk."""

    futures: int = 20
    estimator: Estimator = "auto"  # reach for a single task, scope for several; see estimators.py
    threshold: float | None = None  # keep doubling the futures of a risk whose interval contains this
    max_futures: int = 160  # where that doubling stops
    max_events: int = 10_000  # in one future, which is then unfinished
    seed: int = 0

    def __post_init__(self) -> None:
        if self.estimator not in get_args(Estimator):
            raise InputError(f"--estimator must be one of {', '.join(get_args(Estimator))}, not `{self.estimator}`.")
        if not (1 <= self.futures <= MAX_FUTURES and 1 <= self.max_futures <= MAX_FUTURES):
            raise InputError(f"--futures and --max-futures must be between 1 and {MAX_FUTURES:,}.")
        if self.threshold is not None and not 0 < self.threshold < 1:
            raise InputError("--threshold must be a risk between 0 and 1.")
        if self.max_events < 1:
            raise InputError("--max-events must be at least 1.")

    def estimator_for(self, tasks: Sequence[EncodedTask]) -> Estimator:
        """Return the estimator for tasks that share their futures, resolving `auto`."""
        can_forbid_outcome = len(tasks) == 1 and tasks[0].task.answer != "number"
        if self.estimator == "auto":
            return "reach" if can_forbid_outcome else "scope"
        if self.estimator == "reach" and not can_forbid_outcome:
            raise InputError("--estimator reach forbids the outcome, so it serves one probability or class at a time.")
        return self.estimator


def random_keys(seed: int, *columns: np.ndarray) -> np.ndarray:
    """Hash the seed and each row's integers in `columns` into the key of that row's own stream of random numbers."""
    keys = splitmix64(torch.tensor(seed + 1))
    for column in columns:
        keys = splitmix64(keys + torch.tensor(column))
    return keys.numpy()


def _deciding_codes(encoded: EncodedTask, may_lack_value: np.ndarray) -> np.ndarray:
    """Return a [codes] mask of the codes whose event always decides the task."""
    outcome = encoded.outcome
    if encoded.task.predicts_value:
        outcome = outcome & ~may_lack_value
    return encoded.stop | encoded.unless | outcome


def _sampling_params(
    tasks: Sequence[EncodedTask], estimator: Estimator, max_events: int, may_lack_value: np.ndarray
) -> SamplingParams:
    """Tell the sampler to end a future at an instant that decides every task, and to report what the estimator needs.

    Sampling is keyed and in float32, so that a future does not depend on the others in its batch.
    """
    return SamplingParams(
        max_steps=max_events,
        stop_after_timestamp=np.logical_and.reduce([_deciding_codes(encoded, may_lack_value) for encoded in tasks]),
        avoid=tasks[0].outcome if estimator == "reach" else None,
        watch=None if estimator == "count" else np.hstack([encoded.class_masks for encoded in tasks]),
        exact=True,
        keyed=True,
    )


def _needs_more_futures(accumulators: Sequence[TaskAccumulator], threshold: float | None) -> np.ndarray:
    """Mark the histories for which some task's risk could still lie on either side of the threshold."""
    unsure = np.zeros(len(accumulators[0].estimates.values), bool)
    for accumulator in accumulators:
        if threshold and accumulator.encoded.task.answer == "probability":
            unsure |= interval_contains(accumulator.estimates, threshold)
    return unsure


def simulate(
    checkpoint: Checkpoint,
    tasks: Sequence[EncodedTask],
    histories: Histories,
    keys: np.ndarray,
    simulation: SimulationConfig,
    estimator: Estimator,
    on_progress: Callable[[float], object] = lambda histories_done: None,
) -> list[TaskEstimates]:
    """Sample futures of each history, and estimate every task from the same ones.

    The first round samples `simulation.futures` for each history. With a threshold, each further round doubles the
    futures of the histories whose risk is still too close to call. Histories with equal `keys` get the same random
    numbers. `histories.at` must have each task's `start_column`.
    """
    max_futures = max(simulation.futures, simulation.max_futures) if simulation.threshold else simulation.futures
    accumulators = [TaskAccumulator(task, histories, max_futures, estimator, checkpoint.tokenizer) for task in tasks]
    horizon = np.max([np.minimum(each.times.horizon, each.times.prolonged_at) for each in accumulators], 0)
    params = _sampling_params(tasks, estimator, simulation.max_events, checkpoint.model.vocab.may_lack_value)
    task_boundaries = np.cumsum([each.classes for each in accumulators])[:-1]  # among the watched classes

    pending = np.argsort(histories.timelines.records["steps"], kind="stable")  # so that like lengths are read together
    sampled = 0  # futures so far, for each pending history

    def report_first_round(futures_done: float) -> None:
        if sampled == 0:
            on_progress(futures_done / simulation.futures)

    while len(pending) and sampled < max_futures:
        copies = min(sampled or simulation.futures, max_futures - sampled)
        prompts = Prompts(
            histories.timelines[pending],
            copies=copies,
            drop_controls=True,
            after=histories.now[pending],
            horizon=horizon[pending],
            keys=keys[pending] + sampled * KEY_STRIDE,
        )
        for shard in sample(checkpoint.model, [prompts], params, simulation.seed, on_progress=report_first_round):
            futures = SampledFutures(shard)
            prompt, copy = np.divmod(shard.timelines.records["id"], copies)
            probabilities_by_task = np.split(shard.chances, task_boundaries, axis=1)
            for accumulator, probabilities in zip(accumulators, probabilities_by_task, strict=True):
                accumulator.add(futures, probabilities, history=pending[prompt], column=sampled + copy)
        sampled += copies
        pending = pending[_needs_more_futures(accumulators, simulation.threshold)[pending]]
    return [accumulator.estimates for accumulator in accumulators]
