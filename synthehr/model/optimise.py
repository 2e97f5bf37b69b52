"""The one optimisation loop: Muon on the hidden matrices, AdamW on the rest, within a budget of steps and time."""

import json
import logging
import math
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from safetensors import safe_open
from safetensors.torch import save
from torch import Tensor, nn

from synthehr.errors import InputError
from synthehr.model.device import all_reduce_max, rank
from synthehr.model.finite import all_finite
from synthehr.progress import track
from synthehr.storage import atomic_file

log = logging.getLogger(__name__)

_WARM_UP, _COOL_DOWN = 0.02, 0.7  # shares of the budget
_SECONDS_BETWEEN_SAVES = 20
_PATIENCE = 3  # checks without a better checkpoint, before training stops


@dataclass(frozen=True)
class TrainConfig:
    steps: int
    seconds: float = float("inf")
    checks: int = 12
    learning_rate: float = 0.008
    weight_decay: float = 0.1
    embedding_weight_decay: float = 0.01
    seed: int = 0


class ValidationScore(NamedTuple):
    loss: float  # on patients that the model is not trained on
    memorising: bool = False  # such a checkpoint is never kept, and ends the training


@dataclass
class TrainResult:
    steps: int = 0
    seconds: float = 0.0
    checks: int = 0
    best_check: int = 0
    best_loss: float | None = None
    stopped_early: bool = False


def _optimisers(model: nn.Module, budget: TrainConfig) -> list[torch.optim.Optimizer]:
    # Output layers have a bias, and thin matrices gain nothing from Muon.
    linears: list[nn.Linear] = [layer for layer in model.modules() if isinstance(layer, nn.Linear)]
    hidden = {layer.weight for layer in linears if min(layer.weight.shape) >= 32 and layer.bias is None}
    parameters = [p for p in model.parameters() if p.requires_grad]
    outputs = {p for layer in model.modules() if isinstance(layer, nn.Linear | nn.RNNBase) for p in layer.parameters()}
    groups = [
        {
            "params": [p for p in parameters if p not in outputs],
            "lr": 2 * budget.learning_rate,
            "weight_decay": budget.embedding_weight_decay,
        },
        {"params": [p for p in parameters if p in outputs and p not in hidden], "lr": budget.learning_rate / 2},
    ]
    optimisers: list[torch.optim.Optimizer] = [
        torch.optim.AdamW(groups, betas=(0.9, 0.98), weight_decay=budget.weight_decay / 10, fused=True)
    ]
    if matrices := [p for p in parameters if p in hidden]:
        optimisers.append(torch.optim.Muon(matrices, budget.learning_rate, budget.weight_decay))
    return optimisers


class _Training:
    """Everything that a resumed training needs."""

    def __init__(self, model: nn.Module, budget: TrainConfig) -> None:
        self.weights: list[Tensor] = [p.data for p in model.parameters()]
        self.average, self.best = ([weight.clone() for weight in self.weights] for _ in range(2))
        self.optimisers = _optimisers(model, budget)
        self.rates = [(group, group["lr"]) for optimiser in self.optimisers for group in optimiser.param_groups]
        self.fitted = TrainResult()

    def step(self, done: float) -> None:
        for group, rate in self.rates:
            group["lr"] = rate * min(done / _WARM_UP + 0.02, 1, (1 - done) / _COOL_DOWN + 0.01)
        for optimiser in self.optimisers:
            optimiser.step()
            optimiser.zero_grad()
        self.fitted.steps += 1
        # Checkpoints are a running average of the weights, so one from mid-schedule is as good as a cooled one.
        torch._foreach_lerp_(self.average, self.weights, min(1, 20 / self.fitted.steps))

    def has_diverged(self) -> bool:
        """Say whether a weight is NaN or infinite. No later step can mend that."""
        return not all_finite([*self.weights, *self.average])

    def check(self, validate: Callable[[], ValidationScore]) -> ValidationScore:
        """Score the averaged weights, and keep them if they are the best so far."""
        current = [weight.clone() for weight in self.weights]
        torch._foreach_copy_(self.weights, self.average)
        score, fitted = validate(), self.fitted
        torch._foreach_copy_(self.weights, current)
        fitted.checks += 1
        better = fitted.best_loss is None or (score.loss <= fitted.best_loss and not score.memorising)
        if better and math.isfinite(score.loss):
            fitted.best_loss, fitted.best_check = score.loss, fitted.checks
            torch._foreach_copy_(self.best, self.average)
        return score

    def _sets(self) -> dict[str, Tensor]:
        sets = {"weights": self.weights, "average": self.average, "best": self.best}
        return {f"{name}.{index}": tensor for name, tensors in sets.items() for index, tensor in enumerate(tensors)}

    def save(self, path: Path) -> None:
        tensors = self._sets()
        for number, optimiser in enumerate(self.optimisers):
            for index, state in optimiser.state_dict()["state"].items():
                tensors |= {f"optimiser{number}.{index}.{name}": tensor for name, tensor in state.items()}
        with atomic_file(path) as partial:
            partial.write_bytes(save(tensors, {"fitted": json.dumps(asdict(self.fitted))}))

    def load(self, path: Path) -> None:
        with safe_open(path, "pt") as file:
            self.fitted = TrainResult(**json.loads(file.metadata()["fitted"]))
            for name, tensor in self._sets().items():
                tensor.copy_(file.get_tensor(name))
            for number, optimiser in enumerate(self.optimisers):
                saved = optimiser.state_dict()
                for key in filter(lambda key, own=f"optimiser{number}.": key.startswith(own), file.keys()):  # type: ignore
                    _, index, name = key.split(".")
                    saved["state"].setdefault(int(index), {})[name] = file.get_tensor(key)
                optimiser.load_state_dict(saved)
        groups = (group for optimiser in self.optimisers for group in optimiser.param_groups)
        self.rates = [(group, rate) for group, (_, rate) in zip(groups, self.rates, strict=True)]


