"""What a study finds: each arm's scores, the published overall score, and how much of a gap was closed."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from synthehr.stats.bootstrap import Estimate

FORMAT_VERSION = 1
_Z = 1.96


@dataclass(frozen=True)
class TaskMetric:
    task: str
    name: str  # auroc, top_1 or mae
    arms: dict[str, Estimate]  # an arm with too few cases to learn the task is absent
    recovered: Estimate | None  # the share of little's gap to big that it closes with the Global Generator


@dataclass(frozen=True)
class DownstreamScores:
    """One way to turn an arm's training data into predictions."""

    metrics: list[TaskMetric]
    overall: dict[str, Estimate]


@dataclass(frozen=True)
class StudyReport:
    arms: dict[str, str]  # what each is trained on
    downstream: dict[str, DownstreamScores]
    people: dict[str, int]  # in each site's training split, and in the test set
    bytes_sent: dict[str, dict[str, int]]  # by sender and kind of file
    by: str | None
    train_minutes: float
    futures: int
    demo: bool
    notes: list[str]

    def to_json(self) -> dict[str, Any]:
        return {"format_version": FORMAT_VERSION, **asdict(self)}


def overall_scores(metrics: list[TaskMetric]) -> dict[str, Estimate]:
    """Rescale each metric to its range across arms, and average with weights of 1/σ² (Renc, 2025).

    A metric with no range, or one on which an arm would have an infinite weight, is left out.
    """
    rescaled: dict[str, list[tuple[float, float]]] = {}
    for metric in metrics:
        sign = -1 if metric.name == "mae" else 1
        values = [sign * estimate.value for estimate in metric.arms.values()]
        if (span := max(values) - min(values)) and all(own.high > own.low for own in metric.arms.values()):
            for arm, estimate in metric.arms.items():
                error = (estimate.high - estimate.low) / 2 / _Z / span
                rescaled.setdefault(arm, []).append(((sign * estimate.value - min(values)) / span, error))
    return {arm: _pooled(*np.array(pairs).T) for arm, pairs in rescaled.items()}


def _pooled(scores: np.ndarray, errors: np.ndarray) -> Estimate:
    score, margin = np.average(scores, weights=errors**-2), _Z * (errors**-2).sum() ** -0.5
    return Estimate(*(round(float(number), 4) for number in (score, score - margin, score + margin)))


def total_megabytes(bytes_sent: Mapping[str, Mapping[str, int]]) -> float:
    return sum(sum(files.values()) for files in bytes_sent.values()) / 1e6
