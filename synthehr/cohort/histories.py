"""What was known of a patient at a prediction time. Every model that predicts gets its input from here.

`events` is one of `Cohort.batches`: whole, sorted patients. `at` has subject_id and prediction_time, in any order and
with any number of rows a subject. An event exactly at the prediction time is history.
"""

from collections.abc import Iterator

import numpy as np
import polars as pl

from synthehr.cohort.profile import Profile, has_role
from synthehr.cohort.read import BATCH_EVENTS, CODE, ID, STATIC_TIME, TIME

PREDICTION_TIME = pl.col("prediction_time")
_DIED = r"(?i)[/|](DIED|EXPIRED|DEATH|DECEASED)\b"  # as a discharge's destination


def records_death(profile: Profile) -> pl.Expr:
    """Select the events that record a death: the death code, and a discharge with a destination such as DIED."""
    is_discharge = pl.any_horizontal(has_role(stay.end) for stay in profile.stays.values())
    return has_role(profile.death) | (is_discharge & has_role(_DIED))


def _without_untimed_deaths(events: pl.DataFrame, profile: Profile) -> pl.DataFrame:
    """Leave out deaths with no time: they would count as static, and so leak the label into every history."""
    static_codes = events.filter(TIME.is_null()).select(CODE.unique())
    death_codes = static_codes.filter(records_death(profile))["code"]
    if death_codes.is_empty():
        return events
    return events.filter(TIME.is_not_null() | ~CODE.is_in(death_codes.implode()))


def _sort_keys(table: pl.DataFrame, time: pl.Expr) -> np.ndarray:
    """Return a structured array of (subject id, microseconds), which compares in the order that events have."""
    microseconds = time.dt.epoch("us").fill_null(STATIC_TIME)
    return table.select(ID.cast(pl.Int64), key=microseconds).to_numpy(structured=True)


def _history_bounds(events: pl.DataFrame, at: pl.DataFrame) -> tuple[np.ndarray, np.ndarray]:
    """Return, for each row of `at`, the first row of its history in `events` and the row after its last."""
    starts = np.searchsorted(events["subject_id"].to_numpy(), at["subject_id"].to_numpy())
    stops = np.searchsorted(_sort_keys(events, TIME), _sort_keys(at, PREDICTION_TIME), "right")
    return starts, stops


def _gather_histories(events: pl.DataFrame, starts: np.ndarray, stops: np.ndarray) -> pl.DataFrame:
    """Concatenate the slices `events[starts[i]:stops[i]]`, and give slice i the subject_id i."""
    sizes = stops - starts
    history = np.repeat(np.arange(len(starts)), sizes)  # of each row of the result
    shift = stops - np.cumsum(sizes)  # from a slice's rows in the result to its rows in `events`
    rows = np.arange(len(history)) + shift[history]
    return events[rows].with_columns(subject_id=history)


def histories(events: pl.DataFrame, at: pl.DataFrame, profile: Profile) -> pl.DataFrame:
    """Return the events known at each row of `at`, as a subject whose id is that row's number.

    A row with no history has no subject in the result.
    """
    events = _without_untimed_deaths(events, profile)
    starts, stops = _history_bounds(events, at)
    return _gather_histories(events, starts, stops)


def history_batches(
    events: pl.DataFrame, at: pl.DataFrame, profile: Profile, batch_events: int = BATCH_EVENTS
) -> Iterator[tuple[pl.DataFrame, pl.DataFrame]]:
    """Yield consecutive slices of `at`, each with its `histories`, which have about `batch_events` events in all.

    This bounds the memory, since every prediction time gets its own copy of the past. An empty `at` gives one batch.
    """
    events = _without_untimed_deaths(events, profile)
    starts, stops = _history_bounds(events, at)
    sizes = stops - starts
    batch = (np.cumsum(sizes) - sizes) // batch_events
    batch_starts = np.flatnonzero(np.diff(batch)) + 1
    for rows in np.split(np.arange(at.height), batch_starts):
        yield at[rows], _gather_histories(events, starts[rows], stops[rows])


def history_sizes(events: pl.DataFrame, at: pl.DataFrame) -> np.ndarray:
    """Count the timed events up to each prediction time."""
    starts, stops = _history_bounds(events.filter(TIME.is_not_null()), at)
    return stops - starts
