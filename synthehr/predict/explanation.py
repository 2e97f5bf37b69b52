"""One patient's risks over a stay: the times at which to predict them, and the result that `explain` returns."""

from dataclasses import dataclass
from datetime import datetime

import numpy as np
import polars as pl

from synthehr.cohort.profile import Profile
from synthehr.cohort.read import TIME
from synthehr.errors import InputError
from synthehr.predict.cases import label_cases
from synthehr.predict.labels import START, is_at_risk, prediction_times, with_start_times
from synthehr.predict.task import Task, event_selector

_MAX_TIMES = 24  # in one stay; each costs a set of futures


@dataclass(frozen=True)
class RiskTrajectory:
    """One task's risk over the stay."""

    task: Task
    risks: pl.DataFrame  # one row for each time at which the patient is at risk
    happened: datetime | None  # when the outcome came, and the risk was retired
    peak: datetime  # the time of the highest risk, which `influences` are about
    influences: pl.DataFrame  # the codes whose absence changes that risk most


@dataclass(frozen=True)
class Explanation:
    """One patient's risks from the time a stay `began` until it `ended`."""

    subject: int
    began: datetime
    ended: datetime
    courses: list[RiskTrajectory]  # one for each task
    notes: list[str]
    demo: bool  # the patient is from the simulated hospital


def times_over_stay(events: pl.DataFrame, task: Task, profile: Profile, stay: int | None) -> pl.DataFrame:
    """Return prediction_time and subject_id for instants spread over one stay of one patient.

    The stay runs from the task's prediction time number `stay` (from 1; by default the last) to its stop or horizon,
    the patient's death, or the record's end.
    """
    starts = prediction_times(events, task, profile)["prediction_time"]
    if starts.is_empty():
        raise InputError(f"Task `{task.name}` never starts for this patient; choose another --subject or --task.")
    if stay is not None and stay > len(starts):
        raise InputError(f"Task `{task.name}` starts {len(starts)} time(s) for this patient; lower --stay.")
    began = starts[-1 if stay is None else stay - 1]

    during = events.filter(TIME >= began)
    stops = during.filter(event_selector([*task.stop, "@death"], profile), TIME > began)["time"]
    if len(stops):
        during = during.filter(TIME <= stops[0])
    if task.within and task.start:
        during = during.filter(TIME <= began + task.within)

    instants = pl.concat([pl.Series("prediction_time", [began]), during["time"]]).unique().sort()
    evenly_spaced = np.unique(np.linspace(0, len(instants) - 1, _MAX_TIMES).round().astype(int))
    subject = pl.lit(events["subject_id"][0], pl.Int64)
    return instants.gather(evenly_spaced).to_frame().with_columns(subject_id=subject)


def cases_while_at_risk(events: pl.DataFrame, times: pl.DataFrame, task: Task, profile: Profile) -> pl.DataFrame:
    """Return labelled cases for the first unbroken run of `times` at which the patient is at risk, from one start.

    So a risk is retired once its task is decided, even if the task starts again within the stay.
    """
    at = with_start_times(events, times, task, profile)
    has_begun = (at["start_time"] + task.after <= at["prediction_time"]).fill_null(False)
    at = at.with_columns(at_risk=is_at_risk(events, at, task, profile) & has_begun)
    from_first = at.filter(pl.col("at_risk").cum_max())
    until_decided = from_first.filter(pl.col("at_risk").cum_min() & (START == START.first()))
    return label_cases(events, until_decided.drop("at_risk"), task, profile)
