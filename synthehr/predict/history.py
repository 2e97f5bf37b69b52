"""Encode patients' histories for the models.

A record is cut at the prediction time first, and only then encoded, so that nothing later can leak into its tokens.
"""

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

# About the most events and histories to encode at once. Larger parts use more memory and fewer passes over the files.
_PART_EVENTS = 1_000_000
_PART_HISTORIES = 8192


def _last_codes(timelines: Timelines) -> np.ndarray:
    return timelines.steps["code"][timelines.offsets[1:] - 1]


@dataclass(frozen=True)
class Histories:
    """Encoded histories, one for each row of `at`."""

    at: pl.DataFrame  # subject_id, prediction_time and whatever else the caller keeps with them
    timelines: Timelines
    now: np.ndarray  # the prediction time on each timeline's clock, in seconds; -1 if no timed event has come yet

    def __len__(self) -> int:
        return self.at.height

    def __getitem__(self, rows: np.ndarray) -> "Histories":
        return Histories(self.at[rows], self.timelines[rows], self.now[rows])

    @property
    def last_code(self) -> np.ndarray:
        """The code of each history's last step."""
        return _last_codes(self.timelines)

    def on_clock(self, column: str) -> np.ndarray:
        """Convert a column of timestamps in `at` to seconds on each timeline's clock."""
        from_now = self.at.select((pl.col(column) - PREDICTION_TIME).dt.total_seconds()).to_series()
        return self.now + from_now.to_numpy()


def encode_histories(events: pl.DataFrame, at: pl.DataFrame, tokenizer: Tokenizer) -> Histories:
    """Encode histories that are already cut, and whose subject_id is their row's number in `at`.

    That is the form in which `cohort.histories` returns them. A history with no event yet is read as a record that is
    about to begin.
    """
    empty_rows = np.setdiff1d(np.arange(at.height), events["subject_id"].unique().to_numpy())
    if len(empty_rows):
        placeholders = pl.DataFrame({"subject_id": empty_rows}).with_columns(code=pl.lit(""))
        events = pl.concat([events, placeholders], how="diagonal").cast(SCHEMA).sort(ID, maintain_order=True)
    timelines = encode(events, tokenizer)
    epoch_seconds = at["prediction_time"].dt.epoch("us").to_numpy() // 1_000_000
    now = epoch_seconds - timelines.records["origin"]
    has_timed_event = tokenizer.of_kind("event")[_last_codes(timelines)]
    return Histories(at, timelines, np.where(has_timed_event, now.clip(max=MAX_CLOCK), -1))


def _cut_histories(cohort: Cohort, at: pl.DataFrame, tokenizer: Tokenizer) -> pl.DataFrame:
    """Return the events up to each prediction time, with the row's number in `at` as their subject_id."""
    numbered = at.with_columns(row=pl.int_range(pl.len()))
    pieces = []
    for events in cohort.only(at["subject_id"]).batches():
        in_batch = numbered.filter(ID.is_in(events["subject_id"].unique().implode()))
        cut = histories(events, in_batch, tokenizer.profile)
        pieces.append(cut.with_columns(subject_id=in_batch["row"].gather(cut["subject_id"])))
    return pl.concat(pieces).sort(ID, maintain_order=True)


def read_histories(cohort: Cohort, at: pl.DataFrame, tokenizer: Tokenizer) -> Iterator[Histories]:
    """Yield the encoded histories of the rows of `at`, in order, in parts that fit in memory.

    The column `history_size` decides where the parts are split. It counts only past events, so that not even the
    rounding of batched arithmetic can depend on what came later.
    """
    cost = pl.col("history_size").clip(lower_bound=_PART_EVENTS // _PART_HISTORIES)
    part_number = (cost.cum_sum() - cost) // _PART_EVENTS
    for part in at.with_columns(part=part_number).partition_by("part", include_key=False):
        yield encode_histories(_cut_histories(cohort, part, tokenizer), part, tokenizer)
