"""Fit a generator by DP-SGD: one gradient a person, from a few windows of that person's timelines."""

import copy
import logging
import math
import time
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save
from torch import Tensor
from torch.utils._pytree import tree_map

from synthehr.generate.train.dp.loss import PersonLoss
from synthehr.generate.train.model_size import config_of_size
from synthehr.model.corpus import Corpus, build_corpus
from synthehr.model.generator import Generator
from synthehr.model.optimise import TrainConfig, TrainResult, ValidationScore, fit, seconds_per_step
from synthehr.model.transformer import ModelConfig
from synthehr.model.windows import Windows, read_windows, tile_timelines
from synthehr.privacy.accounting import SampledGaussian, secret_rng
from synthehr.privacy.clipping import DPGradients, clip_factors
from synthehr.storage import atomic_file
from synthehr.timeline.tokens import RECORD, STEP, Timelines
from synthehr.timeline.vocab_arrays import END, START

log = logging.getLogger(__name__)

FEWEST_WINDOWS, MOST_WINDOWS = 3, 8  # a person
CLIP = 1.0  # far below any gradient's norm, so every person counts the same
_HIDDEN_SHARE = 0.1
_MOST_EPOCHS, _STEPS = 100, (10, 3_000)
# The share of the time that the plan fills. Every planned step is taken, so the rest is room for real people to be
# slower than made-up ones; more would learn more, and overrun more often.
_PLANNED_SHARE = 0.8
_FLOATS_AT_ONCE = {"cpu": 2**22, "cuda": 2**28}


def private_shape(people: int, device: torch.device) -> ModelConfig:
    """Noise grows with the number of weights, so a private model is as small as can be unless people abound."""
    size = int(np.clip(1 + math.log(people / 20_000, 4), 1, 6 if device.type == "cuda" else 2))
    return replace(config_of_size(size), context=32 * min(size, 2), dropout=0.0)


class People:
    """Each person's windows. `person` has an id for each timeline of the corpus."""

    def __init__(self, model: Generator, corpus: Corpus, person: np.ndarray, windows: int) -> None:
        self.model, self.corpus, self.windows, self.rng = model, corpus, windows, secret_rng()
        _, number, self.counts = np.unique(person, return_inverse=True, return_counts=True)
        self.timelines, self.firsts = np.argsort(number, kind="stable"), np.cumsum(self.counts) - self.counts

    def __len__(self) -> int:
        return len(self.counts)

    def read(self, people: np.ndarray) -> tuple[Windows, Tensor]:
        """Return [people, windows, ...] from one timeline of each: its first window, its last, and some between.

        The weights make those between stand for all that are.
        """
        rng, size, between = self.rng, self.model.config.context, self.windows - 2
        timelines = self.timelines[self.firsts[people] + rng.integers(self.counts[people])]
        starts, stops, owner = tile_timelines(self.corpus, timelines, size)
        tiles = np.bincount(owner)[:, None]
        inner = (tiles - 2).clip(min=0)
        spread = 1 + (np.arange(between) + rng.random((len(people), 1))) / between * inner
        nth = np.hstack([0 * tiles, tiles - 1, spread.astype(int)]).clip(max=tiles - 1)
        weights = np.hstack([tiles > 0, tiles > 1, np.tile(inner / between, between)])
        weights /= np.sqrt((weights**2).mean(1, keepdims=True))
        weights[:, 0] = weights[:, 0].clip(min=1)  # the header is worth learning, however long the record
        chosen = (np.cumsum(tiles)[:, None] - tiles + nth).ravel()
        hide = (rng.random(len(people)) < _HIDDEN_SHARE).repeat(self.windows)
        windows = read_windows(self.corpus, starts[chosen], stops[chosen], hide, self.model.vocab, self.model.device)
        by_person = tree_map(lambda tensor: tensor.unflatten(0, (len(people), self.windows)), windows)
        return by_person, torch.as_tensor(weights, dtype=torch.float32, device=self.model.device)


def clipped_together(loss: PersonLoss, windows: Windows, weights: Tensor, clip: float) -> list[Tensor]:
    """Do what `dp.clipped_sum` does, for all the people at once."""
    parameters = {name: parameter.detach() for name, parameter in loss.named_parameters()}
    gradient = torch.func.grad(lambda own, *inputs: torch.func.functional_call(loss, own, inputs))
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "There is a performance drop")  # about a few small in-place operations
        each = torch.vmap(gradient, (None, 0, 0), randomness="different")(parameters, windows, weights).values()
    factors = clip_factors(torch.stack([part.flatten(1).norm(dim=1) for part in each]).norm(dim=0), clip)
    kept = slice(None) if factors.all() else factors > 0  # zero times NaN would spoil everyone's sum
    return [torch.tensordot(factors[kept], part[kept], 1) for part in each]


