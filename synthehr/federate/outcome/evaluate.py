"""How good a trained classifier is, and whether it gives its training patients away."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy.special import expit
from sklearn.metrics import f1_score, precision_recall_curve

from synthehr.audit.checks.attack_scores import Attack, check_attacks
from synthehr.audit.policy import load_policy
from synthehr.audit.verdict import Check, overall
from synthehr.cohort.read import HELD_OUT, TRAIN, TUNING
from synthehr.federate.outcome.examples import OutcomeExamples
from synthehr.federate.outcome.local_training import LocalTrainer, RoundConfig
from synthehr.federate.outcome.network import OutcomeClassifier
from synthehr.federate.outcome.plan import FederatedPlan
from synthehr.progress import track
from synthehr.stats.auc import auc
from synthehr.stats.bootstrap import Estimate, bootstrap_interval
from synthehr.stats.metrics import brier, calibration_error

_REMEDY = "Keep this model private, or train again with --epsilon, fewer --rounds or more patients."


@dataclass(frozen=True)
class ClassifierScores:
    auc: Estimate
    accuracy: float
    f1: float
    brier: float
    calibration_error: float


def auc_of(model: OutcomeClassifier, examples: OutcomeExamples) -> float | None:
    return round(auc(examples.labels, model.logits(examples)), 4) if examples.has_both_answers() else None


def threshold_of(model: OutcomeClassifier, tuning: OutcomeExamples) -> float:
    """Return the logit that gives the best F1 on the tuning split; even odds if that split is too small."""
    if not tuning.has_both_answers():
        return 0.0
    precision, recall, thresholds = precision_recall_curve(tuning.labels, model.logits(tuning))
    return float(thresholds[(precision * recall / np.maximum(precision + recall, 1e-12))[:-1].argmax()])


def scores_of(model: OutcomeClassifier, test: OutcomeExamples, threshold: float) -> ClassifierScores | None:
    """Return None where too few people have one of the answers."""
    if not test.has_both_answers():
        return None
    labels, logits = test.labels, model.logits(test)
    flagged, risks = logits >= threshold, expit(logits)
    figures = (
        np.mean(flagged == labels),
        f1_score(labels, flagged),
        brier(labels, risks),
        calibration_error(labels, risks),
    )
    interval = bootstrap_interval(auc, labels, logits, people=test.people)
    return ClassifierScores(interval, *(round(float(figure), 3) for figure in figures))


def train_alone(
    plan: FederatedPlan, start: np.ndarray, train: OutcomeExamples, tuning: OutcomeExamples, name: str = "Training"
) -> tuple[OutcomeClassifier, list[float | None]]:
    """Train as one site with no privacy. Return the round that scores best on `tuning`, and every round's AUC."""
    learner = LocalTrainer(replace(plan, federation=plan.federation.model_copy(update={"epsilon": None})), train)
    weights, rounds = learner.train(start, RoundConfig(0)).weights, []
    with track(name, plan.federation.rounds) as update:
        for number in range(1, plan.federation.rounds + 1):
            weights = learner.train(weights, RoundConfig(number, len(train))).weights
            rounds.append((auc_of(learner.model, tuning), weights))
            update(number)
    best = max(reversed(rounds), key=lambda entry: entry[0] or 0)[1]
    return plan.classifier(best), [score for score, _ in rounds]


def reference_model(plan: FederatedPlan, examples: OutcomeExamples) -> OutcomeClassifier | None:
    """Return an attacker's own model, which has seen neither members nor non-members."""
    tuning = examples.split(TUNING)
    if not tuning.has_both_answers():
        return None
    return train_alone(plan, plan.classifier().weights(), tuning, tuning.split(TRAIN), "The attacker's model")[0]


def membership_checks(
    model: OutcomeClassifier, examples: OutcomeExamples, reference: OutcomeClassifier | None
) -> list[Check]:
    """Attack the weights: is the loss lower for training people than for held-out people?"""
    members, others = examples.split(TRAIN), examples.split(HELD_OUT)
    _, person = np.unique(np.concatenate([members.people, others.people]), return_inverse=True)
    labels = np.concatenate([members.labels, others.labels])

    def by_person(numbers: np.ndarray) -> np.ndarray:
        return np.bincount(person, numbers) / np.bincount(person)

    def confidence(classifier: OutcomeClassifier) -> np.ndarray:
        """Return the logit of the true answer, which ranks people as their loss does (Carlini et al., 2022)."""
        logits = np.concatenate([classifier.logits(members), classifier.logits(others)])
        return by_person(np.where(labels, logits, -logits))

    is_member, has_outcome = by_person(np.arange(len(labels)) < len(members)) > 0, by_person(labels) > 0
    groups, own = {"people with the outcome": has_outcome, "people without it": ~has_outcome}, confidence(model)
    attacks = [Attack("loss", own, is_member, groups)]
    if reference:
        attacks.append(Attack("calibrated loss", own - confidence(reference), is_member, groups))
    return [replace(check, remedy=_REMEDY) for check in check_attacks(attacks, load_policy())]


def membership_json(checks: list[Check]) -> dict[str, Any]:
    return {"verdict": overall(checks).value, "checks": [check.as_json() for check in checks]}
