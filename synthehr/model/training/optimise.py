"""The one optimisation loop: Muon on the hidden matrices and AdamW on the rest, by the plan of `schedule`.

The loop keeps a running average of the weights. At each of a few checks it validates that average, and it ends with
the best one.
"""

import json
import logging
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from safetensors import safe_open
from safetensors.torch import save
from torch import Tensor, nn

from synthehr.errors import InputError
from synthehr.model.device import all_reduce_max, rank
from synthehr.model.finite import all_finite
from synthehr.model.rare.vectors import ShortVectors
from synthehr.model.training.muon import Muon
from synthehr.model.training.schedule import (
    TrainConfig,
    TrainResult,
    budget_used,
    has_levelled_off,
    is_check_due,
    learning_rate_factor,
    planned_steps,
)
from synthehr.progress import track
from synthehr.storage import atomic_file
from synthehr.torch_internals import lerp_each_

log = logging.getLogger(__name__)

_MAX_GRADIENT_NORM = 1.0
_MIN_MUON_SIDE = 32  # a thinner matrix gains nothing from Muon
# Adam takes a full step for any gradient, however seldom it comes, so a rare code would memorise its few patients.
# For gradients below this epsilon the steps are proportional instead, and weight decay then shrinks the rarest most.
_SHORT_VECTOR_EPSILON = 5e-4
_AVERAGING_SPEED = 20  # step n has a weight of this over n in the average; more follows the weights, and their noise
_PATIENCE = 3  # checks without better weights, before training stops
_CHECK_TIME_MARGIN = 1.5  # the time kept back for the last check, as a multiple of what the latest one took
_SECONDS_BETWEEN_SAVES = 20
_MIN_SAVES = 8  # a short training saves more often, so that it can resume too
_TIMED_STEPS = 3

_RESULT_KEY = "fitted"  # of the TrainResult, in a checkpoint's metadata


class ValidationScore(NamedTuple):
    """What one check finds."""

    loss: float  # on patients that the model is not trained on
    memorising: bool = False  # ends the training, and these weights never replace earlier ones


def fit(
    model: nn.Module,
    backward: Callable[[np.random.Generator], object],
    validate: Callable[[], ValidationScore],
    config: TrainConfig,
    checkpoint: Path | None = None,
) -> TrainResult:
    """Train `model`, and leave in it the averaged weights that scored best.

    `backward` sets the gradients from one batch, and `validate` scores the weights that are in the model. The schedule
    follows whichever runs out first, steps or time. Training saves its state at `checkpoint`, and resumes from that
    file if it exists. Only finite weights with a finite loss can be the best; if there are none, this raises an
    InputError.
    """
    training = _TrainingState(model, config)
    if checkpoint and checkpoint.exists():
        training.load(checkpoint)
    began = time.monotonic() - training.result.seconds

    progress = _run_steps(training, backward, validate, began, checkpoint)

    if training.result.best_loss is None or not all_finite(training.best):
        raise InputError(
            "Training diverged: its loss or its weights were NaN or infinite at every check, so no model was saved. "
            "Try another --seed; a generator needs a new --run folder for that."
        )
    if training.has_diverged():
        log.warning(f"Training diverged {progress:.0%} of the way through; the best earlier checkpoint is kept.")
    _copy_into(training.weights, training.best)
    training.result.seconds = time.monotonic() - began
    return training.result


def seconds_per_step(model: nn.Module, backward: Callable[[], object]) -> float:
    """Return the median time of a few steps of training, after one to warm up. The steps change the model."""
    training = _TrainingState(model, TrainConfig(steps=1))
    times = []
    for _ in range(1 + _TIMED_STEPS):
        began = time.monotonic()
        backward()
        training.step(progress=0)
        training.has_diverged()  # reading the weights makes a GPU finish its work
        times.append(time.monotonic() - began)
    return float(np.median(times[1:]))


