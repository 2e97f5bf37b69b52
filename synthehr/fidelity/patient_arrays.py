"""Patients' events as arrays, which the features and the distances are computed from."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import polars as pl
from scipy import sparse

from synthehr.cohort.profile import Profile, has_role
from synthehr.cohort.read import CODE, ID, TIME, VALUE, Cohort
from synthehr.cohort.strata import record_starts
from synthehr.conventions import HOUR, MIN_PEOPLE

SAMPLE_PATIENTS, SAMPLE_EVENTS = 20_000, 5_000_000
MOST_MEASURED = 100


def bounded_sample(cohort: Cohort) -> Cohort:
    """Return the cohort, or a seeded sample of it that fits in memory."""
    return cohort.sample(min(SAMPLE_PATIENTS, SAMPLE_EVENTS * len(cohort) // max(cohort.events, 1)))


@dataclass(frozen=True)
class CommonCodes:
    """The codes that enough training people have, most people first."""

    common: tuple[str, ...]
    measured: tuple[str, ...]  # the commonest of those with values


def common_codes(events: pl.DataFrame, subjects: pl.DataFrame) -> CommonCodes:
    """Choose codes from training events. `subjects` gives each subject_id its person."""
    person = pl.col("person")
    census = (
        events.group_by(ID, CODE)
        .agg(valued=VALUE.count() > 0)
        .join(subjects.select(ID, person), on="subject_id")
        .group_by(CODE)
        .agg(common=person.n_unique(), measured=person.filter("valued").n_unique())
    )
    common, measured = (
        tuple(census.filter(pl.col(people) >= MIN_PEOPLE).sort(people, CODE, descending=[True, False])["code"])
        for people in ("common", "measured")
    )
    return CommonCodes(common, measured[:MOST_MEASURED])


@dataclass(frozen=True)
class Observations:
    """Observations of one quantity, in order of patient and time."""

    row: np.ndarray  # whose each one is
    value: np.ndarray

    @classmethod
    def one_each(cls, value: np.ndarray) -> "Observations":
        row = np.flatnonzero(~np.isnan(value))
        return cls(row, value[row])

    def changes(self) -> "Observations":
        """Return the steps between one patient's successive observations."""
        same = self.row[1:] == self.row[:-1]
        return Observations(self.row[1:][same], np.diff(self.value)[same])

    def each(self, reduce: np.ufunc, patients: int) -> np.ndarray:
        """Reduce each patient's observations to one number, NaN where there are none."""
        result = np.full(patients, np.nan)
        firsts = np.flatnonzero(np.diff(self.row, prepend=-1))
        result[self.row[firsts]] = reduce.reduceat(self.value, firsts)
        return result

    def mean(self, patients: int) -> np.ndarray:
        return self.each(np.add, patients) / np.maximum(np.bincount(self.row, minlength=patients), 1)


@dataclass(frozen=True)
class PatientArrays:
    """Patients are rows, in order of subject_id. Clinical events are those from the start of the record on."""

    codes: CommonCodes
    patients: pl.DataFrame  # subject_id, start, age, death (hours from the start)
    counts: sparse.csr_array  # (patients, common codes + 1): the last column pools every other code
    hours: Observations  # of each clinical event, from the start
    code: np.ndarray  # of each clinical event, as a column of `counts`
    values: dict[str, Observations]  # of each measured code

    def __len__(self) -> int:
        return self.patients.height

    @cached_property
    def events(self) -> np.ndarray:
        return self.counts.sum(axis=1).astype(float)

    @cached_property
    def span(self) -> np.ndarray:
        """Hours from the first clinical event to the last."""
        return self.hours.each(np.maximum, len(self))

    @cached_property
    def gaps(self) -> Observations:
        """Hours between successive instants."""
        steps = self.hours.changes()
        later = steps.value > 0
        return Observations(steps.row[later], np.round(steps.value[later] * HOUR, 3) / HOUR)  # so that equal gaps tie

    @cached_property
    def start_hour(self) -> np.ndarray:
        start = self.patients["start"].dt
        return (start.hour() + start.minute() / 60).to_numpy().astype(float)

    def having(self, selector: pl.Expr) -> np.ndarray:
        """Say which patients have a common code that the expression selects."""
        chosen = pl.DataFrame({"code": self.codes.common}, {"code": pl.String}).with_columns(chosen=selector)["chosen"]
        return self.counts @ np.append(chosen.to_numpy(), False).astype(np.float32) > 0


def _numbered(codes: tuple[str, ...]) -> pl.Expr:
    return CODE.cast(pl.Enum(codes), strict=False).to_physical().cast(pl.Int32).fill_null(len(codes))


def patient_arrays(events: pl.DataFrame, codes: CommonCodes, profile: Profile) -> PatientArrays:
    """Arrange whole, sorted patients."""
    deaths = events.filter(has_role(profile.death)).group_by(ID).agg(death=TIME.min())
    patients = record_starts(events, profile).join(deaths, on="subject_id", how="left", maintain_order="left")
    row = events["subject_id"].rle_id().cast(pl.Int32)
    start = pl.lit(patients["start"].gather(row))
    table = events.select(
        row=row,
        code=_numbered(codes.common),
        measured=_numbered(codes.measured),
        hours=(TIME - start).dt.total_microseconds() / (HOUR * 1e6),
        value=VALUE,
    )
    shape = patients.height, len(codes.common) + 1
    counts = sparse.csr_array((np.ones(len(row), np.float32), (row.to_numpy(), table["code"].to_numpy())), shape)
    clinical = table.select("row", "code", "hours").filter(pl.col("hours") >= 0)
    valued = table.select("measured", "row", "value").drop_nulls().partition_by("measured", as_dict=True)
    parts = (valued.get((number,), table.clear()) for number in range(len(codes.measured)))
    death = ((pl.col("death") - pl.col("start")).dt.total_seconds() / HOUR).clip(0)
    return PatientArrays(
        codes,
        patients.select(ID, "start", "age", death=death),
        counts,
        Observations(clinical["row"].to_numpy(), clinical["hours"].to_numpy()),
        clinical["code"].to_numpy(),
        {
            code: Observations(part["row"].to_numpy(), part["value"].to_numpy().astype(float))
            for code, part in zip(codes.measured, parts, strict=True)
        },
    )
