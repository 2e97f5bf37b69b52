"""Combine the estimates of a history's futures into one prediction with a 95% interval."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import polars as pl
from scipy.special import bdtr, stdtrit

from synthehr.stats.metrics import TOP_K

# The columns that hold predictions, as meds-evaluation names them.
RISK = "predicted_boolean_probability"
CLASS = "predicted_categorical_value"
NUMBER = "predicted_float_value"
# The column that is scored for each kind of answer. Top-k accuracy needs the ranked classes, not only the first.
SCORED_COLUMN = {"probability": RISK, "class": "classes", "number": NUMBER}

_TAIL = 0.025  # on each side of a 95% interval


class FutureOutcomes(NamedTuple):
    """What each of some futures says about one task. Every array is [futures]."""

    value: np.ndarray  # the estimated risk, or the number; NaN if the future has no number
    outcome_probability: np.ndarray
    weighted_hours: np.ndarray  # the time to the outcome, times its probability
    undecided_risk: np.ndarray  # what an unfinished future might still have added; 0 for a finished one


@dataclass(frozen=True)
class TaskEstimates:
    """One task's estimates for some histories, filled in as their futures finish."""

    values: np.ndarray  # [histories, futures] each future's `value`; NaN until it is sampled
    # The rest are sums over each history's futures.
    futures: np.ndarray  # [histories]
    outcome_probability: np.ndarray
    weighted_hours: np.ndarray
    unfinished_futures: np.ndarray
    undecided_risk: np.ndarray
    class_probabilities: np.ndarray  # [histories, classes]

    @classmethod
    def empty(cls, histories: int, futures: int, classes: int) -> "TaskEstimates":
        return cls(
            values=np.full((histories, futures), np.nan, np.float32),
            futures=np.zeros(histories),
            outcome_probability=np.zeros(histories),
            weighted_hours=np.zeros(histories),
            unfinished_futures=np.zeros(histories),
            undecided_risk=np.zeros(histories),
            class_probabilities=np.zeros((histories, classes)),
        )

    def add(self, history: np.ndarray, column: np.ndarray, outcomes: FutureOutcomes) -> None:
        """Record finished futures. For each, `history` and `column` give its position in `values`."""
        self.values[history, column] = outcomes.value
        np.add.at(self.futures, history, 1.0)
        np.add.at(self.outcome_probability, history, outcomes.outcome_probability)
        np.add.at(self.weighted_hours, history, outcomes.weighted_hours)
        np.add.at(self.unfinished_futures, history, outcomes.undecided_risk > 0)
        np.add.at(self.undecided_risk, history, outcomes.undecided_risk)


def mean_and_error(values: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return each row's mean, its standard error, and Student's t for a 95% interval. NaN values are left out."""
    count = (~np.isnan(values)).sum(1)
    with np.errstate(invalid="ignore", divide="ignore"):
        mean = np.nansum(values, 1, np.float64) / count
        squared_deviations = np.nansum(np.square(values - mean[:, None]), 1)
        error = np.sqrt(squared_deviations / (count * (count - 1)))
    return mean, error, stdtrit(count - 1, 1 - _TAIL)


def risk_interval(estimates: TaskEstimates) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return each history's risk, with the low and high ends of Wilson's score interval.

    The sample size is the effective one: the number of yes-or-no futures whose mean would have the same standard
    error. The interval covers the noise of sampling, not the model's own errors. Unfinished futures raise its top.
    """
    mean, error, t = mean_and_error(estimates.values)
    risk = mean.clip(0, 1)
    variance = risk * (1 - risk)
    with np.errstate(invalid="ignore", divide="ignore"):
        effective_futures = np.where((error > 0) & (risk < 1), variance / error**2, estimates.futures)
    shrinkage = t**2 / effective_futures
    centre = (risk + shrinkage / 2) / (1 + shrinkage)
    half_width = np.sqrt(shrinkage * (variance + shrinkage / 4)) / (1 + shrinkage)
    low = np.nan_to_num(centre - half_width, nan=0)
    high = np.nan_to_num(centre + half_width, nan=1) + estimates.undecided_risk / estimates.futures
    return risk, low.clip(0, risk), high.clip(risk, 1)


def _median_interval(values: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return each row's median, with the two order statistics that bound its 95% interval. NaN values are left out.

    A number is predicted by the median because one runaway future would spoil a mean.
    """
    ordered = np.sort(values, 1)  # NaN sorts last
    count = (~np.isnan(values)).sum(1)

    def order_statistic(rank: np.ndarray) -> np.ndarray:
        return ordered[np.arange(len(ordered)), rank.astype(int).clip(0, (count - 1).clip(0))]

    median = (order_statistic((count - 1) // 2) + order_statistic(count // 2)) / 2
    # The number of values below the true median is binomial, with probability one half.
    binomial_cdf = bdtr(np.arange(values.shape[1]), count[:, None], 0.5)
    low_rank = (binomial_cdf < _TAIL).sum(1) - 1
    return median, order_statistic(low_rank), order_statistic(count - 1 - low_rank)


def interval_contains(estimates: TaskEstimates, threshold: float) -> np.ndarray:
    """Mark the histories whose risk could still lie on either side of the threshold."""
    _, low, high = risk_interval(estimates)
    return (low < threshold) & (threshold < high)


def _top_classes(estimates: TaskEstimates, names: Sequence[str]) -> dict[str, pl.Series]:
    """Return the columns for each history's likeliest classes, with their probabilities given that one class comes."""
    mass = estimates.class_probabilities
    ranked = np.argsort(-mass, axis=1, kind="stable")[:, : max(TOP_K)]  # [histories, k]
    probabilities = np.take_along_axis(mass, ranked, 1) / mass.sum(1, keepdims=True).clip(1e-300)
    flat = pl.DataFrame(
        {
            "history": np.arange(len(ranked)).repeat(ranked.shape[1]),
            "name": pl.Series(names).gather(ranked.ravel()),
            "probability": probabilities.ravel(),
        }
    )
    possible = pl.col("name", "probability").filter(pl.col("probability") > 0)
    top = flat.group_by("history", maintain_order=True).agg(possible)
    return {CLASS: top["name"].list.first(), "classes": top["name"], "class_probabilities": top["probability"]}


def prediction_table(estimates: TaskEstimates, answer: str, class_names: Sequence[str]) -> pl.DataFrame:
    """Return a row for each history: the prediction, its interval, the expected timing and the futures sampled."""
    if answer == "class":
        table = pl.DataFrame(_top_classes(estimates, class_names))
    elif answer == "number":
        median, low, high = _median_interval(estimates.values)
        mean, _, _ = mean_and_error(estimates.values)
        table = pl.DataFrame({NUMBER: median, "low": low, "high": high, "mean": mean})
    else:
        risk, low, high = risk_interval(estimates)
        table = pl.DataFrame({RISK: risk, "low": low, "high": high})
    total_probability = np.where(estimates.outcome_probability > 0, estimates.outcome_probability, np.nan)
    table = table.with_columns(
        expected_hours=estimates.weighted_hours / total_probability,
        futures=estimates.futures.astype(np.int32),
        unfinished=estimates.unfinished_futures.astype(np.int32),
    )
    return table.cast({pl.Float64: pl.Float32}).fill_nan(None)