def _at_once(loss: PersonLoss, people: People) -> int:
    model = loss.model
    floats = sum(map(torch.numel, model.parameters())) + people.windows * model.config.context * model.vocab.codes
    return max(1, _FLOATS_AT_ONCE[model.device.type] // floats)


def sum_of(loss: PersonLoss, people: People, sampled: np.ndarray, clip: float) -> Sequence[Tensor]:
    totals, size = [torch.zeros_like(parameter) for parameter in loss.parameters()], _at_once(loss, people)
    for first in range(0, len(sampled), size):
        torch._foreach_add_(totals, clipped_together(loss, *people.read(sampled[first : first + size]), clip))
    return totals


def _seconds_a_person(loss: PersonLoss, windows: int) -> float:
    """Time made-up people, so that the schedule owes nothing to the real ones."""
    model = loss.model
    steps, records = np.zeros(windows * model.config.context, STEP), np.zeros(1, RECORD)
    steps["code"], records["steps"], records["length"] = model.vocab.first_event, len(steps), len(steps)
    steps["code"][0], steps["gap"][0] = START, END
    people = People(model, build_corpus(Timelines(steps, records), model.vocab), np.zeros(1), windows)
    sampled, times = np.zeros(_at_once(loss, people), int), []
    for _ in range(6):
        began = time.monotonic()
        float(sum_of(loss, people, sampled, CLIP)[0].sum())  # waits for a GPU
        times.append(time.monotonic() - began)
    return float(np.median(times[1:])) / len(sampled)


def _seconds_an_empty_step(loss: PersonLoss) -> float:
    """Time the part of a step that no person adds to: drawing the noise, and updating the weights."""
    model = copy.deepcopy(loss.model)
    zeros = [torch.zeros_like(parameter) for parameter in model.parameters()]
    mechanism = SampledGaussian(noise=1.0, steps=_STEPS[1])
    return seconds_per_step(model, DPGradients(list(model.parameters()), lambda *_: zeros, 0, mechanism, batch=1))


def schedule(loss: PersonLoss, windows: int, people: int, minutes: float) -> tuple[float, int]:
    """Return the sampling rate and the number of steps that fit in the time. `people` is a noisy count."""
    seconds = _PLANNED_SHARE * 60 * minutes
    a_person = _seconds_a_person(loss, windows)
    a_step = _seconds_an_empty_step(loss)
    most = _MOST_EPOCHS * people  # gradients
    wanted = 1.3 * math.sqrt(min(seconds / a_person, most))
    steps = int(np.clip(min(wanted, seconds / 2 / a_step), *_STEPS))  # at least half the time goes to the people
    gradients = min((seconds - steps * a_step) / a_person, most)
    return min(max(gradients / steps, 1) / people, 1), steps


@dataclass(frozen=True)
class Plan:
    mechanism: SampledGaussian
    windows: int  # a person
    people: int  # a noisy count


def pretrain_privately(
    loss: PersonLoss, train: Corpus, person: np.ndarray, plan: Plan, minutes: float, reference: Path, checkpoint: Path
) -> TrainResult:
    """Take every step of the plan, even if that takes longer than `minutes`, and keep the last checkpoint.

    How long a step takes depends on whose records it reads, and ε does not cover that. So the clock sets neither the
    learning rate, nor the step of any checkpoint, nor the end. An early checkpoint is saved at `reference`, for the
    audit's attack on the weights.
    """
    model, mechanism = loss.model, plan.mechanism
    people = People(model, train, person, plan.windows)

    def unscored() -> ValidationScore:
        if not reference.exists():
            with atomic_file(reference) as file:
                file.write_bytes(save(model.state_dict()))
        return ValidationScore(0.0)

    batch = mechanism.rate * plan.people
    backward = DPGradients(list(loss.parameters()), partial(sum_of, loss, people), len(people), mechanism, batch, CLIP)
    fitted = fit(model, backward, unscored, TrainConfig(mechanism.steps), checkpoint)
    if (late := fitted.seconds - 60 * minutes) >= 1:
        log.warning(f"Training took {late:.0f} s longer than planned: under --epsilon, every planned step is taken.")
    return replace(fitted, best_loss=None)
