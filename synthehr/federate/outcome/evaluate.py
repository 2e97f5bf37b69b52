"""Score a trained outcome classifier, and attack it to see whether it gives its training patients away."""

from dataclasses import asdict, dataclass, replace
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

LearningCurve = list[float | None]  # the AUC on the tuning split after each round; None if that split is too small


@dataclass(frozen=True)
class ClassifierScores:
    auc: Estimate
    accuracy: float
    f1: float
    brier: float
    calibration_error: float


def classifier_auc(model: OutcomeClassifier, examples: OutcomeExamples) -> float | None:
    """Return the AUC to four places, or None where too few people have one of the labels."""
    if not examples.is_scorable():
        return None
    return round(auc(examples.labels, model.logits(examples)), 4)


def best_f1_threshold(model: OutcomeClassifier, tuning: OutcomeExamples) -> float:
    """Return the threshold on the logit that gives the best F1 on `tuning`, or 0 if that split is too small."""
    if not tuning.is_scorable():
        return 0.0
    precision, recall, thresholds = precision_recall_curve(tuning.labels, model.logits(tuning))
    f1 = 2 * precision * recall / np.maximum(precision + recall, 1e-12)
    return float(thresholds[f1[:-1].argmax()])  # the curve's last point has no threshold


def score_classifier(model: OutcomeClassifier, test: OutcomeExamples, threshold: float) -> ClassifierScores | None:
    """Score a model that says yes from the logit `threshold` up. Return None where too few people have a label."""
    if not test.is_scorable():
        return None
    labels = test.labels
    logits = model.logits(test)
    predicted = logits >= threshold
    risks = expit(logits)
    return ClassifierScores(
        auc=bootstrap_interval(auc, labels, logits, people=test.people),
        accuracy=round(float(np.mean(predicted == labels)), 3),
        f1=round(float(f1_score(labels, predicted)), 3),
        brier=round(float(brier(labels, risks)), 3),
        calibration_error=round(float(calibration_error(labels, risks)), 3),
    )


def train_centralised(
    plan: FederatedPlan,
    initial_weights: np.ndarray,
    train: OutcomeExamples,
    tuning: OutcomeExamples,
    progress_label: str = "Training",
) -> tuple[OutcomeClassifier, LearningCurve]:
    """Run the plan's rounds on one data set, with no federation and no DP, as a baseline to compare with.

    Return the model of the round with the best AUC on `tuning`, and the AUC of every round.
    """
    without_dp = replace(plan, federation=plan.federation.model_copy(update={"epsilon": None}))
    trainer = LocalTrainer(without_dp, train)
    weights = trainer.run_round_or_raise(initial_weights, RoundConfig(0)).weights
    best_weights = weights
    best_auc = 0.0
    curve = []
    with track(progress_label, plan.federation.rounds) as report_progress:
        for number in range(1, plan.federation.rounds + 1):
            weights = trainer.run_round_or_raise(weights, RoundConfig(number, len(train))).weights
            curve.append(classifier_auc(trainer.model, tuning))
            round_auc = curve[-1] or 0.0
            if round_auc >= best_auc:  # a tie goes to the later round, so with no AUC at all the last one wins
                best_weights = weights
                best_auc = round_auc
            report_progress(number)
    return plan.build_classifier(best_weights), curve


def train_reference_model(plan: FederatedPlan, examples: OutcomeExamples) -> OutcomeClassifier | None:
    """Train an attacker's reference model on the tuning split, so that it has seen neither members nor non-members.

    Return None if that split is too small.
    """
    tuning = examples.split(TUNING)
    if not tuning.is_scorable():
        return None
    no_examples = tuning.split(TRAIN)  # nothing is left to choose a round on, so the last is kept
    model, _ = train_centralised(plan, plan.build_classifier().weights(), tuning, no_examples, "The attacker's model")
    return model


def check_classifier_membership(
    model: OutcomeClassifier, examples: OutcomeExamples, reference: OutcomeClassifier | None
) -> list[Check]:
    """Attack the weights by membership inference: is the loss lower for training people than for held-out people?

    With a `reference` model, a second attack subtracts its confidence, which allows for people who are simply easy.
    """
    members = examples.split(TRAIN)
    non_members = examples.split(HELD_OUT)
    _, person_of_row = np.unique(np.concatenate([members.people, non_members.people]), return_inverse=True)
    labels = np.concatenate([members.labels, non_members.labels])

    def mean_by_person(values: np.ndarray) -> np.ndarray:
        return np.bincount(person_of_row, values) / np.bincount(person_of_row)

    def confidence_by_person(classifier: OutcomeClassifier) -> np.ndarray:
        """Return the mean logit of the true label, which ranks people as their loss does (Carlini et al., 2022)."""
        logits = np.concatenate([classifier.logits(members), classifier.logits(non_members)])
        return mean_by_person(np.where(labels, logits, -logits))

    is_member_row = np.arange(len(labels)) < len(members)
    is_member = mean_by_person(is_member_row) > 0
    has_outcome = mean_by_person(labels) > 0
    subgroups = {"people with the outcome": has_outcome, "people without it": ~has_outcome}
    confidence = confidence_by_person(model)
    attacks = [Attack("loss", confidence, is_member, subgroups)]
    if reference:
        attacks.append(Attack("calibrated loss", confidence - confidence_by_person(reference), is_member, subgroups))
    return [replace(check, remedy=_REMEDY) for check in check_attacks(attacks, load_policy())]


def membership_json(checks: list[Check]) -> dict[str, Any]:
    return {"verdict": overall(checks).value, "checks": [check.as_json() for check in checks]}


def evaluate_at_site(plan: FederatedPlan, weights: np.ndarray, examples: OutcomeExamples) -> dict[str, Any]:
    """Score the final model on a site's held-out patients and attack it with the site's members, for its report."""
    model = plan.build_classifier(weights)
    threshold = best_f1_threshold(model, examples.split(TUNING))
    scores = score_classifier(model, examples.split(HELD_OUT), threshold)
    checks = check_classifier_membership(model, examples, train_reference_model(plan, examples))
    return {"scores": asdict(scores) if scores else None, "membership": membership_json(checks)}
