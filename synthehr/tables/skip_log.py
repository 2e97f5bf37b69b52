"""Account for every row that was not imported as it stood."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import polars as pl

SKIPPED_FILE = "metadata/skipped.csv"


@dataclass(frozen=True)
class Skipped:
    table: str
    reason: str
    rows: int
    first_row: int  # 1 is the row below the header
    kept: bool  # the events were imported all the same, without a value
    moved: bool = False  # the events were imported all the same, at the time of the patient's birth

    @property
    def fate(self) -> str:
        return "kept without a value" if self.kept else "moved to the birth" if self.moved else "skipped"


class SkipLog:
    """Rows are known by one running number across all files, so that an event can carry its origin cheaply."""

    def __init__(self, root: Path) -> None:
        self.path = root / SKIPPED_FILE
        self.starts: list[int] = []
        self.tables: list[str] = []
        self.next_row = 0
        self.totals: dict[tuple[str, str], Skipped] = {}

    def begin(self, table: str) -> None:
        self.starts.append(self.next_row)
        self.tables.append(table)

    def draft(self, root: Path) -> "SkipLog":
        """Return a ledger of the same tables, whose notes do not count in this one."""
        draft = SkipLog(root)
        draft.starts = self.starts
        draft.tables = self.tables
        return draft

    def note(self, rows: pl.Series, reason: str, kept: bool = False, moved: bool = False) -> None:
        if rows.is_empty():
            return
        numbers = rows.unique().sort().to_numpy()
        files = np.searchsorted(self.starts, numbers, side="right") - 1
        entries = pl.DataFrame(
            {"table": pl.Series(self.tables).gather(files), "row": numbers - np.take(self.starts, files) + 1}
        )
        for table, count, first in entries.group_by("table").agg(pl.len(), pl.col("row").min()).iter_rows():
            old = self.totals.get((table, reason), Skipped(table, reason, 0, first, kept, moved))
            self.totals[table, reason] = replace(old, rows=old.rows + count, first_row=min(old.first_row, first))
        self.path.parent.mkdir(exist_ok=True)
        with self.path.open("a", encoding="utf-8") as file:
            # `./` keeps a spreadsheet from running a file's name as a formula.
            entries = entries.with_columns(table="./" + pl.col("table"), reason=pl.lit(reason))
            file.write(entries.write_csv(include_header=not file.tell()))

    def summary(self) -> tuple[Skipped, ...]:
        return tuple(self.totals[key] for key in sorted(self.totals))
