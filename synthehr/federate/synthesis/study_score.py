"""What a synthesis study finds: each arm's scores, the published overall score, and how much of a gap was closed."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from synthehr.stats.bootstrap import Estimate

FORMAT_VERSION = 1
_Z_95 = 1.96  # standard errors in half of a 95% interval


@dataclass(frozen=True)
class TaskMetric:
    """Every arm's score on one task."""

    task: str
    name: str  # auroc, top_1 or mae
    arms: dict[str, Estimate]  # an arm with too few cases to learn the task is absent
    recovered: Estimate | None  # the share of little's gap to big that it closes with the Global Generator


@dataclass(frozen=True)
class DownstreamScores:
    """The scores under one way of turning an arm's training data into predictions."""

    metrics: list[TaskMetric]
    overall: dict[str, Estimate]  # by arm


@dataclass(frozen=True)
class StudyReport:
    """The result of `study`."""

    arms: dict[str, str]  # what each is trained on: real, synthetic or mixed data
    downstream: dict[str, DownstreamScores]  # by way of predicting: futures or boosting
    people: dict[str, int]  # in each site's training split, and in the test set
    bytes_sent: dict[str, dict[str, int]]  # by sender and kind of file
    by: str | None  # the code prefix by which the sites were split
    train_minutes: float
    futures: int  # simulated for each prediction
    demo: bool  # the data are simulated
    notes: list[str]

    def to_json(self) -> dict[str, Any]:
        return {"format_version": FORMAT_VERSION, **asdict(self)}


def overall_scores(metrics: list[TaskMetric]) -> dict[str, Estimate]:
    """Return each arm's overall score: its metrics, rescaled to 0 for the worst arm and 1 for the best, and averaged.

    The weights are 1/σ² (Renc, 2025). A metric with no range, or one on which an arm would have an infinite weight, is
    left out.
    """
    scores_by_arm = defaultdict(list)
    errors_by_arm = defaultdict(list)
    for metric in metrics:
        sign = -1 if metric.name == "mae" else 1  # so that higher is better
        values = {arm: sign * estimate.value for arm, estimate in metric.arms.items()}
        worst = min(values.values())
        value_range = max(values.values()) - worst
        if value_range == 0 or not all(estimate.high > estimate.low for estimate in metric.arms.values()):
            continue
        for arm, estimate in metric.arms.items():
            standard_error = (estimate.high - estimate.low) / 2 / _Z_95
            scores_by_arm[arm].append((values[arm] - worst) / value_range)
            errors_by_arm[arm].append(standard_error / value_range)
    return {
        arm: _inverse_variance_mean(np.array(scores), np.array(errors_by_arm[arm]))
        for arm, scores in scores_by_arm.items()
    }


def _inverse_variance_mean(scores: np.ndarray, standard_errors: np.ndarray) -> Estimate:
    """Return the mean with weights of 1/σ², and its 95% interval, to four places."""
    weights = standard_errors**-2
    mean = float(np.average(scores, weights=weights))
    margin = float(_Z_95 * weights.sum() ** -0.5)
    return Estimate(round(mean, 4), round(mean - margin, 4), round(mean + margin, 4))


def total_megabytes(bytes_sent: Mapping[str, Mapping[str, int]]) -> float:
    return sum(sum(files.values()) for files in bytes_sent.values()) / 1e6
