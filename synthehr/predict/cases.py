"""Choose the cases to predict for. A case is a subject and a prediction time: a task's own, or a MEDS label file's."""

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
from synthehr.predict.labels import START, prediction_times, true_labels, with_start_times
from synthehr.predict.task import Task

log = logging.getLogger(__name__)

# The columns of a table of cases that serve batching, ordering and scoring, and that users are not given.
INTERNAL_COLUMNS = ("history_size", "label_row", "person", "sex", "race")
_LABEL_TYPES = {"boolean_value": pl.Boolean, "float_value": pl.Float32, "categorical_value": pl.String}


def _read_label_file(file: Path) -> pl.DataFrame:
    """Read subject_id, prediction_time and whichever label columns hold any answer from one MEDS label file."""
    with reading(file):
        table = pl.read_parquet(file, glob=False, hive_partitioning=False)
    if "subject_id" not in table.columns:
        table = table.rename({"patient_id": "subject_id"}, strict=False)
    has_floats = table.get_column("float_value", default=pl.Series()).count() > 0
    if "integer_value" in table.columns and not has_floats:
        table = table.with_columns(float_value="integer_value")
    table = table.with_columns(pl.selectors.float().fill_nan(None))  # NaN is no answer either

    types = table.schema
    if not (types.get("subject_id", pl.Null).is_integer() and types.get("prediction_time") in (pl.Datetime, pl.Date)):
        raise InputError(f"{file} needs whole numbers in `subject_id` and timestamps in `prediction_time`.")
    if table["subject_id"].has_nulls() or table["prediction_time"].has_nulls():
        raise InputError(f"{file} has rows with no `subject_id` or `prediction_time`; fill them in or remove them.")

    labels = [pl.col(name).cast(dtype) for name, dtype in _LABEL_TYPES.items() if name in types and table[name].count()]
    with reading(file):
        return table.select(ID.cast(pl.Int64), PREDICTION_TIME.cast(SCHEMA["time"]), *labels)


def read_labels(path: str | Path, cohort: Cohort) -> pl.DataFrame:
    """Read a MEDS label file, or a folder of them, keeping the rows about the cohort's subjects."""
    path = Path(path)
    files = parquet_files(path) if path.is_dir() else [path]
    if not files:
        raise InputError(f"{path} has no parquet files.")
    labels = pl.concat(map(_read_label_file, files), how="diagonal")
    kept = labels.filter(ID.is_in(cohort.subjects["subject_id"].implode()))
    if kept.is_empty():
        raise InputError(f"No row of {path} is about a subject of the data; pass the MEDS folder it is for as --data.")
    if kept.height < labels.height:
        log.warning(f"{labels.height - kept.height:,} rows of {path} are about other subjects, and are left out.")
    return kept


def choose_patients(cohort: Cohort, split: str | None, labels: pl.DataFrame | None = None) -> Cohort:
    """Return the patients of a split, and with `labels` only those who have a row there.

    With no split named, take whoever has labels, or else the held-out patients, or else everyone.
    """
    if split not in (None, "all", *SPLITS):
        raise InputError(f"--split must be all, {', '.join(SPLITS)}, not `{split}`.")
    if labels is not None:
        cohort = cohort.only(labels["subject_id"])
    if split is None:
        split = HELD_OUT if labels is None and len(cohort.split(HELD_OUT)) else "all"
    if split == "all":
        return cohort
    chosen = cohort.split(split)
    if not len(chosen):
        raise InputError(f"None of the patients is in the `{split}` split; pass --split all.")
    return chosen


def _first_and_last_times(cohort: Cohort) -> pl.DataFrame:
    return pl.concat(events.group_by(ID).agg(first=TIME.min(), last=TIME.max()) for events in cohort.batches())