def seconds_per_step(model: nn.Module, backward: Callable[[], object]) -> float:
    """Time a few steps of training, which change the model."""
    training = _Training(model, TrainConfig(steps=1))
    times = []
    for _ in range(4):
        began = time.monotonic()
        backward()
        training.step(0)
        training.has_diverged()  # waits for a GPU
        times.append(time.monotonic() - began)
    return float(np.median(times[1:]))


def fit(
    model: nn.Module,
    backward: Callable[[np.random.Generator], object],
    validate: Callable[[], ValidationScore],
    budget: TrainConfig,
    checkpoint: Path | None = None,
) -> TrainResult:
    """Train `model` and leave the best checkpoint in it.

    `backward` sets the gradients from one batch. The schedule follows whichever runs out first, steps or time.
    Training resumes from `checkpoint` if that file exists. Only finite weights with a finite loss can be the best;
    if there are none, this raises an InputError.
    """
    training = _Training(model, budget)
    if checkpoint and checkpoint.exists():
        training.load(checkpoint)
    fitted, note = training.fitted, ""
    began, saved_at, reserve = time.monotonic() - fitted.seconds, fitted.seconds, 0.0
    with track("Training", 1) as update:
        done = max(fitted.steps / budget.steps, fitted.seconds / budget.seconds)
        while True:
            model.train()
            backward(np.random.default_rng([budget.seed, fitted.steps, rank()]))
            nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
            training.step(min(done, 1))
            fitted.seconds = time.monotonic() - began
            done = all_reduce_max(max(fitted.steps / budget.steps, (fitted.seconds + reserve) / budget.seconds))
            update(min(done, 1), note)
            if done >= 1 or done * budget.checks >= fitted.checks + 1:
                if all_reduce_max(training.has_diverged()):
                    break
                model.eval()
                score = training.check(validate)
                reserve, note = (
                    1.5 * (time.monotonic() - began - fitted.seconds),
                    f"loss {score.loss:.3f}" if score.loss else "",
                )
                stalled = score.memorising or fitted.checks - fitted.best_check >= _PATIENCE
                fitted.stopped_early = bool(all_reduce_max(stalled and done < 1))
                if done >= 1 or fitted.stopped_early:
                    break
            if (
                checkpoint
                and rank() == 0
                and fitted.seconds - saved_at > min(_SECONDS_BETWEEN_SAVES, budget.seconds / 8)
                and not training.has_diverged()
            ):
                training.save(checkpoint)
                saved_at = fitted.seconds
    if fitted.best_loss is None or not all_finite(training.best):
        raise InputError(
            "Training diverged: its loss or its weights were NaN or infinite at every check, so no model was saved. "
            "Try another --seed; a generator needs a new --run folder for that."
        )
    if training.has_diverged():
        log.warning(f"Training diverged {min(done, 1):.0%} of the way through; the best earlier checkpoint is kept.")
    torch._foreach_copy_(training.weights, training.best)
    fitted.seconds = time.monotonic() - began
    return fitted