def _run_steps(
    training: "_TrainingState",
    backward: Callable[[np.random.Generator], object],
    validate: Callable[[], ValidationScore],
    began: float,
    checkpoint: Path | None,
) -> float:
    """Take steps until the budget is spent, the weights diverge, or the checks say to stop.

    Returns the share of the budget that was used. `began` is the monotonic clock at which an unbroken training would
    have started. Every decision to check or to stop is agreed among the ranks, whose clocks differ.
    """
    model, config, result = training.model, training.config, training.result
    save_interval = min(_SECONDS_BETWEEN_SAVES, config.seconds / _MIN_SAVES)
    saved_at = result.seconds
    reserved_seconds = 0.0  # for the last check
    note = ""
    progress = budget_used(config, result, result.seconds)
    with track("Training", 1) as show_progress:
        while True:
            model.train()
            backward(np.random.default_rng([config.seed, result.steps, rank()]))
            nn.utils.clip_grad_norm_(model.parameters(), _MAX_GRADIENT_NORM, foreach=True)
            training.step(progress)
            result.seconds = time.monotonic() - began
            progress = all_reduce_max(budget_used(config, result, result.seconds + reserved_seconds))
            show_progress(progress, note)

            is_finished = progress >= 1
            if is_finished or is_check_due(config, result, progress):
                if all_reduce_max(training.has_diverged()):
                    return progress
                score = training.validate_average(validate)
                check_seconds = time.monotonic() - began - result.seconds
                result.check_seconds += check_seconds
                reserved_seconds = _CHECK_TIME_MARGIN * check_seconds
                note = f"loss {score.loss:.3f}" if score.loss else ""
                should_stop = score.memorising or result.checks - result.best_check >= _PATIENCE
                result.stopped_early = bool(all_reduce_max(should_stop and not is_finished))
                if is_finished and result.steps < planned_steps(config, result):
                    result.cut_short_at = math.floor(100 * result.steps / planned_steps(config, result)) / 100
                if is_finished or result.stopped_early:
                    return progress
                if config.until_plateau and not result.plateau_step and all_reduce_max(has_levelled_off(result.curve)):
                    result.plateau_step = result.steps

            is_save_due = result.seconds - saved_at > save_interval
            if checkpoint and rank() == 0 and is_save_due and not training.has_diverged():
                training.save(checkpoint)
                saved_at = result.seconds


def _build_optimisers(model: nn.Module, config: TrainConfig) -> list[torch.optim.Optimizer]:
    """Return AdamW, and Muon if the model has hidden matrices for it.

    A hidden matrix is the weight of a linear layer that is not thin and has no bias; output layers have one. AdamW
    takes the layers' other parameters at a lower learning rate, and embeddings at a higher one.
    """
    in_layers: set[Tensor] = set()
    hidden: set[Tensor] = set()
    short: set[Tensor] = set()
    for layer in model.modules():
        if isinstance(layer, ShortVectors):
            short.update(layer.parameters(recurse=False))
        if isinstance(layer, nn.Linear | nn.RNNBase):
            in_layers.update(layer.parameters())
        if isinstance(layer, nn.Linear) and layer.bias is None and min(layer.weight.shape) >= _MIN_MUON_SIDE:
            hidden.add(layer.weight)

    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    embeddings = [parameter for parameter in trained if parameter not in in_layers and parameter not in short]
    short_vectors = [parameter for parameter in trained if parameter in short]
    hidden_matrices = [parameter for parameter in trained if parameter in hidden]
    rest_of_layers = [parameter for parameter in trained if parameter in in_layers and parameter not in hidden]

    groups = [
        {"params": embeddings, "lr": 2 * config.learning_rate, "weight_decay": config.embedding_weight_decay},
        {"params": rest_of_layers, "lr": config.learning_rate / 2},
    ]
    if short_vectors:
        groups.append(groups[0] | {"params": short_vectors, "eps": _SHORT_VECTOR_EPSILON})
    optimisers: list[torch.optim.Optimizer] = [
        torch.optim.AdamW(groups, betas=(0.9, 0.98), weight_decay=config.weight_decay / 10, fused=True)
    ]
    if hidden_matrices:
        optimisers.append(Muon(hidden_matrices, config.learning_rate, config.weight_decay))
    return optimisers


