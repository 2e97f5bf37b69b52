"""Unigram R² and DimWise R², as Renc (2025) defines them, counted exactly and batch by batch."""

from collections.abc import Iterable

import numpy as np
import polars as pl

from synthehr.cohort.read import CODE, ID, Cohort

COUNT = pl.col("count")


def r2(real: np.ndarray, other: np.ndarray) -> np.ndarray:
    """Return 1 − Σ(real − other)² / Σ(real − mean of real)² along the last axis.

    Where `real` does not vary the ratio is undefined; the result is then 1 for a perfect match and 0 otherwise.
    """
    error = np.square(real - other).sum(-1)
    spread = np.square(real - real.mean(-1, keepdims=True)).sum(-1)
    rounding = 1e-20 * np.square(real).sum(-1)
    return np.where(spread > rounding, 1 - error / np.maximum(spread, 1e-300), error <= rounding)


def shares(amounts: np.ndarray) -> np.ndarray:
    """Scale the last axis to sum to 1. Nothing at all stays nothing."""
    total = amounts.sum(-1, keepdims=True)
    return amounts / np.where(total > 0, total, 1)


def share_r2(real: np.ndarray, other: np.ndarray) -> np.ndarray:
    return r2(shares(real), shares(other))


def code_counts(events: pl.DataFrame) -> pl.DataFrame:
    """Return subject_id, key (the code) and count."""
    return events.group_by(ID, key=CODE).agg(count=pl.len().cast(pl.Int64))


def with_share(counts: pl.DataFrame) -> pl.DataFrame:
    """Add each key's share within its patient."""
    return counts.with_columns(share=COUNT / COUNT.sum().over(ID))


def _totals(batches: Iterable[pl.DataFrame]) -> pl.DataFrame:
    totals = pl.DataFrame(schema={"key": pl.String, "count": pl.Int64, "share": pl.Float64})
    for events in batches:
        totals = pl.concat([totals, with_share(code_counts(events)).select(totals.columns)]).group_by("key").sum()
    return totals


def headline_r2(real: Cohort, synthetic: Cohort) -> dict[str, float]:
    """Return `unigram_r2` and `dimwise_r2` over the MEDS codes of either cohort. `real` is the training patients."""
    both = _totals(real.batches()).join(_totals(synthetic.batches()), on="key", how="full", coalesce=True)
    both = both.fill_null(0).sort("key")
    return {
        name: round(float(share_r2(both[column].to_numpy(), both[f"{column}_right"].to_numpy())), 6)
        for name, column in (("unigram_r2", "count"), ("dimwise_r2", "share"))
    }
