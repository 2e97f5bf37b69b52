"""Prediction times and true answers, from a task's definition.

`events` is always one of `Cohort.batches`: whole, sorted patients.
"""

import polars as pl

from synthehr.cohort.histories import PREDICTION_TIME
from synthehr.cohort.profile import Profile
from synthehr.cohort.read import CODE, ID, TIME, VALUE
from synthehr.cohort.strata import record_starts
from synthehr.conventions import DAY
from synthehr.predict.task import Task, select_codes

START = pl.col("start_time")


def _among(events: pl.DataFrame, wanted: tuple[str, ...], profile: Profile) -> pl.DataFrame:
    codes = events["code"].unique()
    return events.filter(CODE.is_in(codes.filter(select_codes(wanted, codes, profile)).implode()) & TIME.is_not_null())


def _nearest(
    at: pl.DataFrame, events: pl.DataFrame, name: str, *, later: bool, columns: tuple[str, ...] = ()
) -> pl.DataFrame:
    """Add the time, as `name`, of each row's first event after the prediction time, or its last one up to then."""
    marks = events.unique(["subject_id", "time"], keep="first", maintain_order=True)
    found = (
        at.with_row_index("place")
        .sort(ID, PREDICTION_TIME)
        .join_asof(
            marks.select(ID, TIME.alias(name), *columns),
            left_on="prediction_time",
            right_on=name,
            by="subject_id",
            strategy="forward" if later else "backward",
            allow_exact_matches=not later,
            coalesce=False,
            check_sortedness=False,
        )
    )
    return found.sort("place").drop("place")


def _starts(events: pl.DataFrame, task: Task, profile: Profile) -> pl.DataFrame:
    if task.start:
        return _among(events, task.start, profile).select(ID, TIME).unique(maintain_order=True)
    return record_starts(events, profile).select(ID, time="start").drop_nulls()


def with_starts(events: pl.DataFrame, at: pl.DataFrame, task: Task, profile: Profile) -> pl.DataFrame:
    """Add start_time to given prediction times: the task's latest start by then, or null."""
    return _nearest(at, _starts(events, task, profile), "start_time", later=False)


def is_open(events: pl.DataFrame, at: pl.DataFrame, task: Task, profile: Profile) -> pl.Series:
    """Say where the question is still open: the patient lives, and no stop or outcome has come since the start."""
    closers = {"died": ("@death",), "stopped": task.stop, "happened": () if task.recurring else task.outcome}
    for name, wanted in closers.items():
        at = _nearest(at, _among(events, wanted, profile), name, later=False)
    closed = pl.col("died").is_not_null() | (pl.col("stopped") > START) | (pl.col("happened") >= START)
    if task.longer_than:
        closed |= START + task.longer_than < PREDICTION_TIME
    return at.select(~closed.fill_null(False)).to_series()


def prediction_times(events: pl.DataFrame, task: Task, profile: Profile) -> pl.DataFrame:
    """Return subject_id, prediction_time and start_time wherever the task is open. Nothing later decides that."""
    at = _starts(events, task, profile).select(ID, prediction_time=TIME + task.after, start_time=TIME)
    return at.filter(is_open(events, at, task, profile))


def true_labels(events: pl.DataFrame, at: pl.DataFrame, task: Task, profile: Profile) -> pl.DataFrame:
    """Add the true answer (`task.column`), `outcome_time` and `censored` to rows of `prediction_times`.

    A row is censored if its record ends with the question still open. Within a horizon the answer is then "not
    recorded", which is False; a task that waits for a stop has no answer, which is null.
    """
    outcomes = _among(events, task.outcome, profile)
    if task.answer == "number" and task.measure == "value":
        outcomes = outcomes.filter(VALUE.is_not_null())
    table = _nearest(
        at.select(ID, PREDICTION_TIME, START), outcomes, "outcome", later=True, columns=("code", "numeric_value")
    )
    for name, wanted in (("stop", task.stop), ("unless", task.unless)):
        table = _nearest(table, _among(events, wanted, profile), name, later=True)
    table = table.join(events.group_by(ID).agg(last=TIME.max()), on="subject_id", how="left", maintain_order="left")

    outcome, stop, last = pl.col("outcome"), pl.col("stop"), pl.col("last")
    end = pl.min_horizontal(stop, PREDICTION_TIME + task.within) if task.within else stop
    time: pl.Expr = pl.when((outcome <= end).fill_null(True) & (outcome < pl.col("unless")).fill_null(True)).then(
        outcome
    )
    if task.longer_than:
        limit = START + task.longer_than
        time = pl.min_horizontal(time, pl.when(limit < pl.min_horizontal(end, last)).then(limit))
    happened = time.is_not_null()
    censored = ~happened & (last < end).fill_null(True) & pl.col("unless").is_null()
    number = VALUE if task.measure == "value" else (outcome - START).dt.total_microseconds() / (DAY * 1e6)
    answer = {
        "probability": happened if task.within else pl.when(~censored).then(happened),
        "class": pl.when(happened).then(CODE),
        "number": pl.when(happened).then(number).cast(pl.Float32),
    }[task.answer]
    return at.with_columns(table.select(answer.alias(task.column), outcome_time=time, censored=censored))


def task_labels(events: pl.DataFrame, task: Task, profile: Profile) -> pl.DataFrame:
    """Return every prediction time of the task with its true answer."""
    return true_labels(events, prediction_times(events, task, profile), task, profile)
