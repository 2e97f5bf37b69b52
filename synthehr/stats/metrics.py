"""How good predictions are, with 95% intervals from resampling people."""

from collections.abc import Callable, Sequence

import numpy as np

from synthehr.stats.auc import auc
from synthehr.stats.bootstrap import Estimate, bootstrap_interval

CALIBRATION_BINS = 10
TOP_K = (1, 3, 5)


def auprc(labels: np.ndarray, scores: np.ndarray) -> float:
    """Return the average precision, or NaN if there is no positive."""
    positive = np.sort(scores[labels])
    # With each positive's score as the threshold: how many cases are flagged, and how many of them rightly.
    flagged = len(scores) - np.searchsorted(np.sort(scores), positive)
    right = len(positive) - np.searchsorted(positive, positive)
    return float((right / flagged).mean()) if len(positive) else np.nan


def brier(labels: np.ndarray, risks: np.ndarray) -> float:
    return float(np.square(risks - labels).mean())


def risk_quantiles(risks: np.ndarray, bins: int = CALIBRATION_BINS) -> np.ndarray:
    """Number each risk's quantile. Equal risks share one."""
    return np.searchsorted(np.sort(risks), risks) * bins // len(risks)


def calibration_error(labels: np.ndarray, risks: np.ndarray) -> float:
    """Return the mean distance between predicted and observed rates, over deciles of risk."""
    return float(np.abs(np.bincount(risk_quantiles(risks), risks - labels)).sum() / len(risks))


_OF_RISKS: dict[str, Callable[[np.ndarray, np.ndarray], float]] = {
    "auroc": auc,
    "auprc": auprc,
    "brier": brier,
    "calibration_error": calibration_error,
    "mean_risk": lambda labels, risks: float(risks.mean()),
}


def probability_metrics(
    labels: np.ndarray, risks: np.ndarray, people: np.ndarray | None = None, names: Sequence[str] = tuple(_OF_RISKS)
) -> dict[str, Estimate]:
    """Score risks against Boolean labels, which must hold both answers."""
    risks = risks.astype(float)
    return {name: bootstrap_interval(_OF_RISKS[name], labels, risks, people=people) for name in names}


def class_metrics(ranks: np.ndarray, people: np.ndarray | None = None) -> dict[str, Estimate]:
    """Return top-k accuracies. `ranks` is each true class's place, from 0, among the predicted ones, or infinity."""
    return {f"top_{k}": bootstrap_interval(np.mean, ranks < k, people=people) for k in TOP_K}


def number_metrics(truth: np.ndarray, predicted: np.ndarray, people: np.ndarray | None = None) -> dict[str, Estimate]:
    return {"mae": bootstrap_interval(np.mean, np.abs(truth - predicted), people=people)}
