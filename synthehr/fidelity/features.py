"""One row of numbers a patient, for classifiers: from a whole record, or from its history up to a time.

A column is named `KIND: SOURCE`, where the source is a code or `record`. A number that a patient lacks is NaN.
"""

from collections.abc import Iterator

import numpy as np
import polars as pl

from synthehr.cohort.histories import PREDICTION_TIME, history_batches
from synthehr.cohort.profile import Profile
from synthehr.conventions import HOUR
from synthehr.fidelity.patient_arrays import CommonCodes, Observations, PatientArrays, patient_arrays

MOST_COUNTED = 300
RECORD = "record"
_LARGEST = float(np.finfo(np.float32).max)


def _of_record(records: PatientArrays) -> dict[str, np.ndarray]:
    n, gaps = len(records), records.gaps
    instants = np.bincount(gaps.row, minlength=n) + 1
    return {
        "age": records.patients["age"].to_numpy(),
        "events": records.events,
        "distinct codes": np.diff(records.counts.indptr),
        "events per instant": records.events / instants,
        "duration": records.span,
        "time of day": records.start_hour,
        "typical gap": Observations(gaps.row, np.log(gaps.value.clip(1e-9))).mean(n),
        "longest gap": gaps.each(np.maximum, n),
        "shortest gap": gaps.each(np.minimum, n),
        "repeated gaps": _unchanged(gaps.changes(), n),
    }


def _unchanged(changes: Observations, patients: int) -> np.ndarray:
    return Observations(changes.row, (changes.value == 0).astype(float)).mean(patients)


def _of_values(values: Observations, patients: int) -> dict[str, np.ndarray]:
    changes, last = values.changes(), np.full(patients, np.nan)
    ends = np.flatnonzero(np.diff(values.row, append=-1))
    last[values.row[ends]] = values.value[ends]
    return {
        "mean value": values.mean(patients),
        "lowest value": values.each(np.minimum, patients),
        "highest value": values.each(np.maximum, patients),
        "last value": last,
        "drift": changes.each(np.add, patients),
        "size of change": Observations(changes.row, np.abs(changes.value)).mean(patients),
        "repeated values": _unchanged(changes, patients),
    }


def _columns(records: PatientArrays) -> Iterator[tuple[str, str, np.ndarray]]:
    for kind, column in _of_record(records).items():
        yield kind, RECORD, column
    counted = records.codes.common[:MOST_COUNTED]
    for code, column in zip(counted, records.counts[:, : len(counted)].toarray().T, strict=True):
        yield "count", code, column
    for code, values in records.values.items():
        for kind, column in _of_values(values, len(records)).items():
            yield kind, code, column


def feature_table(records: PatientArrays) -> pl.DataFrame:
    """Return Float32 features, a row for each of `records.patients`. The columns depend on `records.codes` alone."""
    return pl.DataFrame(
        {
            f"{kind}: {source}": np.clip(column, -_LARGEST, _LARGEST).astype(np.float32)
            for kind, source, column in _columns(records)
        }
    )


def history_features(events: pl.DataFrame, at: pl.DataFrame, codes: CommonCodes, profile: Profile) -> pl.DataFrame:
    """Return features for each row of `at` (subject_id, prediction_time), in order, from what was known by then."""
    tables, elapsed = [], ((PREDICTION_TIME - pl.col("start")).dt.total_seconds() / HOUR).cast(pl.Float32)
    for part, known in history_batches(events, at, profile):
        records = patient_arrays(known, codes, profile)
        found = records.patients.select("start", row="subject_id").hstack(feature_table(records))
        table = part.select(PREDICTION_TIME, row=pl.int_range(pl.len())).join(
            found, on="row", how="left", maintain_order="left"
        )
        tables.append(table.select(pl.exclude("row", "prediction_time", "start"), elapsed.alias(f"elapsed: {RECORD}")))
    return pl.concat(tables).fill_null(np.nan)
