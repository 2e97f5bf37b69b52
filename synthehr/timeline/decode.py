"""Turn timelines back into MEDS events."""

import numpy as np
import polars as pl

from synthehr.cohort.read import SCHEMA
from synthehr.conventions import DAY, POOLED_AGE, YEAR
from synthehr.timeline.clock import MAX_CLOCK
from synthehr.timeline.tokenizer import Tokenizer
from synthehr.timeline.tokens import Timelines, sort_into_series
from synthehr.timeline.vocab_arrays import NO_BIN

# Leap days move a birthday by up to this much, so without it a calendar could count one year fewer.
_BIRTHDAY_MARGIN = 0.75 * DAY


def _values(timelines: Timelines, owner: np.ndarray, tokenizer: Tokenizer, rng: np.random.Generator) -> np.ndarray:
    steps, values = timelines.steps, np.full(len(owner), np.nan, np.float32)
    valued = np.flatnonzero(steps["bin"] != NO_BIN)
    order, opens = sort_into_series(owner[valued], steps["code"][valued])
    rows = valued[order]
    fresh = opens | ~steps["repeat"][rows]
    drawn = tokenizer.value_bins.draw(steps["bin"][rows[fresh]], rng.random(int(fresh.sum())))
    values[rows] = drawn[np.cumsum(fresh) - 1]
    return values


def birth_clocks(timelines: Timelines) -> np.ndarray:
    """Return the midnight, on each timeline's own clock, of the birth that its age implies."""
    age = np.nan_to_num(timelines.records["age"].astype(np.float64))
    start = timelines.steps["clock"][timelines.offsets[:-1]].clip(0, MAX_CLOCK)
    born = start - age * YEAR - _BIRTHDAY_MARGIN * ((age > 0) & (age < POOLED_AGE))
    return np.asarray(born // DAY * DAY, np.int64)


def decode(timelines: Timelines, tokenizer: Tokenizer, rng: np.random.Generator) -> pl.DataFrame:
    """Return sorted MEDS events. Values are drawn inside their bins, and a birth is a date."""
    timelines = timelines[np.argsort(timelines.records["id"], kind="stable")]
    records, owner, code = timelines.records, timelines.owners, timelines.steps["code"]
    time = records["origin"][owner] + timelines.steps["clock"].clip(0, MAX_CLOCK)
    values, is_birth = _values(timelines, owner, tokenizer, rng), code == tokenizer.index["age", ""]

    time[is_birth] = records["origin"] + birth_clocks(timelines)
    values[is_birth] = np.nan
    is_birth[is_birth] = ~np.isnan(records["age"])
    rows = np.flatnonzero(tokenizer.of_kind("static", "event")[code] | is_birth)
    code = code[rows]
    names = pl.Series([tokenizer.birth if entry.kind == "age" else entry.name for entry in tokenizer.entries])
    static = pl.Series(tokenizer.of_kind("static")[code])
    return pl.select(
        subject_id=pl.Series(records["id"][owner[rows]]),
        time=pl.when(~static).then(pl.Series(time[rows] * 1_000_000).cast(SCHEMA["time"])),
        code=names.gather(code),
        numeric_value=pl.Series(values[rows], nan_to_null=True),
    )
