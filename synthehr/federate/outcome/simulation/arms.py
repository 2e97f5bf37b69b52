"""Train and score the arms of a simulated study: on the pooled data, at each site alone, and federated."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from synthehr.cohort.read import HELD_OUT, TRAIN, TUNING
from synthehr.federate.outcome.client import SiteClient, build_client_app
from synthehr.federate.outcome.coordinator import Coordinator, GlobalModel
from synthehr.federate.outcome.evaluate import (
    LearningCurve,
    best_f1_threshold,
    check_classifier_membership,
    classifier_auc,
    score_classifier,
    train_centralised,
    train_reference_model,
)
from synthehr.federate.outcome.examples import OutcomeExamples
from synthehr.federate.outcome.local_training import ModelUpdate
from synthehr.federate.outcome.network import OutcomeClassifier
from synthehr.federate.outcome.plan import FederatedPlan, Federation, save_classifier
from synthehr.federate.outcome.protocol import read_vector
from synthehr.federate.outcome.simulation.result import ArmResult
from synthehr.federate.outcome.transport.flower import RecordDict
from synthehr.federate.outcome.transport.local_grid import LocalGrid
from synthehr.progress import track
from synthehr.stats.bootstrap import auc_gap

log = logging.getLogger(__name__)

_FIRST_NODE_ID = 2  # Flower keeps 0 and 1 for itself
_POISON_SCALE = 20


class PoisonedSiteClient(SiteClient):
    """A site that mounts a sign-flipping attack: after round 0, it sends the opposite of its step, many times over."""

    def compute_update(self, content: RecordDict) -> ModelUpdate:
        honest = super().compute_update(content)
        if self.last_round == 0:
            return honest
        global_weights = read_vector(content)
        step = honest.weights - global_weights
        return honest._replace(weights=global_weights - _POISON_SCALE * step)


def train_federated(
    plan: FederatedPlan,
    initial_weights: np.ndarray,
    sites: Sequence[SiteClient],
    tuning: OutcomeExamples,
    progress_label: str = "Training",
) -> tuple[OutcomeClassifier, LearningCurve, float]:
    """Run every round in this process. Return the last model, each round's AUC on `tuning`, and the megabytes sent."""
    grid = LocalGrid({node: build_client_app(site) for node, site in enumerate(sites, _FIRST_NODE_ID)})
    model = plan.build_classifier(initial_weights)
    curve = []
    with track(progress_label, plan.federation.rounds) as report_progress:
        for global_model in Coordinator(grid, plan).run_rounds(GlobalModel(initial_weights)):
            model.set_weights(global_model.weights)
            if global_model.round > 0:  # round 0 only centres the inputs
                curve.append(classifier_auc(model, tuning))
            report_progress(global_model.round)
    return model, curve, round(grid.bytes_sent / 1e6, 2)


@dataclass(frozen=True)
class OutcomeArms:
    """Trains each arm from the same initial weights, and scores it on the same held-out patients."""

    plan: FederatedPlan
    initial_weights: np.ndarray
    examples: OutcomeExamples  # of all sites and all splits
    sites: list[OutcomeExamples]  # the same examples, by site
    poisoned: int  # how many of the sites, counted from the last, send poisoned updates

    def central_arm(self) -> ArmResult:
        """Train on the pooled data, and attack the model."""
        model, curve = self._central
        result = self._score("Central", model, curve)
        return replace(result, attacks=check_classifier_membership(model, self.examples, self._reference))

    def local_arm(self, site: int) -> ArmResult:
        """Train on the data of one site, numbered from 0."""
        name = f"Site {site + 1} alone"
        train = self.sites[site].split(TRAIN)
        model, curve = train_centralised(self.plan, self.initial_weights, train, self._tuning, name)
        return self._score(name, model, curve)

    def federated_arm(self, name: str, federation: Federation, model_folder: Path) -> ArmResult:
        """Train with all the sites under `federation`, save the model, and attack it."""
        plan = replace(self.plan, federation=federation)
        honest_sites = len(self.sites) - self.poisoned
        clients = [SiteClient(plan, site.split(TRAIN)) for site in self.sites[:honest_sites]]
        clients += [PoisonedSiteClient(plan, site.split(TRAIN)) for site in self.sites[honest_sites:]]
        model, curve, megabytes = train_federated(plan, self.initial_weights, clients, self._tuning, name)
        save_classifier(model_folder, plan, model.weights())
        return replace(
            self._score(name, model, curve),
            attacks=check_classifier_membership(model, self.examples, self._reference),
            megabytes=megabytes,
            epsilons=[client.epsilon for client in clients if client.epsilon],
        )

    @cached_property
    def _tuning(self) -> OutcomeExamples:
        return self.examples.split(TUNING)

    @cached_property
    def _central(self) -> tuple[OutcomeClassifier, LearningCurve]:
        return train_centralised(self.plan, self.initial_weights, self.examples.split(TRAIN), self._tuning, "Central")

    @cached_property
    def _reference(self) -> OutcomeClassifier | None:
        return train_reference_model(self.plan, self.examples)

    def _score(self, name: str, model: OutcomeClassifier, curve: LearningCurve) -> ArmResult:
        """Score a model on the held-out patients: all together, site by site, and against the central model."""
        test = self.examples.split(HELD_OUT)
        threshold = best_f1_threshold(model, self._tuning)
        central_model, _ = self._central
        gap = auc_gap(test.labels, central_model.logits(test), model.logits(test), test.people)
        scores = score_classifier(model, test, threshold)
        assert scores  # `require_enough_people` has seen to it
        by_site = [score_classifier(model, site.split(HELD_OUT), threshold) for site in self.sites]
        log.info("%s: AUC %.3f.", name, scores.auc.value)
        return ArmResult(name, scores, by_site, gap, curve)
