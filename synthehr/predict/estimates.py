"""From each future's estimate to an answer with a 95% interval."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import polars as pl
from scipy.special import bdtr, stdtrit

from synthehr.stats.metrics import TOP_K

RISK, CLASS, NUMBER = "predicted_boolean_probability", "predicted_categorical_value", "predicted_float_value"


@dataclass(frozen=True)
class Drawn:
    """What the futures of some histories say about one task."""

    values: np.ndarray  # [rows, futures] a risk or a number; NaN if not drawn, or if the future has no number
    futures: np.ndarray  # [rows] the rest are sums over a row's futures
    outcomes: np.ndarray
    hours: np.ndarray  # to the outcome, weighted by its chance
    unfinished: np.ndarray  # futures
    undecided: np.ndarray  # the risk that they might still have added
    classes: np.ndarray  # [rows, classes]

    @classmethod
    def empty(cls, rows: int, futures: int, classes: int) -> "Drawn":
        sums = (np.zeros(rows) for _ in range(5))
        return cls(np.full((rows, futures), np.nan, np.float32), *sums, np.zeros((rows, classes)))  # type: ignore[call-arg]

    def put(
        self,
        place: tuple[np.ndarray, np.ndarray],
        values: np.ndarray,
        outcomes: np.ndarray,
        hours: np.ndarray,
        undecided: np.ndarray,
    ) -> None:
        self.values[place] = values
        totals = self.futures, self.outcomes, self.hours, self.unfinished, self.undecided
        for total, amounts in zip(
            totals, (np.ones(len(values)), outcomes, hours, undecided > 0, undecided), strict=True
        ):
            np.add.at(total, place[0], amounts)


def mean_and_error(values: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return each row's mean, its standard error and Student's 95% factor. NaN values are left out."""
    count = (~np.isnan(values)).sum(1)
    with np.errstate(invalid="ignore", divide="ignore"):
        mean = np.nansum(values, 1, np.float64) / count
        error = np.sqrt(np.nansum(np.square(values - mean[:, None]), 1) / (count * (count - 1)))
    return mean, error, stdtrit(count - 1, 0.975)


def risk_interval(drawn: Drawn) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the risk and Wilson's interval, for as many counted futures as would vary this much.

    The interval covers the noise of sampling, not the model's own errors. Unfinished futures raise its top.
    """
    mean, error, z = mean_and_error(drawn.values)
    risk = mean.clip(0, 1)
    with np.errstate(invalid="ignore", divide="ignore"):
        worth = np.where((error > 0) & (risk < 1), risk * (1 - risk) / error**2, drawn.futures)
    slack = z**2 / worth
    middle, half = (risk + slack / 2) / (1 + slack), np.sqrt(slack * (risk * (1 - risk) + slack / 4)) / (1 + slack)
    low, high = np.nan_to_num(middle - half, nan=0), np.nan_to_num(middle + half, nan=1)
    return risk, low.clip(0, risk), (high + drawn.undecided / drawn.futures).clip(risk, 1)


def _median_interval(values: np.ndarray) -> list[np.ndarray]:
    """Return each row's median and the order statistics around it. One runaway future would spoil a mean."""
    ordered, count = np.sort(values, 1), (~np.isnan(values)).sum(1)

    def nth(place: np.ndarray) -> np.ndarray:
        return ordered[np.arange(len(ordered)), place.astype(int).clip(0, (count - 1).clip(0))]

    outer = (bdtr(np.arange(values.shape[1]), count[:, None], 0.5) < 0.025).sum(1) - 1  # a binomial quantile
    return [(nth((count - 1) // 2) + nth(count // 2)) / 2, nth(outer), nth(count - 1 - outer)]


def near(results: Sequence[Drawn], threshold: float | None, rows: int) -> np.ndarray:
    """Mark the rows where some risk could still lie on either side of the threshold."""
    unsure = np.zeros(rows, bool)
    for _, low, high in map(risk_interval, results) if threshold else ():
        unsure |= (low < threshold) & (threshold < high)
    return unsure


def _ranked(drawn: Drawn, names: Sequence[str]) -> dict[str, pl.Series]:
    """Rank the classes, given that one of them comes."""
    order = np.argsort(-drawn.classes, axis=1, kind="stable")[:, : max(TOP_K)]
    shares = np.take_along_axis(drawn.classes, order, 1) / drawn.classes.sum(1, keepdims=True).clip(1e-300)
    cells = pl.DataFrame({"row": np.arange(len(order)).repeat(order.shape[1]), "share": shares.ravel()})
    cells = cells.with_columns(name=pl.Series(names).gather(order.ravel()))
    top = cells.group_by("row", maintain_order=True).agg(pl.col("name", "share").filter(pl.col("share") > 0))
    return {CLASS: top["name"].list.first(), "classes": top["name"], "class_probabilities": top["share"]}


def answers(drawn: Drawn, answer: str, classes: Sequence[str]) -> pl.DataFrame:
    """Return one row a history: the prediction, its interval, the expected timing and the futures spent."""
    columns: dict[str, np.ndarray] | dict[str, pl.Series]
    if answer == "class":
        columns = _ranked(drawn, classes)
    elif answer == "number":
        columns = dict(zip((NUMBER, "low", "high"), _median_interval(drawn.values), strict=True))
        columns["mean"] = mean_and_error(drawn.values)[0]
    else:
        columns = dict(zip((RISK, "low", "high"), risk_interval(drawn), strict=True))
    table = pl.DataFrame(columns).with_columns(
        expected_hours=drawn.hours / np.where(drawn.outcomes > 0, drawn.outcomes, np.nan),
        futures=drawn.futures.astype(np.int32),
        unfinished=drawn.unfinished.astype(np.int32),
    )
    return table.cast({pl.Float64: pl.Float32}).fill_nan(None)
