"""Tabular features for classifiers, one row a patient: from a whole record, or from its history up to a time.

A column is named `KIND: SOURCE`, where the source is a code or `record`. A number that a patient lacks is NaN.
"""

from collections.abc import Iterator

import numpy as np
import polars as pl

from synthehr.cohort.histories import PREDICTION_TIME, history_batches
from synthehr.cohort.profile import Profile
from synthehr.conventions import HOUR
from synthehr.fidelity.patient_arrays import CommonCodes, Observations, PatientArrays, patient_arrays

MAX_COUNTED_CODES = 300
RECORD = "record"  # the source of a feature that describes the whole record
_FLOAT32_MAX = float(np.finfo(np.float32).max)


def _share_unchanged(changes: Observations, patients: int) -> np.ndarray:
    """Return the share of each patient's `changes` that are exactly 0."""
    return Observations(changes.row, (changes.value == 0).astype(float)).mean(patients)


def _record_features(arrays: PatientArrays) -> dict[str, np.ndarray]:
    """Describe each record's size and timing, by kind of feature."""
    patients = len(arrays)
    gaps = arrays.gaps
    log_gaps = Observations(gaps.row, np.log(gaps.value.clip(1e-9)))
    instants = np.bincount(gaps.row, minlength=patients) + 1
    return {
        "age": arrays.age,
        "events": arrays.event_counts,
        "distinct codes": np.diff(arrays.counts.indptr),  # the stored entries of each row
        "events per instant": arrays.event_counts / instants,
        "duration": arrays.span_hours,
        "time of day": arrays.start_hour,
        "typical gap": log_gaps.mean(patients),
        "longest gap": gaps.reduce(np.maximum, patients),
        "shortest gap": gaps.reduce(np.minimum, patients),
        "repeated gaps": _share_unchanged(gaps.changes(), patients),
    }


def _value_features(values: Observations, patients: int) -> dict[str, np.ndarray]:
    """Describe each patient's values of one code, by kind of feature."""
    changes = values.changes()
    return {
        "mean value": values.mean(patients),
        "lowest value": values.reduce(np.minimum, patients),
        "highest value": values.reduce(np.maximum, patients),
        "last value": values.last(patients),
        "drift": changes.reduce(np.add, patients),
        "size of change": Observations(changes.row, np.abs(changes.value)).mean(patients),
        "repeated values": _share_unchanged(changes, patients),
    }


def _columns(arrays: PatientArrays) -> Iterator[tuple[str, str, np.ndarray]]:
    """Yield each feature's kind, source and column."""
    for kind, column in _record_features(arrays).items():
        yield kind, RECORD, column
    counted = arrays.codes.common[:MAX_COUNTED_CODES]
    for code, column in zip(counted, arrays.counts[:, : len(counted)].toarray().T, strict=True):
        yield "count", code, column
    for code, values in arrays.values.items():
        for kind, column in _value_features(values, len(arrays)).items():
            yield kind, code, column


def feature_table(arrays: PatientArrays) -> pl.DataFrame:
    """Return Float32 features, a row for each of `arrays.patients`. The columns depend on `arrays.codes` alone."""
    return pl.DataFrame(
        {
            f"{kind}: {source}": np.clip(column, -_FLOAT32_MAX, _FLOAT32_MAX).astype(np.float32)
            for kind, source, column in _columns(arrays)
        }
    )


def history_features(events: pl.DataFrame, at: pl.DataFrame, codes: CommonCodes, profile: Profile) -> pl.DataFrame:
    """Return features for each row of `at` (subject_id, prediction_time), in order, from what was known by then.

    One more feature gives the hours since the record's start. A row with no history is all NaN.
    """
    elapsed_hours = ((PREDICTION_TIME - pl.col("start")).dt.total_seconds() / HOUR).cast(pl.Float32)
    tables = []
    for times, histories in history_batches(events, at, profile):
        # In `histories`, the subject_id is the number of the row of `times` that the history belongs to.
        arrays = patient_arrays(histories, codes, profile)
        features = arrays.patients.select("start", row="subject_id").hstack(feature_table(arrays))
        rows = times.select(PREDICTION_TIME, row=pl.int_range(pl.len()))
        table = rows.join(features, on="row", how="left", maintain_order="left")
        table = table.with_columns(elapsed_hours.alias(f"elapsed: {RECORD}"))
        tables.append(table.drop("row", "prediction_time", "start"))
    return pl.concat(tables).fill_null(np.nan)
