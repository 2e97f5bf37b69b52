"""What was known of a patient at a prediction time. Every model that predicts gets its input from here.

`events` is one of `Cohort.batches`: whole, sorted patients. `at` has subject_id and prediction_time, in any order and
with any number of rows a subject. An event exactly at the prediction time is history.
"""

from collections.abc import Iterator

import numpy as np
import polars as pl

from synthehr.cohort.profile import Profile, has_role
from synthehr.cohort.read import BATCH_EVENTS, CODE, ID, TIME

PREDICTION_TIME = pl.col("prediction_time")
_DIED = r"(?i)[/|](DIED|EXPIRED|DEATH|DECEASED)\b"  # as a discharge's destination
_BEFORE_ALL = np.iinfo(np.int64).min


def records_death(profile: Profile) -> pl.Expr:
    """Select deaths, and discharges that say so."""
    discharged = pl.any_horizontal(has_role(stay.end) for stay in profile.stays.values())
    return has_role(profile.death) | discharged & has_role(_DIED)


def _knowable(events: pl.DataFrame, profile: Profile) -> pl.DataFrame:
    """Leave out deaths with no time: they would count as static, and so as known from the start."""
    deaths = events.filter(TIME.is_null()).select(CODE.unique()).filter(records_death(profile))["code"]
    return events.filter(TIME.is_not_null() | ~CODE.is_in(deaths.implode())) if len(deaths) else events


def _extents(events: pl.DataFrame, at: pl.DataFrame) -> tuple[np.ndarray, np.ndarray]:
    """Return the first row of each prediction time's history, and the row after its last."""

    def keys(table: pl.DataFrame, time: pl.Expr) -> np.ndarray:
        return table.select(ID.cast(pl.Int64), key=time.dt.epoch("us").fill_null(_BEFORE_ALL)).to_numpy(structured=True)

    firsts = np.searchsorted(events["subject_id"].to_numpy(), at["subject_id"].to_numpy())
    return firsts, np.searchsorted(keys(events, TIME), keys(at, PREDICTION_TIME), "right")


def _cut(events: pl.DataFrame, firsts: np.ndarray, stops: np.ndarray) -> pl.DataFrame:
    owner = np.repeat(np.arange(len(firsts)), stops - firsts)
    rows = np.arange(len(owner)) + (stops - np.cumsum(stops - firsts))[owner]
    return events[rows].with_columns(subject_id=owner)


def histories(events: pl.DataFrame, at: pl.DataFrame, profile: Profile) -> pl.DataFrame:
    """Return what was known at each row of `at`, as a subject whose id is the row's number. An empty one is absent."""
    events = _knowable(events, profile)
    return _cut(events, *_extents(events, at))


def history_batches(
    events: pl.DataFrame, at: pl.DataFrame, profile: Profile, most: int = BATCH_EVENTS
) -> Iterator[tuple[pl.DataFrame, pl.DataFrame]]:
    """Yield runs of the rows of `at`, at least one, each with its `histories` of about `most` events together."""
    events = _knowable(events, profile)
    firsts, stops = _extents(events, at)
    part = (np.cumsum(sizes := stops - firsts) - sizes) // most
    for rows in np.split(np.arange(at.height), np.flatnonzero(np.diff(part)) + 1):
        yield at[rows], _cut(events, firsts[rows], stops[rows])


def history_sizes(events: pl.DataFrame, at: pl.DataFrame) -> np.ndarray:
    """Count the timed events up to each prediction time."""
    firsts, stops = _extents(events.filter(TIME.is_not_null()), at)
    return stops - firsts
