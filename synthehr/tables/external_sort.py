"""Group more events by subject than fit in memory: sorted runs go to disk, and come back a few subjects at a time."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import polars as pl
import pyarrow as pa

from synthehr.cohort.read import BATCH_EVENTS, MAX_EVENTS_PER_SUBJECT
from synthehr.errors import InputError

RUN_EVENTS = 1_000_000  # longer runs take more memory, and shorter ones make more files for every batch to open


class ExternalSorter:
    """Collects events in `folder`. Their `subject` column is a small number, from a `DictionaryEncoder`."""

    def __init__(self, folder: Path) -> None:
        self.events = 0
        self.events_per_subject = np.zeros(0, np.int64)  # of the events that are flushed
        self._folder = folder
        self._runs: list[Path] = []
        self._pending: list[pl.DataFrame] = []

    def add(self, events: pl.DataFrame) -> None:
        self._pending.append(events)
        self.events += len(events)
        if sum(map(len, self._pending)) >= RUN_EVENTS:
            self.flush()

    def flush(self) -> None:
        """Sort the events that are still in memory by subject, and write them as a run."""
        if not self._pending:
            return
        events = pl.concat(self._pending).sort("subject", maintain_order=True).rechunk()
        self._pending = []

        counts = np.bincount(events["subject"].to_numpy(), minlength=len(self.events_per_subject))
        counts[: len(self.events_per_subject)] += self.events_per_subject
        self.events_per_subject = counts
        if counts.max(initial=0) > MAX_EVENTS_PER_SUBJECT:
            raise InputError(f"A patient has over {MAX_EVENTS_PER_SUBJECT:,} events, the limit; check the id column.")

        run = self._folder / f"run-{len(self._runs)}.arrow"
        self._runs.append(run)
        table = events.to_arrow()
        with pa.ipc.new_file(str(run), table.schema) as file:
            file.write_table(table)

    def batches(self, canonical: np.ndarray) -> Iterator[pl.DataFrame]:
        """Yield batches of whole patients, with each subject's events in the order added. Call `flush` first.

        `canonical` gives each subject number the lowest number that is the same patient, such as `7` for `7.0`.
        """
        if not self._runs:
            return
        counts = self.events_per_subject
        patient_events = np.bincount(canonical[: len(counts)], counts, len(canonical)).astype(np.int64)
        events_before = np.cumsum(patient_events) - patient_events
        batch_of_subject = (events_before // BATCH_EVENTS)[canonical]
        for batch in np.unique(batch_of_subject):
            # Where membership of the batch switches on and off, in turn.
            edges = np.flatnonzero(np.diff(batch_of_subject == batch, prepend=False, append=False))
            yield pl.concat([_read_subject_ranges(run, edges) for run in self._runs], rechunk=True)


def _read_subject_ranges(run: Path, edges: np.ndarray) -> pl.DataFrame:
    """Copy out of a run the subjects from edges[0] up to edges[1], from edges[2] up to edges[3], and so on."""
    with pa.memory_map(str(run)) as file:
        table = pa.ipc.open_file(file).read_all()
        row_ranges = np.searchsorted(table["subject"].to_numpy(), edges.astype(np.uint32)).reshape(-1, 2)
        rows = [np.arange(start, stop) for start, stop in row_ranges if stop > start]
        return pl.DataFrame(table.take(np.concatenate(rows) if rows else np.arange(0)))
