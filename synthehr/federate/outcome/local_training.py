"""One site's training. Round 0 takes the mean summary; every later round takes a few steps of SGD.

The steps are plain SGD, not `model.fit`: an optimiser with a state of its own would make the average of the sites'
steps differ from one central step.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.func import functional_call, grad, vmap
from torch.nn.functional import binary_cross_entropy_with_logits as log_loss

from synthehr.conventions import MIN_PEOPLE
from synthehr.errors import InputError
from synthehr.federate.outcome.examples import OutcomeExamples
from synthehr.federate.outcome.network import SUMMARY_NORM, OutcomeClassifier, in_chunks, rows_at_once
from synthehr.federate.outcome.plan import FederatedPlan, Federation
from synthehr.privacy.accounting import SampledGaussian, calibrate_noise, epsilon_spent, secret_rng
from synthehr.privacy.clipping import DPGradients, clip_factors, clipped_sum

CLIP = 0.8 * SUMMARY_NORM  # about the gradient of a patient whose outcome surprises; less would bias risks down
_SUMMARY_CLIP = 1.5 * SUMMARY_NORM
_PRIOR = 40.0  # weight decay is this over the number of examples, as under a fixed Gaussian prior
_BATCH_SIZES = (16, 2048)  # the least and most, without DP
DIVERGED = "training diverged to NaN or infinite weights; lower --learning-rate"


class RoundConfig(NamedTuple):
    number: int
    examples: int = 0  # at all sites together, as counted in round 0


class ModelUpdate(NamedTuple):
    weights: np.ndarray
    examples: int  # the update's weight in an average; under DP, a noisy count of people


class Mechanisms(NamedTuple):
    """Everything that a private site ever releases."""

    people: SampledGaussian
    centre: SampledGaussian
    steps: SampledGaussian


@cache
def mechanisms(federation: Federation) -> Mechanisms:
    assert federation.epsilon is not None
    pace, opening = (
        federation.pace,
        (SampledGaussian(60 / federation.epsilon), SampledGaussian(36 / federation.epsilon)),
    )
    steps = federation.rounds * pace.local_steps
    return Mechanisms(*opening, calibrate_noise(federation.epsilon, federation.delta, pace.batch_share, steps, opening))


def epsilon_after(federation: Federation, rounds: int) -> float | None:
    """Return what a site has spent once it has trained in round 0 and this many others."""
    if federation.epsilon is None:
        return None
    *opening, steps = mechanisms(federation)
    spent = epsilon_spent([*opening, steps._replace(steps=rounds * federation.pace.local_steps)], federation.delta)
    return float(np.ceil(spent * 1000) / 1000)


@dataclass(frozen=True)
class ExamplesByPerson:
    """The rows of each person, who are numbered from 0."""

    examples: OutcomeExamples
    owner: np.ndarray

    @classmethod
    def of(cls, examples: OutcomeExamples) -> "ExamplesByPerson":
        return cls(examples, np.unique(examples.people, return_inverse=True)[1])

    def __len__(self) -> int:
        return int(self.owner.max()) + 1

    def clipped_sum(self, model: OutcomeClassifier, people: np.ndarray, clip: float) -> list[Tensor]:
        """Add up these people's gradients, each taken over all of the person's rows and then clipped."""
        trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
        detached = {name: p.detach() for name, p in trained.items()}
        labels, sizes = torch.tensor(self.examples.labels).float(), np.bincount(self.owner)

        def loss(parameters: dict[str, Tensor], inputs: Tensor, label: Tensor) -> Tensor:
            return log_loss(functional_call(model, parameters, inputs[None])[0], label)

        def loss_of(person: int) -> Tensor:
            rows = np.flatnonzero(self.owner == person)
            return log_loss(model(self.examples.inputs(rows)), labels[rows], reduction="sum")

        # A gradient a row is quick, but not for someone whose rows alone would fill the memory.
        most = rows_at_once(sum(p.numel() for p in trained.values()))
        totals = clipped_sum(list(trained.values()), loss_of, people[sizes[people] > most], clip)
        people = people[sizes[people] <= most]
        chunk = (np.cumsum(sizes[people]) - sizes[people]) // most
        for together in (people[chunk == number] for number in np.unique(chunk)):
            rows = np.flatnonzero(np.isin(self.owner, together))
            each = list(vmap(grad(loss), (None, 0, 0))(detached, self.examples.inputs(rows), labels[rows]).values())
            if len(rows) > len(together):
                slot = torch.from_numpy(np.unique(self.owner[rows], return_inverse=True)[1])
                each = [part.new_zeros(len(together), *part.shape[1:]).index_add_(0, slot, part) for part in each]
            factors = clip_factors(torch.stack([part.flatten(1).norm(dim=1) for part in each]).norm(dim=0), clip)
            finite = slice(None) if factors.all() else factors > 0
            for total, part in zip(totals, each, strict=True):
                total += torch.tensordot(factors[finite], part[finite], 1)
        return totals

    def summary_sum(self, width: int) -> np.ndarray:
        """Add up each person's mean summary, to which no one contributes more than _SUMMARY_CLIP in norm."""
        summaries = self.examples.features[:, :width].astype(np.float64)
        norms = np.sqrt(summaries.power(2).sum(1))
        shares = _SUMMARY_CLIP / np.maximum(norms, _SUMMARY_CLIP) / np.bincount(self.owner)[self.owner]
        finite = np.flatnonzero(np.isfinite(norms))  # no noise could hide a NaN in the sum
        return shares[finite] @ summaries[finite]