def _shared_subjects(cohort: Cohort, real: Cohort) -> pl.DataFrame:
    """Return the rows of `real.subjects` that are also in the cohort.

    Ids alone do not tell, since two hospitals may both count from 1. The two records must also begin or end at the
    same time.
    """
    real = real.only(cohort.subjects["subject_id"])
    if cohort.root == real.root or not len(real):
        return real.subjects
    real_times = _first_and_last_times(real)
    other_times = _first_and_last_times(cohort.only(real.subjects["subject_id"]))
    both = real_times.join(other_times, on="subject_id", suffix="_other")
    same = both.filter((pl.col("first") == pl.col("first_other")) | (pl.col("last") == pl.col("last_other")))
    return real.subjects.join(same, on="subject_id", how="semi")


def seen_in_training(cohort: Cohort, real: Cohort) -> pl.DataFrame:
    """Return subject_id and `seen_in` (train or tuning) for the cohort's patients that shaped the run's models."""
    return _shared_subjects(cohort, real.split(TRAIN, TUNING)).select(ID, seen_in="split")


def with_run_person_map(cohort: Cohort, real: Cohort) -> Cohort:
    """Give the cohort's subjects the `person` that they have in the run's data, where they are in both.

    The MEDS folder that a run was made from does not say which subjects are one person; only the run's copy does.
    """
    if real.people == len(real):
        return cohort
    people = _shared_subjects(cohort, real).select(ID, "person")
    return replace(cohort, subjects=cohort.subjects.update(people, on="subject_id"))


def _sex_and_race(events: pl.DataFrame, profile: Profile) -> pl.DataFrame:
    """Return subject_id, `sex` (female or male) and `race` (its code), each as first recorded."""
    codes = events.select(CODE.unique()).filter(has_role(profile.sex) | has_role(profile.race))["code"]
    sex = pl.when(has_role(profile.female)).then(pl.lit("female")).when(has_role(profile.male)).then(pl.lit("male"))
    race = CODE.filter(has_role(profile.race))
    return events.filter(CODE.is_in(codes.implode())).group_by(ID).agg(sex=sex.drop_nulls().first(), race=race.first())


def label_cases(events: pl.DataFrame, at: pl.DataFrame, task: Task, profile: Profile) -> pl.DataFrame:
    """Add the columns of `true_labels` to `at`, and `history_size`: the timed events up to each prediction time."""
    return true_labels(events, at, task, profile).with_columns(history_size=history_sizes(events, at))


def cases_in_batch(
    events: pl.DataFrame, task: Task, profile: Profile, labels: pl.DataFrame | None = None
) -> pl.DataFrame:
    """Return one batch's prediction times with their true answers. A label file's own answers take precedence."""
    if labels is None:
        at = prediction_times(events, task, profile)
    else:
        at = labels.filter(ID.is_in(events["subject_id"].unique().implode()))
        at = with_start_times(events, at, task, profile).with_columns(START.fill_null(PREDICTION_TIME))
    cases = label_cases(events, at, task, profile)
    return cases.with_columns(at[task.column]) if task.column in at.columns else cases


def find_cases(
    cohort: Cohort, tasks: Sequence[Task], profile: Profile, labels: pl.DataFrame | None = None
) -> dict[str, pl.DataFrame]:
    """Return each task's cases, with their person, sex and race: in the label file's order, or by subject and time."""
    order = [ID, PREDICTION_TIME]
    if labels is not None:
        labels = labels.with_row_index("label_row")
        order = [pl.col("label_row")]

    parts: dict[str, list[pl.DataFrame]] = {task.name: [] for task in tasks}
    for events in cohort.batches():
        demographics = _sex_and_race(events, profile)
        for task in tasks:
            cases = cases_in_batch(events, task, profile, labels)
            parts[task.name].append(cases.join(demographics, on="subject_id", how="left"))

    people = cohort.subjects.select(ID, "person")
    return {name: pl.concat(tables).join(people, on="subject_id").sort(order) for name, tables in parts.items()}
