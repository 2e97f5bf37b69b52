"""What `explain` finds for one patient."""

from dataclasses import dataclass
from datetime import datetime

import polars as pl

from synthehr.predict.task import Task


@dataclass(frozen=True)
class RiskTrajectory:
    """One risk over the stay."""

    task: Task
    risks: pl.DataFrame  # one row for each time at which the task is open
    happened: datetime | None  # when the outcome came, and the risk was retired
    peak: datetime  # the time of the highest risk, which `influences` are about
    influences: pl.DataFrame  # the codes whose absence changes that risk most


@dataclass(frozen=True)
class Explanation:
    subject: int
    began: datetime
    ended: datetime
    courses: list[RiskTrajectory]
    notes: list[str]
    demo: bool