def _copy_into(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    for target, source in zip(targets, sources, strict=True):
        target.copy_(source)


class _TrainingState:
    """Everything that a resumed training needs: three sets of weights, the optimisers, and the result so far."""

    def __init__(self, model: nn.Module, config: TrainConfig) -> None:
        self.model = model
        self.config = config
        self.weights: list[Tensor] = [parameter.data for parameter in model.parameters()]  # the model's own storage
        self.average = [weight.clone() for weight in self.weights]
        self.best = [weight.clone() for weight in self.weights]  # the average at the best check
        self.optimisers = _build_optimisers(model, config)
        self.peak_rates = [group["lr"] for group in self._parameter_groups()]
        self.result = TrainResult()

    def step(self, progress: float) -> None:
        """Update the weights from their gradients, at the learning rate for this share of the budget."""
        factor = learning_rate_factor(self.config, self.result, progress)
        for group, peak_rate in zip(self._parameter_groups(), self.peak_rates, strict=True):
            group["lr"] = peak_rate * factor
        for optimiser in self.optimisers:
            optimiser.step()
            optimiser.zero_grad()
        self.result.steps += 1
        self.result.examples += self.config.batch
        # Averaging does the work of a cool-down, so weights from mid-schedule are as good as cooled ones.
        lerp_each_(self.average, self.weights, min(1, _AVERAGING_SPEED / self.result.steps))

    def has_diverged(self) -> bool:
        """Say whether a weight is NaN or infinite. No later step can mend that."""
        return not all_finite([*self.weights, *self.average])

    def validate_average(self, validate: Callable[[], ValidationScore]) -> ValidationScore:
        """Score the averaged weights, by putting them in the model for a moment, and keep them if they are the best."""
        self.model.eval()
        current = [weight.clone() for weight in self.weights]
        _copy_into(self.weights, self.average)
        score = validate()
        _copy_into(self.weights, current)

        result = self.result
        result.checks += 1
        result.curve.append((result.steps, score.loss if math.isfinite(score.loss) else None))
        is_best = result.best_loss is None or (score.loss <= result.best_loss and not score.memorising)
        if is_best and math.isfinite(score.loss):
            result.best_loss = score.loss
            result.best_check = result.checks
            _copy_into(self.best, self.average)
        return score

    def save(self, path: Path) -> None:
        """Write one safetensors file. An optimiser's state has keys such as "optimiser0.3.exp_avg", for parameter 3."""
        tensors = self._weights_by_key()
        for number, optimiser in enumerate(self.optimisers):
            for index, state in optimiser.state_dict()["state"].items():
                tensors |= {f"optimiser{number}.{index}.{name}": tensor for name, tensor in state.items()}
        with atomic_file(path) as partial:
            partial.write_bytes(save(tensors, metadata={_RESULT_KEY: json.dumps(asdict(self.result))}))

    def load(self, path: Path) -> None:
        """Restore what `save` wrote, which includes the model's own weights."""
        with safe_open(path, "pt") as file:
            self.result = TrainResult(**json.loads(file.metadata()[_RESULT_KEY]))
            for key, weight in self._weights_by_key().items():
                weight.copy_(file.get_tensor(key))
            stored_keys = file.keys()
            for number, optimiser in enumerate(self.optimisers):
                state_dict = optimiser.state_dict()
                for key in stored_keys:
                    if key.startswith(f"optimiser{number}."):
                        _, index, name = key.split(".")
                        state_dict["state"].setdefault(int(index), {})[name] = file.get_tensor(key)
                optimiser.load_state_dict(state_dict)

    def _parameter_groups(self) -> list[dict[str, Any]]:
        """List the groups of all optimisers. Loading an optimiser's state replaces its groups, so none is kept."""
        return [group for optimiser in self.optimisers for group in optimiser.param_groups]

    def _weights_by_key(self) -> dict[str, Tensor]:
        """Return the three sets of weights under their keys in a checkpoint, such as "average.3" for parameter 3."""
        sets = {"weights": self.weights, "average": self.average, "best": self.best}
        return {f"{name}.{index}": weight for name, weights in sets.items() for index, weight in enumerate(weights)}
