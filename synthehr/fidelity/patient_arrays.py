"""Arrange patients' events as arrays, from which the features and the sampled figures are computed."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import polars as pl
from scipy import sparse

from synthehr.cohort.people.count import count_people
from synthehr.cohort.profile import Profile, has_role
from synthehr.cohort.read import CODE, ID, TIME, VALUE, Cohort
from synthehr.cohort.strata import record_starts
from synthehr.conventions import HOUR, MIN_PEOPLE

# The most of a cohort that is held in memory as arrays.
SAMPLE_PATIENTS = 20_000
SAMPLE_EVENTS = 5_000_000
MAX_MEASURED_CODES = 100


def bounded_sample(cohort: Cohort) -> Cohort:
    """Return the cohort, or a seeded sample of it that fits in memory."""
    patients_that_fit = SAMPLE_EVENTS * len(cohort) // max(cohort.events, 1)
    return cohort.sample(min(SAMPLE_PATIENTS, patients_that_fit))


def distinct_people(rows: np.ndarray, people: np.ndarray) -> int:
    """Count the distinct people among the patients `rows`, which may repeat. `people` gives each patient's person."""
    is_present = np.bincount(rows, minlength=len(people)) > 0
    return len(np.unique(people[is_present]))


def count_matrix(rows: np.ndarray, keys: np.ndarray, shape: tuple[int, int]) -> sparse.csr_array:
    """Return a (patients, keys) matrix that counts how often each pair of a row and a key occurs."""
    return sparse.csr_array((np.ones(len(rows), np.float32), (rows, keys)), shape)


@dataclass(frozen=True)
class CommonCodes:
    """The codes that at least MIN_PEOPLE training people have, those with the most people first."""

    common: tuple[str, ...]
    measured: tuple[str, ...]  # the commonest of those that as many people have with a value


def common_codes(events: pl.DataFrame, subjects: pl.DataFrame) -> CommonCodes:
    """Choose the common codes of training events. `subjects` gives each subject_id its person."""
    subject_codes = events.group_by(ID, CODE).agg(has_value=VALUE.count() > 0)
    person_codes = subject_codes.join(subjects.select(ID, "person"), on="subject_id")
    counts = count_people(person_codes, "code", people_with_value=pl.col("has_value"))

    def ranked_by(column: str) -> tuple[str, ...]:
        enough = counts.filter(pl.col(column) >= MIN_PEOPLE)
        return tuple(enough.sort(column, CODE, descending=[True, False])["code"])

    return CommonCodes(ranked_by("people"), ranked_by("people_with_value")[:MAX_MEASURED_CODES])


@dataclass(frozen=True)
class Observations:
    """Observations of one quantity, such as a lab's values, in order of patient and time."""

    row: np.ndarray  # the patient of each
    value: np.ndarray

    @classmethod
    def one_per_patient(cls, value: np.ndarray) -> "Observations":
        """Make observations of an array with one entry a patient, leaving out the NaNs."""
        row = np.flatnonzero(~np.isnan(value))
        return cls(row, value[row])

    def changes(self) -> "Observations":
        """Return the differences between each patient's successive observations."""
        same_patient = self.row[1:] == self.row[:-1]
        return Observations(self.row[1:][same_patient], np.diff(self.value)[same_patient])

    def reduce(self, ufunc: np.ufunc, patients: int) -> np.ndarray:
        """Reduce each patient's observations to one number with a ufunc such as `np.maximum`; NaN if there are none."""
        result = np.full(patients, np.nan)
        firsts = np.flatnonzero(np.diff(self.row, prepend=-1))
        result[self.row[firsts]] = ufunc.reduceat(self.value, firsts)
        return result

    def mean(self, patients: int) -> np.ndarray:
        """Return each patient's mean observation; NaN if there are none."""
        return self.reduce(np.add, patients) / np.maximum(np.bincount(self.row, minlength=patients), 1)

    def last(self, patients: int) -> np.ndarray:
        """Return each patient's latest observation; NaN if there are none."""
        result = np.full(patients, np.nan)
        lasts = np.flatnonzero(np.diff(self.row, append=-1))
        result[self.row[lasts]] = self.value[lasts]
        return result


