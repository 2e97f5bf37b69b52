"""Turn timelines back into MEDS events."""

import numpy as np
import polars as pl

from synthehr.cohort.read import SCHEMA
from synthehr.conventions import DAY, POOLED_AGE, YEAR
from synthehr.timeline.clock import MAX_CLOCK
from synthehr.timeline.tokenizer import MEDS_KINDS, Tokenizer
from synthehr.timeline.tokens import Timelines, sort_into_series
from synthehr.timeline.vocab_arrays import NO_BIN

# Leap days move a birthday by up to this much, so without it a calendar could count one year fewer.
_BIRTHDAY_MARGIN = 0.75 * DAY


def decode(timelines: Timelines, tokenizer: Tokenizer, rng: np.random.Generator) -> pl.DataFrame:
    """Return sorted MEDS events. Values are drawn inside their bins, and a birth is a date."""
    timelines = timelines[np.argsort(timelines.records["id"], kind="stable")]
    records = timelines.records
    owner = timelines.owners
    code = timelines.steps["code"]
    time = records["origin"][owner] + timelines.steps["clock"].clip(0, MAX_CLOCK)
    values = _draw_values(timelines.steps, owner, tokenizer, rng)

    # Every timeline has one step for its age, which becomes its birth if the age is known.
    age_steps = np.flatnonzero(code == tokenizer.index["age", ""])
    time[age_steps] = records["origin"] + birth_clocks(timelines)
    values[age_steps] = np.nan
    is_written = tokenizer.of_kind(*MEDS_KINDS)[code]
    is_written[age_steps] = ~np.isnan(records["age"])

    rows = np.flatnonzero(is_written)
    code = code[rows]
    names = pl.Series([tokenizer.birth if entry.kind == "age" else entry.name for entry in tokenizer.entries])
    is_static = pl.Series(tokenizer.of_kind("static")[code])
    microseconds = pl.Series(time[rows] * 1_000_000)
    return pl.select(
        subject_id=pl.Series(records["id"][owner[rows]]),
        time=pl.when(~is_static).then(microseconds.cast(SCHEMA["time"])),
        code=names.gather(code),
        numeric_value=pl.Series(values[rows], nan_to_null=True),
    )


def birth_clocks(timelines: Timelines) -> np.ndarray:
    """Return the midnight of the birth that each timeline's age implies, in seconds on the timeline's own clock."""
    age = np.nan_to_num(timelines.records["age"].astype(np.float64))
    start = timelines.steps["clock"][timelines.offsets[:-1]].clip(0, MAX_CLOCK)
    margin = np.where((age > 0) & (age < POOLED_AGE), _BIRTHDAY_MARGIN, 0)
    birth = start - age * YEAR - margin
    return np.asarray((birth // DAY) * DAY, np.int64)


def _draw_values(steps: np.ndarray, owner: np.ndarray, tokenizer: Tokenizer, rng: np.random.Generator) -> np.ndarray:
    """Return each step's value, or NaN. A repeat copies its code's last value; a new value is drawn from its bin."""
    with_value = np.flatnonzero(steps["bin"] != NO_BIN)
    order, opens_series = sort_into_series(owner[with_value], steps["code"][with_value])
    rows = with_value[order]
    is_new = opens_series | ~steps["repeat"][rows]
    drawn = tokenizer.value_bins.draw(steps["bin"][rows[is_new]], rng.random(int(is_new.sum())))
    latest_new = np.cumsum(is_new) - 1
    values = np.full(len(owner), np.nan, np.float32)
    values[rows] = drawn[latest_new]
    return values
