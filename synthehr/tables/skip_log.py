"""Account for every row that was not imported as it stood."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import polars as pl

SKIPPED_FILE = "metadata/skipped.csv"


@dataclass(frozen=True)
class SkippedRows:
    """The rows of one table that were skipped, or changed, for one reason."""

    table: str
    reason: str
    rows: int
    first_row: int  # 1 is the row below the header
    kept: bool  # the events were imported all the same, without a value
    moved: bool = False  # the events were imported all the same, at the time of the patient's birth

    @property
    def fate(self) -> str:
        """What became of the rows, in words."""
        if self.kept:
            return "kept without a value"
        return "moved to the birth" if self.moved else "skipped"


class SkipLog:
    """Lists skipped rows in SKIPPED_FILE under `root`, and counts them by table and reason.

    A row is known by one running number across all files, so that an event can carry its origin in a single integer.
    """

    def __init__(self, root: Path) -> None:
        self._path = root / SKIPPED_FILE
        self._tables: list[str] = []
        self._first_rows: list[int] = []  # the running number at which each table starts
        self._next_row = 0
        self._totals: dict[tuple[str, str], SkippedRows] = {}

    def start_table(self, table: str) -> None:
        """Count the rows that are numbered from now on as this table's."""
        self._tables.append(table)
        self._first_rows.append(self._next_row)

    def number_rows(self, count: int) -> pl.Expr:
        """Return the running numbers of the current table's next `count` rows."""
        first = self._next_row
        self._next_row += count
        return pl.int_range(first, self._next_row)

    def for_draft(self, root: Path) -> "SkipLog":
        """Return an empty log of the same tables, for a trial import whose skipped rows must not count in this one."""
        draft = SkipLog(root)
        draft._tables = self._tables
        draft._first_rows = self._first_rows
        return draft

    def record(self, rows: pl.Series, reason: str, kept: bool = False, moved: bool = False) -> None:
        """Log the rows with these running numbers, each once. `kept` and `moved` are as in `SkippedRows`."""
        if rows.is_empty():
            return
        numbers = rows.unique().sort().to_numpy()
        table_index = np.searchsorted(self._first_rows, numbers, side="right") - 1
        row_in_table = numbers - np.take(self._first_rows, table_index) + 1
        entries = pl.DataFrame({"table": pl.Series(self._tables).gather(table_index), "row": row_in_table})

        for table, count, first in entries.group_by("table").agg(pl.len(), pl.col("row").min()).iter_rows():
            old = self._totals.get((table, reason), SkippedRows(table, reason, 0, first, kept, moved))
            self._totals[table, reason] = replace(old, rows=old.rows + count, first_row=min(old.first_row, first))

        # `./` keeps a spreadsheet from running a file's name as a formula.
        entries = entries.with_columns(table="./" + pl.col("table"), reason=pl.lit(reason))
        self._path.parent.mkdir(exist_ok=True)
        with self._path.open("a", encoding="utf-8") as file:
            file.write(entries.write_csv(include_header=file.tell() == 0))

    def summary(self) -> tuple[SkippedRows, ...]:
        """Return the totals, sorted by table and reason."""
        return tuple(self._totals[key] for key in sorted(self._totals))