class LocalTrainer:
    def __init__(self, plan: FederatedPlan, examples: OutcomeExamples, count: int | None = None) -> None:
        """`count` is the noisy count of people from an earlier start of this site, which must not be drawn twice."""
        self.federation, self.model = plan.federation, plan.classifier()
        self.private = None if plan.federation.epsilon is None else mechanisms(plan.federation)
        if len(np.unique(examples.people)) < MIN_PEOPLE:
            raise InputError(f"A site has fewer than {MIN_PEOPLE} training people to whom the task applies.")
        self.examples, self.people, self.count = examples, ExamplesByPerson.of(examples), len(examples)
        if self.private:
            self.count = count or max(MIN_PEOPLE, round(secret_rng().normal(len(self.people), self.private[0].noise)))

    def train(self, weights: np.ndarray, round: RoundConfig) -> ModelUpdate:
        """Take one round from these weights, and raise an InputError if training diverges."""
        update = self.take_round(weights, round)
        if not np.isfinite(update.weights).all():
            raise InputError(f"In round {round.number}, {DIVERGED}.")
        return update

    def take_round(self, weights: np.ndarray, round: RoundConfig) -> ModelUpdate:
        """Take one round from these weights. The result may be NaN, and under DP it costs budget all the same."""
        self.model.with_weights(weights)
        if round.number == 0:
            self._find_centre()
        else:
            self._descend(round)
        return ModelUpdate(self.model.weights(), self.count)

    def _find_centre(self) -> None:
        width = self.model.columns.summary
        if self.private:
            total = secret_rng().normal(self.people.summary_sum(width), self.private.centre.noise * _SUMMARY_CLIP)
        else:
            total = self.examples.features[:, :width].astype(np.float64).sum(0)
        self.model.centre.data = torch.tensor(total / self.count, dtype=torch.float32)

    def _descend(self, round: RoundConfig) -> None:
        pace, parameters = self.federation.pace, [p for p in self.model.parameters() if p.requires_grad]
        shared = [p.detach().clone() for p in parameters]
        rate = pace.learning_rate * min(1, 2 * (1 - (round.number - 1) / self.federation.rounds))
        decay = _PRIOR / max(round.examples, 10 * _PRIOR)
        mu = self.federation.mu if self.federation.rule == "fedprox" else 0
        rng = np.random.default_rng([self.federation.seed, round.number, self.count])
        backward = self._private_backward(parameters) if self.private else self._backward
        for _ in range(pace.local_steps):
            self.model.zero_grad()
            backward(rng)
            with torch.no_grad():
                for parameter, start in zip(parameters, shared, strict=True):
                    assert parameter.grad is not None
                    parameter.sub_(parameter.grad + decay * parameter + mu * (parameter - start), alpha=rate)

    def _backward(self, rng: np.random.Generator) -> None:
        share, rows = self.federation.pace.batch_share, len(self.examples)
        size = rows if share == 1 else min(rows, int(np.clip(share * rows, *_BATCH_SIZES)))
        labels = torch.tensor(self.examples.labels).float()
        for chunk in in_chunks(rng.choice(rows, size, replace=False), self.model.columns.total):
            (log_loss(self.model(self.examples.inputs(chunk)), labels[chunk], reduction="sum") / size).backward()

    def _private_backward(self, parameters: Sequence[Tensor]) -> DPGradients:
        assert self.private
        steps = self.private.steps._replace(steps=self.federation.pace.local_steps)
        return DPGradients(
            parameters,
            lambda people, clip: self.people.clipped_sum(self.model, people, clip),
            len(self.people),
            steps,
            steps.rate * self.count,
            CLIP,
        )
