"""One site's training in one round. Round 0 finds the mean summary; every later round takes a few steps of SGD.

The steps are plain SGD, not `model.fit`: an optimiser with a state of its own would make the average of the sites'
steps differ from one central step.
"""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from synthehr.conventions import MIN_PEOPLE
from synthehr.errors import InputError
from synthehr.federate.outcome.dp import GRADIENT_CLIP, SUMMARY_CLIP, ExamplesByPerson, site_mechanisms
from synthehr.federate.outcome.examples import OutcomeExamples
from synthehr.federate.outcome.network import split_into_chunks
from synthehr.federate.outcome.plan import FederatedPlan
from synthehr.privacy.accounting import secret_rng
from synthehr.privacy.clipping import DPGradients

DIVERGED = "training diverged to NaN or infinite weights; lower --learning-rate"
# Weight decay is this over the number of examples, as under a fixed Gaussian prior, and at most a tenth.
_PRIOR_PRECISION = 40.0
# Limits on the rows in a step without DP: fewer would make steps noisy, and more would make them slow.
_MIN_BATCH_SIZE = 16
_MAX_BATCH_SIZE = 2048


class RoundConfig(NamedTuple):
    """What the coordinator says of a round, besides its weights."""

    number: int
    total_examples: int = 0  # at all sites together; not yet known in round 0


class ModelUpdate(NamedTuple):
    """The weights after a round, of one site or aggregated."""

    weights: np.ndarray
    num_examples: int  # the update's weight in an average; under DP, a noisy count of people


class LocalTrainer:
    """Trains the plan's classifier on one site's examples, by DP-SGD if the plan has an ε."""

    def __init__(self, plan: FederatedPlan, examples: OutcomeExamples, earlier_count: int | None = None) -> None:
        """`earlier_count` is the noisy count of people from before a restart. Drawing another would cost budget."""
        self.federation = plan.federation
        self.model = plan.build_classifier()
        self.mechanisms = None if plan.federation.epsilon is None else site_mechanisms(plan.federation)
        if examples.count_people() < MIN_PEOPLE:
            raise InputError(f"A site has fewer than {MIN_PEOPLE} training people to whom the task applies.")
        self.examples = examples
        self.people = ExamplesByPerson.from_examples(examples)
        if self.mechanisms is None:
            self.num_examples = len(examples)
        elif earlier_count:
            self.num_examples = earlier_count
        else:
            noisy_count = secret_rng().normal(len(self.people), self.mechanisms.people_count.noise)
            self.num_examples = max(MIN_PEOPLE, round(noisy_count))

    def run_round(self, weights: np.ndarray, config: RoundConfig) -> ModelUpdate:
        """Train for one round from these weights. The result may be NaN, and under DP it costs budget all the same."""
        self.model.set_weights(weights)
        if config.number == 0:
            self._set_centre()
        else:
            self._run_local_sgd(config)
        return ModelUpdate(self.model.weights(), self.num_examples)

    def run_round_or_raise(self, weights: np.ndarray, config: RoundConfig) -> ModelUpdate:
        """Train for one round from these weights, and raise an InputError if training diverges."""
        update = self.run_round(weights, config)
        if not np.isfinite(update.weights).all():
            raise InputError(f"In round {config.number}, {DIVERGED}.")
        return update

    def _set_centre(self) -> None:
        """Set the model's centre to this site's mean summary; under DP, to a clipped and noisy mean over people."""
        width = self.model.layout.summary_width
        if self.mechanisms:
            noise_std = self.mechanisms.centre.noise * SUMMARY_CLIP
            total = secret_rng().normal(self.people.clipped_summary_sum(width), noise_std)
        else:
            total = self.examples.features[:, :width].astype(np.float64).sum(0)
        self.model.centre.data = torch.tensor(total / self.num_examples, dtype=torch.float32)

    def _learning_rate(self, round_number: int) -> float:
        """Return the full rate for the first half of the rounds, and then one that falls linearly towards zero."""
        share_left = 1 - (round_number - 1) / self.federation.rounds
        return self.federation.local_sgd.learning_rate * min(1, 2 * share_left)

    def _run_local_sgd(self, config: RoundConfig) -> None:
        """Take a round's steps of SGD, with weight decay and, under FedProx, a pull towards the global weights."""
        parameters = list(self.model.trainable_parameters().values())
        global_parameters = [parameter.detach().clone() for parameter in parameters]
        learning_rate = self._learning_rate(config.number)
        weight_decay = _PRIOR_PRECISION / max(config.total_examples, 10 * _PRIOR_PRECISION)
        mu = self.federation.mu if self.federation.rule == "fedprox" else 0
        rng = np.random.default_rng([self.federation.seed, config.number, self.num_examples])
        set_gradients = self._dp_gradients(parameters) if self.mechanisms else self._set_minibatch_gradients
        for _ in range(self.federation.local_sgd.local_steps):
            self.model.zero_grad()
            set_gradients(rng)
            with torch.no_grad():
                for parameter, global_parameter in zip(parameters, global_parameters, strict=True):
                    assert parameter.grad is not None
                    proximal_term = mu * (parameter - global_parameter)
                    parameter.sub_(parameter.grad + weight_decay * parameter + proximal_term, alpha=learning_rate)

    def _set_minibatch_gradients(self, rng: np.random.Generator) -> None:
        """Backpropagate the mean loss of a random batch of rows, without DP."""
        share = self.federation.local_sgd.batch_share
        rows = len(self.examples)
        limited_size = int(np.clip(share * rows, _MIN_BATCH_SIZE, _MAX_BATCH_SIZE))
        batch_size = rows if share == 1 else min(rows, limited_size)
        batch = rng.choice(rows, batch_size, replace=False)
        labels = torch.tensor(self.examples.labels).float()
        for chunk in split_into_chunks(batch, self.model.layout.width):
            logits = self.model(self.examples.dense_features(chunk))
            loss = binary_cross_entropy_with_logits(logits, labels[chunk], reduction="sum") / batch_size
            loss.backward()

    def _dp_gradients(self, parameters: Sequence[Tensor]) -> DPGradients:
        """Return a callable that sets the gradients of one DP-SGD step, and allows only one round's steps."""
        assert self.mechanisms
        one_round = self.mechanisms.sgd._replace(steps=self.federation.local_sgd.local_steps)
        return DPGradients(
            parameters,
            sum_of=partial(self.people.clipped_gradient_sum, self.model),
            people=len(self.people),
            mechanism=one_round,
            batch=one_round.rate * self.num_examples,  # from the noisy count, since the exact one is not public
            clip=GRADIENT_CLIP,
        )
