"""Whom to predict for, and when: a task's own times, or those of a MEDS label file."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import polars as pl

from synthehr.cohort.histories import PREDICTION_TIME, history_sizes
from synthehr.cohort.layout import parquet_files
from synthehr.cohort.profile import Profile, has_role
from synthehr.cohort.read import CODE, HELD_OUT, ID, SCHEMA, SPLITS, TIME, TRAIN, TUNING, Cohort, reading
from synthehr.errors import InputError
from synthehr.predict.labels import START, prediction_times, true_labels, with_starts
from synthehr.predict.task import Task

log = logging.getLogger(__name__)

_GIVEN = {"boolean_value": pl.Boolean, "float_value": pl.Float32, "categorical_value": pl.String}


def _read_labels(file: Path) -> pl.DataFrame:
    with reading(file):
        table = pl.read_parquet(file, glob=False, hive_partitioning=False)
    if "subject_id" not in table.columns:
        table = table.rename({"patient_id": "subject_id"}, strict=False)
    if "integer_value" in table.columns and not table.get_column("float_value", default=pl.Series()).count():
        table = table.with_columns(float_value="integer_value")
    table = table.with_columns(pl.selectors.float().fill_nan(None))  # NaN is no answer either
    types = table.schema
    if not (types.get("subject_id", pl.Null).is_integer() and types.get("prediction_time") in (pl.Datetime, pl.Date)):
        raise InputError(f"{file} needs whole numbers in `subject_id` and timestamps in `prediction_time`.")
    if table["subject_id"].has_nulls() or table["prediction_time"].has_nulls():
        raise InputError(f"{file} has rows with no `subject_id` or `prediction_time`; fill them in or remove them.")
    given = [pl.col(name).cast(dtype) for name, dtype in _GIVEN.items() if name in types and table[name].count()]
    with reading(file):
        return table.select(ID.cast(pl.Int64), PREDICTION_TIME.cast(SCHEMA["time"]), *given)


def read_labels(path: str | Path, cohort: Cohort) -> pl.DataFrame:
    """Read a MEDS label file, or a folder of them, keeping the rows about the cohort's subjects."""
    path = Path(path)
    files = parquet_files(path) if path.is_dir() else [path]
    if not files:
        raise InputError(f"{path} has no parquet files.")
    labels = pl.concat(map(_read_labels, files), how="diagonal")
    kept = labels.filter(ID.is_in(cohort.subjects["subject_id"].implode()))
    if kept.is_empty():
        raise InputError(f"No row of {path} is about a subject of the data; pass the MEDS folder it is for as --data.")
    if kept.height < labels.height:
        log.warning(f"{labels.height - kept.height:,} rows of {path} are about other subjects, and are left out.")
    return kept


def choose_patients(cohort: Cohort, split: str | None, labels: pl.DataFrame | None = None) -> Cohort:
    """Take a split. The default is whoever has labels, or else the held-out patients, or else everyone."""
    if split not in (None, "all", *SPLITS):
        raise InputError(f"--split must be all, {', '.join(SPLITS)}, not `{split}`.")
    if labels is not None:
        cohort = cohort.only(labels["subject_id"])
    if split == "all" or (split is None and (labels is not None or not len(cohort.split(HELD_OUT)))):
        return cohort
    if not len(chosen := cohort.split(split or HELD_OUT)):
        raise InputError(f"None of the patients is in the `{split}` split; pass --split all.")
    return chosen


def _extents(cohort: Cohort) -> pl.DataFrame:
    return pl.concat(events.group_by(ID).agg(first=TIME.min(), last=TIME.max()) for events in cohort.batches())


def _recognised(cohort: Cohort, real: Cohort) -> pl.DataFrame:
    """Return the rows of `real.subjects` that are also in the cohort.

    Ids alone do not tell, since two hospitals may both count from 1; a record must also begin or end alike.
    """
    real = real.only(cohort.subjects["subject_id"])
    if cohort.root == real.root or not len(real):
        return real.subjects
    both = _extents(real).join(_extents(cohort.only(real.subjects["subject_id"])), on="subject_id")
    same = both.filter((pl.col("first") == pl.col("first_right")) | (pl.col("last") == pl.col("last_right")))
    return real.subjects.join(same, on="subject_id", how="semi")


def seen_in_training(cohort: Cohort, real: Cohort) -> pl.DataFrame:
    """Return subject_id and `seen_in` (train or tuning) for the patients that shaped the run's models."""
    return _recognised(cohort, real.split(TRAIN, TUNING)).select(ID, seen_in="split")


def with_known_people(cohort: Cohort, real: Cohort) -> Cohort:
    """Group the subjects that the run knows by its person map, which the data that they came from does not hold."""
    if real.people == len(real):
        return cohort
    known = _recognised(cohort, real).select(ID, "person")
    return replace(cohort, subjects=cohort.subjects.update(known, on="subject_id"))


def _groups(events: pl.DataFrame, profile: Profile) -> pl.DataFrame:
    codes = events.select(CODE.unique()).filter(has_role(profile.sex) | has_role(profile.race))["code"]
    sex = pl.when(has_role(profile.female)).then(pl.lit("female")).when(has_role(profile.male)).then(pl.lit("male"))
    stated = events.filter(CODE.is_in(codes.implode())).group_by(ID)
    return stated.agg(sex=sex.drop_nulls().first(), race=CODE.filter(has_role(profile.race)).first())


def cases_in(events: pl.DataFrame, task: Task, profile: Profile, labels: pl.DataFrame | None = None) -> pl.DataFrame:
    """Return one batch's prediction times with their true answers. A label file's own answers take precedence."""
    if labels is None:
        at = prediction_times(events, task, profile)
    else:
        at = labels.filter(ID.is_in(events["subject_id"].unique().implode()))
        at = with_starts(events, at, task, profile).with_columns(START.fill_null(PREDICTION_TIME))
    cases = true_labels(events, at, task, profile).with_columns(known=history_sizes(events, at))
    return cases.with_columns(at[task.column]) if task.column in at.columns else cases


def find_cases(
    cohort: Cohort, tasks: Sequence[Task], profile: Profile, labels: pl.DataFrame | None = None
) -> dict[str, pl.DataFrame]:
    """Return each task's cases, with their person, sex and race: in the label file's order, or by subject and time."""
    labels = None if labels is None else labels.with_row_index("line")
    parts: dict[str, list[pl.DataFrame]] = {task.name: [] for task in tasks}
    for events in cohort.batches():
        groups = _groups(events, profile)
        for task in tasks:
            parts[task.name].append(cases_in(events, task, profile, labels).join(groups, on="subject_id", how="left"))
    people, order = cohort.subjects.select(ID, "person"), [ID, PREDICTION_TIME] if labels is None else [pl.col("line")]
    return {name: pl.concat(found).join(people, on="subject_id").sort(order) for name, found in parts.items()}
