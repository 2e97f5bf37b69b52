"""Train a generator by DP-SGD (Abadi et al., 2016), with one clipped gradient for each person."""

import logging
import warnings
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save
from torch import Tensor

from synthehr.generate.train.dp.loss import PersonLoss
from synthehr.generate.train.dp.person_windows import PersonWindows
from synthehr.generate.train.dp.plan import SGDPlan
from synthehr.model.corpus import Corpus
from synthehr.model.training.optimise import ValidationScore, fit
from synthehr.model.training.schedule import TrainConfig, TrainResult
from synthehr.model.windows import Windows
from synthehr.privacy.clipping import DPGradients, clip_and_sum
from synthehr.storage import atomic_file
from synthehr.torch_internals import add_each_

log = logging.getLogger(__name__)

CLIP_NORM = 1.0  # far below any gradient's norm, so every person counts the same
# Per-person gradients and logits held at once. More people at a time are faster, until memory or the cache runs out.
_MAX_FLOATS_AT_ONCE = {"cpu": 2**22, "cuda": 2**28}


def per_person_gradients(loss: PersonLoss, windows: Windows, weights: Tensor) -> list[Tensor]:
    """Return [people, *shape] gradients for each parameter, given [people, windows, ...] windows and their weights."""
    parameters = {name: parameter.detach() for name, parameter in loss.named_parameters()}

    def one_loss(parameters: dict[str, Tensor], own_windows: Windows, own_weights: Tensor) -> Tensor:
        return torch.func.functional_call(loss, parameters, (own_windows, own_weights))

    each_gradient = torch.vmap(torch.func.grad(one_loss), in_dims=(None, 0, 0), randomness="different")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "There is a performance drop")  # about a few small in-place operations
        return list(each_gradient(parameters, windows, weights).values())


def people_at_once(people: PersonWindows) -> int:
    """Return how many people's gradients are computed together."""
    model = people.model
    gradient_floats = sum(parameter.numel() for parameter in model.parameters())
    logit_floats = people.windows * model.config.context * model.vocab.clusters.count
    return max(1, _MAX_FLOATS_AT_ONCE[model.device.type] // (gradient_floats + logit_floats))


def sum_clipped_gradients(loss: PersonLoss, people: PersonWindows, sampled: np.ndarray, clip: float) -> list[Tensor]:
    """Return the sum of the `sampled` people's gradients, each clipped to an L2 norm of `clip`."""
    totals = [torch.zeros_like(parameter) for parameter in loss.parameters()]
    group_size = people_at_once(people)
    for first in range(0, len(sampled), group_size):
        windows, weights = people.draw(sampled[first : first + group_size])
        add_each_(totals, clip_and_sum(per_person_gradients(loss, windows, weights), clip))
    return totals


def train_by_dp_sgd(
    loss: PersonLoss,
    train: Corpus,
    person: np.ndarray,
    plan: SGDPlan,
    seconds: float,
    reference_file: Path,
    resume_file: Path,
) -> TrainResult:
    """Train `loss.model` for every planned step, even past `seconds`, and keep the final average of its weights.

    How long a step takes depends on whose records it reads, and ε does not cover that. So the clock sets neither the
    learning rate, nor the step of any check, nor the end. The weights at the first check are saved to
    `reference_file`, for the audit's attack on the weights.
    """
    model = loss.model
    people = PersonWindows(model, train, person, plan.windows)

    def save_reference_once() -> ValidationScore:
        """Stand in for validation, which would read patients outside the budget. Of equal scores, the last wins."""
        if not reference_file.exists():
            with atomic_file(reference_file) as file:
                file.write_bytes(save(model.state_dict()))
        return ValidationScore(0.0)

    clipped_sum = partial(sum_clipped_gradients, loss, people)
    backward = DPGradients(list(loss.parameters()), clipped_sum, len(people), plan.mechanism, plan.batch, CLIP_NORM)
    result = fit(model, backward, save_reference_once, TrainConfig(plan.mechanism.steps), resume_file)
    overrun = result.seconds - seconds
    if overrun >= 1:
        log.warning(f"Training took {overrun:.0f} s longer than planned: under --epsilon, every planned step is taken.")
    return replace(result, best_loss=None, curve=[], cut_short_at=plan.cut_short_at)
