"""A site's differential privacy: how its budget is shared out, and sums to which no person adds more than a bound."""

from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.func import functional_call, grad, vmap
from torch.nn.functional import binary_cross_entropy_with_logits

from synthehr.federate.outcome.examples import OutcomeExamples
from synthehr.federate.outcome.network import MAX_SUMMARY_NORM, OutcomeClassifier, rows_per_chunk
from synthehr.federate.outcome.plan import Federation
from synthehr.privacy.accounting import DEFAULT_DELTA, SampledGaussian, calibrate_noise, epsilon_spent
from synthehr.privacy.clipping import clip_and_sum, clipped_sum

# The most that one person adds to a sum, in L2 norm. A lower bound means less noise, and more bias.
# For gradients, it is about that of a patient whose outcome surprises the model; less would bias risks down.
GRADIENT_CLIP = 0.8 * MAX_SUMMARY_NORM
SUMMARY_CLIP = 1.5 * MAX_SUMMARY_NORM
# The noise multipliers of round 0, at ε = 1. Higher ones leave more of the budget for the steps of SGD.
_COUNT_NOISE = 60
_CENTRE_NOISE = 36


class SiteMechanisms(NamedTuple):
    """The Gaussian mechanisms behind everything that a site under DP ever sends."""

    people_count: SampledGaussian  # once
    centre: SampledGaussian  # the mean summary, once, in round 0
    sgd: SampledGaussian  # the steps of all the later rounds


@cache
def site_mechanisms(federation: Federation) -> SiteMechanisms:
    """Return mechanisms that together spend the federation's ε: fixed noise in round 0, and the rest on SGD."""
    assert federation.epsilon is not None
    people_count = SampledGaussian(_COUNT_NOISE / federation.epsilon)
    centre = SampledGaussian(_CENTRE_NOISE / federation.epsilon)
    config = federation.local_sgd
    steps = federation.rounds * config.local_steps
    sgd = calibrate_noise(federation.epsilon, federation.delta, config.batch_share, steps, (people_count, centre))
    return SiteMechanisms(people_count, centre, sgd)


def epsilon_after_rounds(federation: Federation, rounds: int) -> float | None:
    """Return the ε of round 0 and this many further rounds, rounded up to three places. Without DP, return None."""
    if federation.epsilon is None:
        return None
    mechanisms = site_mechanisms(federation)
    sgd_so_far = mechanisms.sgd._replace(steps=rounds * federation.local_sgd.local_steps)
    spent = epsilon_spent([mechanisms.people_count, mechanisms.centre, sgd_so_far], federation.delta)
    return float(np.ceil(spent * 1000) / 1000)


def epsilon_at_default_delta(federation: Federation) -> float:
    """Return an ε that all the rounds together meet at the default δ; infinity without DP.

    A site compares this with its own limit, since a plan with a larger δ would get less noise for the same ε.
    """
    if federation.epsilon is None:
        return np.inf
    if federation.delta > DEFAULT_DELTA:
        return epsilon_spent(site_mechanisms(federation), DEFAULT_DELTA)
    return federation.epsilon


@dataclass(frozen=True)
class ExamplesByPerson:
    """Examples grouped by person, who is the unit of privacy. People are numbered from 0; `len` counts them."""

    examples: OutcomeExamples
    person_of_row: np.ndarray

    @classmethod
    def from_examples(cls, examples: OutcomeExamples) -> "ExamplesByPerson":
        _, person_of_row = np.unique(examples.people, return_inverse=True)
        return cls(examples, person_of_row)

    def __len__(self) -> int:
        return int(self.person_of_row.max()) + 1

    def clipped_summary_sum(self, summary_width: int) -> np.ndarray:
        """Clip each row's summary to SUMMARY_CLIP, average each person's rows, and add up over people."""
        summaries = self.examples.features[:, :summary_width].astype(np.float64)
        norms = np.sqrt(summaries.power(2).sum(1))
        clip_factors = SUMMARY_CLIP / np.maximum(norms, SUMMARY_CLIP)
        row_weights = clip_factors / np.bincount(self.person_of_row)[self.person_of_row]
        finite = np.flatnonzero(np.isfinite(norms))  # no noise could hide a NaN in the sum
        return row_weights[finite] @ summaries[finite]

    def clipped_gradient_sum(self, model: OutcomeClassifier, people: np.ndarray, clip: float) -> list[Tensor]:
        """Add up these people's gradients, each taken over all of the person's rows and then clipped.

        Return one tensor for each trainable parameter. Most people are handled in chunks with one gradient a row, which
        is quick. Anyone whose rows alone would overfill a chunk gets a backward pass of their own.
        """
        parameters = model.trainable_parameters()
        labels = torch.tensor(self.examples.labels).float()
        row_counts = np.bincount(self.person_of_row)
        chunk_rows = rows_per_chunk(sum(parameter.numel() for parameter in parameters.values()))
        fits_a_chunk = row_counts[people] <= chunk_rows

        def person_loss(person: int) -> Tensor:
            rows = np.flatnonzero(self.person_of_row == person)
            logits = model(self.examples.dense_features(rows))
            return binary_cross_entropy_with_logits(logits, labels[rows], reduction="sum")

        totals = clipped_sum(list(parameters.values()), person_loss, people[~fits_a_chunk], clip)

        people = people[fits_a_chunk]
        first_row = np.cumsum(row_counts[people]) - row_counts[people]
        chunk_of_person = first_row // chunk_rows
        for chunk in np.unique(chunk_of_person):
            gradients = self._per_person_gradients(model, people[chunk_of_person == chunk], labels)
            for total, chunk_total in zip(totals, clip_and_sum(gradients, clip), strict=True):
                total += chunk_total
        return totals

    def _per_person_gradients(self, model: OutcomeClassifier, people: np.ndarray, labels: Tensor) -> list[Tensor]:
        """Return one [people, *parameter's shape] gradient for each trainable parameter. `labels` covers all rows."""

        def row_loss(parameters: dict[str, Tensor], features: Tensor, label: Tensor) -> Tensor:
            logit = functional_call(model, parameters, features[None])[0]
            return binary_cross_entropy_with_logits(logit, label)

        rows = np.flatnonzero(np.isin(self.person_of_row, people))
        detached = {name: parameter.detach() for name, parameter in model.trainable_parameters().items()}
        row_gradients = vmap(grad(row_loss), in_dims=(None, 0, 0))
        by_row = list(row_gradients(detached, self.examples.dense_features(rows), labels[rows]).values())
        if len(rows) == len(people):  # one row each, so there is nothing to add up
            return by_row
        _, person_in_chunk = np.unique(self.person_of_row[rows], return_inverse=True)
        index = torch.from_numpy(person_in_chunk)
        return [
            gradient.new_zeros(len(people), *gradient.shape[1:]).index_add_(0, index, gradient) for gradient in by_row
        ]
