"""Sort more events than fit in memory: sorted runs go to disk, and come back a range of subjects at a time."""

from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path

import numpy as np
import polars as pl
import pyarrow as pa

from synthehr.cohort.read import BATCH_EVENTS, MAX_EVENTS_PER_SUBJECT
from synthehr.errors import InputError

RUN_EVENTS = 1_000_000


class Numbering:
    """Numbers distinct rows in the order they are met, so that text is cleaned once and events carry integers."""

    def __init__(self, columns: list[str]) -> None:
        self.rows = pl.DataFrame(schema=dict.fromkeys(columns, pl.String))

    def __len__(self) -> int:
        return self.rows.height

    def number(self, batch: pl.DataFrame) -> pl.Series:
        batch = batch.select(pl.col(self.rows.columns).cast(pl.String))
        distinct = batch.unique(maintain_order=True)
        if len(new := distinct.join(self.rows, on=batch.columns, how="anti", nulls_equal=True, maintain_order="left")):
            # The trip through Arrow copies the text, which would otherwise keep its whole batch alive.
            self.rows = pl.concat([self.rows, pl.DataFrame(new.to_arrow())], rechunk=True)
        known = self.rows.with_row_index(" number")
        return batch.join(known, on=batch.columns, how="left", nulls_equal=True, maintain_order="left")[" number"]


class Spill:
    """Holds events whose `subject` column is a number from a `Numbering`."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.runs: list[Path] = []
        self.held: list[pl.DataFrame] = []
        self.counts = np.zeros(0, np.int64)  # by subject
        self.events = 0

    def add(self, events: pl.DataFrame) -> None:
        self.held.append(events)
        self.events += len(events)
        if sum(map(len, self.held)) >= RUN_EVENTS:
            self.flush()

    def flush(self) -> None:
        if not self.held:
            return
        events, self.held = pl.concat(self.held).sort("subject", maintain_order=True).rechunk(), []
        counts = np.bincount(events["subject"].to_numpy(), minlength=len(self.counts))
        self.counts = counts + np.pad(self.counts, (0, len(counts) - len(self.counts)))
        if self.counts.max(initial=0) > MAX_EVENTS_PER_SUBJECT:
            raise InputError(f"A patient has over {MAX_EVENTS_PER_SUBJECT:,} events, the limit; check the id column.")
        self.runs.append(self.folder / f"run-{len(self.runs)}.arrow")
        table = events.to_arrow()
        with pa.ipc.new_file(str(self.runs[-1]), table.schema) as file:
            file.write_table(table)

    def drain(self, homes: np.ndarray) -> Iterator[pl.DataFrame]:
        """Yield the events in batches, each subject's in the order added. Call `flush` first.

        `homes` gives each subject number the lowest number that spells the same patient; those share a batch.
        """
        sizes = np.bincount(homes[: len(self.counts)], self.counts, len(homes)).astype(np.int64)
        batch = ((np.cumsum(sizes) - sizes) // BATCH_EVENTS)[homes]
        for wanted in np.unique(batch) if self.runs else ():
            edges = np.flatnonzero(np.diff(batch == wanted, prepend=False, append=False))
            yield pl.concat([_ranges(run, edges) for run in self.runs], rechunk=True)


def _ranges(run: Path, edges: np.ndarray) -> pl.DataFrame:
    """Copy out of a run the subjects from edges[0] up to edges[1], from edges[2] up to edges[3], and so on."""
    with pa.memory_map(str(run)) as file:
        table = pa.ipc.open_file(file).read_all()
        cuts = np.searchsorted(table["subject"].to_numpy(), edges.astype(np.uint32))
        spans = [np.arange(start, stop) for start, stop in list(pairwise(cuts))[::2] if stop > start]
        return pl.DataFrame(table.take(np.concatenate([np.arange(0), *spans])))
