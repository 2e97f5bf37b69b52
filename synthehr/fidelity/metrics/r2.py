"""Unigram R² and DimWise R², as Renc (2025) defines them, counted exactly and batch by batch.

Unigram R² compares each code's share of all events. DimWise R² compares its share within a patient, averaged over
patients.
"""

import numpy as np
import polars as pl

from synthehr.cohort.read import CODE, ID, Cohort

KEY = pl.col("key")  # a code or a token
COUNT = pl.col("count")


def r2(real: np.ndarray, other: np.ndarray) -> np.ndarray:
    """Return 1 − Σ(real − other)² / Σ(real − mean of real)² along the last axis.

    Where `real` does not vary the ratio is undefined; the result is then 1 for a perfect match and 0 otherwise.
    """
    error = np.square(real - other).sum(-1)
    spread = np.square(real - real.mean(-1, keepdims=True)).sum(-1)
    tolerance = 1e-20 * np.square(real).sum(-1)  # for rounding errors
    real_varies = spread > tolerance
    is_perfect_match = error <= tolerance
    return np.where(real_varies, 1 - error / np.maximum(spread, 1e-300), is_perfect_match)


def shares(amounts: np.ndarray) -> np.ndarray:
    """Scale the last axis to sum to 1. All zeros stay zeros."""
    total = amounts.sum(-1, keepdims=True)
    return amounts / np.where(total > 0, total, 1)


def share_r2(real: np.ndarray, other: np.ndarray) -> np.ndarray:
    """Return the R² between the shares of two arrays of amounts, along the last axis."""
    return r2(shares(real), shares(other))


def code_counts(events: pl.DataFrame) -> pl.DataFrame:
    """Count each patient's events of each code, as subject_id, key (the code) and count."""
    return events.group_by(ID, key=CODE).agg(count=pl.len().cast(pl.Int64))


def with_share(counts: pl.DataFrame) -> pl.DataFrame:
    """Add the column `share`: each key's count over the total count of its patient."""
    return counts.with_columns(share=COUNT / COUNT.sum().over(ID))


def _code_totals(cohort: Cohort) -> pl.DataFrame:
    """Return each code as `key`, with its count and its share within a patient, both summed over the cohort."""
    totals = pl.DataFrame(schema={"key": pl.String, "count": pl.Int64, "share": pl.Float64})
    for events in cohort.batches():
        batch = with_share(code_counts(events)).select(totals.columns)
        totals = pl.concat([totals, batch]).group_by(KEY).sum()
    return totals


def headline_r2(real: Cohort, synthetic: Cohort) -> dict[str, float]:
    """Return `unigram_r2` and `dimwise_r2` over the MEDS codes of either cohort. `real` is the training patients."""
    both = _code_totals(real).join(_code_totals(synthetic), on="key", how="full", coalesce=True, suffix="_synthetic")
    both = both.fill_null(0).sort(KEY)

    def r2_of(column: str) -> float:
        return round(float(share_r2(both[column].to_numpy(), both[f"{column}_synthetic"].to_numpy())), 6)

    return {"unigram_r2": r2_of("count"), "dimwise_r2": r2_of("share")}
