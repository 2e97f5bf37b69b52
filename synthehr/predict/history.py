"""Histories as the models read them: cut at the prediction time first, and only then encoded."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import polars as pl

from synthehr.cohort.histories import PREDICTION_TIME, histories
from synthehr.cohort.read import ID, SCHEMA, Cohort
from synthehr.timeline.clock import MAX_CLOCK
from synthehr.timeline.encode import encode
from synthehr.timeline.tokenizer import Tokenizer
from synthehr.timeline.tokens import Timelines

PART_EVENTS, PART_ROWS = 1_000_000, 8192


@dataclass(frozen=True)
class Histories:
    at: pl.DataFrame  # subject_id, prediction_time and whatever else the caller keeps with them
    timelines: Timelines  # one a row of `at`
    now: np.ndarray  # the prediction time on each timeline's clock

    def __len__(self) -> int:
        return self.at.height

    def __getitem__(self, rows: np.ndarray) -> "Histories":
        return Histories(self.at[rows], self.timelines[rows], self.now[rows])

    @property
    def last_code(self) -> np.ndarray:
        return self.timelines.steps["code"][self.timelines.offsets[1:] - 1]

    def clock(self, column: str) -> np.ndarray:
        """Return a column of times on each timeline's clock."""
        return self.now + self.at.select((pl.col(column) - PREDICTION_TIME).dt.total_seconds()).to_series().to_numpy()


def encode_histories(known: pl.DataFrame, at: pl.DataFrame, tokenizer: Tokenizer) -> Histories:
    """Encode `cohort.histories`. A record with no event yet is read as one that is about to begin."""
    blank = np.setdiff1d(np.arange(at.height), known["subject_id"].unique().to_numpy())
    if len(blank):
        placeholders = pl.DataFrame({"subject_id": blank}).with_columns(code=pl.lit(""))
        known = pl.concat([known, placeholders], how="diagonal").cast(SCHEMA).sort(ID, maintain_order=True)
    timelines = encode(known, tokenizer)
    now = at["prediction_time"].dt.epoch("us").to_numpy() // 1_000_000 - timelines.records["origin"]
    begun = tokenizer.of_kind("event")[timelines.steps["code"][timelines.offsets[1:] - 1]]
    return Histories(at, timelines, np.where(begun, now.clip(max=MAX_CLOCK), -1))


def read_histories(cohort: Cohort, at: pl.DataFrame, tokenizer: Tokenizer) -> Iterator[Histories]:
    """Yield the rows of `at` in parts. Its column `known` counts each history's events.

    The parts depend on the histories alone, so that not even rounding can differ with what came later.
    """
    load = pl.col("known").clip(PART_EVENTS // PART_ROWS)
    for part in at.with_columns(part=(load.cum_sum() - load) // PART_EVENTS).partition_by("part", include_key=False):
        numbered, pieces = part.with_columns(row=pl.int_range(pl.len())), []
        for events in cohort.only(part["subject_id"]).batches():
            rows = numbered.filter(ID.is_in(events["subject_id"].unique().implode()))
            known = histories(events, rows, tokenizer.profile)
            pieces.append(known.with_columns(subject_id=rows["row"].gather(known["subject_id"])))
        yield encode_histories(pl.concat(pieces).sort(ID, maintain_order=True), part, tokenizer)