@dataclass(frozen=True)
class PatientArrays:
    """Patients as rows, in order of subject_id. Their clinical events are those from the start of the record on."""

    codes: CommonCodes
    patients: pl.DataFrame  # subject_id, start, age, death (hours from the start)
    counts: sparse.csr_array  # (patients, common codes + 1): the last column pools every other code
    event_hours: Observations  # of each clinical event, from the start
    event_code: np.ndarray  # of each clinical event, as a column of `counts`
    values: dict[str, Observations]  # of each measured code

    def __len__(self) -> int:
        return self.patients.height

    @property
    def age(self) -> np.ndarray:
        """Years at the start of each record; NaN if unknown."""
        return self.patients["age"].to_numpy()

    @property
    def common_counts(self) -> sparse.csr_array:
        """`counts` without its column of pooled codes."""
        return self.counts[:, :-1]

    @cached_property
    def event_counts(self) -> np.ndarray:
        return self.counts.sum(axis=1).astype(float)

    @cached_property
    def span_hours(self) -> np.ndarray:
        """Hours from each patient's first clinical event to the last."""
        return self.event_hours.reduce(np.maximum, len(self))

    @cached_property
    def gaps(self) -> Observations:
        """Hours between successive instants. They are rounded to milliseconds, so that equal gaps tie."""
        steps = self.event_hours.changes()
        time_passes = steps.value > 0
        seconds = np.round(steps.value[time_passes] * HOUR, 3)
        return Observations(steps.row[time_passes], seconds / HOUR)

    @cached_property
    def start_hour(self) -> np.ndarray:
        """The time of day at which each record starts, in hours."""
        start = self.patients["start"].dt
        return (start.hour() + start.minute() / 60).to_numpy().astype(float)

    def having(self, selector: pl.Expr) -> np.ndarray:
        """Mark the patients who have a common code that the expression selects."""
        codes = pl.DataFrame({"code": self.codes.common}, {"code": pl.String})
        selected = codes.with_columns(selected=selector)["selected"].to_numpy()
        selected_columns = np.append(selected, False)  # never the column of pooled codes
        return (self.counts @ selected_columns.astype(np.float32)) > 0


def _code_index(codes: tuple[str, ...]) -> pl.Expr:
    """Give each event its code's index in `codes`, or `len(codes)` if it is not among them."""
    return CODE.cast(pl.Enum(codes), strict=False).to_physical().cast(pl.Int32).fill_null(len(codes))


def patient_arrays(events: pl.DataFrame, codes: CommonCodes, profile: Profile) -> PatientArrays:
    """Arrange events as arrays. They must be sorted, and hold whole patients."""
    deaths = events.filter(has_role(profile.death)).group_by(ID).agg(death=TIME.min())
    patients = record_starts(events, profile).join(deaths, on="subject_id", how="left", maintain_order="left")
    death_hours = ((pl.col("death") - pl.col("start")).dt.total_seconds() / HOUR).clip(0)

    row = events["subject_id"].rle_id().cast(pl.Int32)
    start = pl.lit(patients["start"].gather(row))
    table = events.select(
        row=row,
        code=_code_index(codes.common),
        measured=_code_index(codes.measured),
        hours=(TIME - start).dt.total_microseconds() / (HOUR * 1e6),
        value=VALUE,
    )
    counts = count_matrix(row.to_numpy(), table["code"].to_numpy(), (patients.height, len(codes.common) + 1))
    clinical = table.select("row", "code", "hours").filter(pl.col("hours") >= 0)

    by_measured_code = table.select("measured", "row", "value").drop_nulls().partition_by("measured", as_dict=True)
    values = {}
    for index, code in enumerate(codes.measured):
        part = by_measured_code.get((index,), table.clear())
        values[code] = Observations(part["row"].to_numpy(), part["value"].to_numpy().astype(float))

    return PatientArrays(
        codes=codes,
        patients=patients.select(ID, "start", "age", death=death_hours),
        counts=counts,
        event_hours=Observations(clinical["row"].to_numpy(), clinical["hours"].to_numpy()),
        event_code=clinical["code"].to_numpy(),
        values=values,
    )
