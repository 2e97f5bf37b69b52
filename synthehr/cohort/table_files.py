"""Read a user's CSV, TSV or Parquet table in batches. Every cell of a text table stays text."""

import csv
import io
import re
import unicodedata
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path

import polars as pl
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq

from synthehr.cohort.read import reading
from synthehr.cohort.unpack import PARQUET_MAGIC, encoding_error, in_utf8, is_utf8, unpacked, validate_encoding
from synthehr.errors import InputError

_BLOCK_BYTES = 2 * 2**20  # pyarrow reads this much at a time, so no line may be longer
# A batch ends at whichever limit comes first. Larger batches take more memory, and smaller ones more overhead.
_BATCH_ROWS = 500_000
_BATCH_BLOCKS = 64
# The header must lie within this much of the start of a text table.
_HEAD_CHARACTERS = 2**18
_HEAD_LINES = 50
_SEPARATORS = ",;\t|"
_DOS_END_OF_FILE = "\x1a"
_WORKBOOK_MAGIC = (b"PK\3\4", b"\xd0\xcf\x11\xe0")  # the first bytes of a zip (and so of .xlsx), and of .xls
_KEPT_TYPES = (pa.types.is_integer, pa.types.is_floating, pa.types.is_boolean, pa.types.is_timestamp, pa.types.is_date)


def column_name(title: str) -> str:
    """Normalise a column's title, so that letter case and spacing do not matter: `Subject ID` gives `subject_id`."""
    trimmed = unicodedata.normalize("NFKC", title).strip('\ufeff" \t\xa0')
    return re.sub(r"[\s_-]+", "_", trimmed.casefold())


def cell_text(column: str) -> pl.Expr:
    """Read a column as trimmed text in one Unicode form. An empty cell, or a database's word for one, is null."""
    cell = pl.col(column).cast(pl.String).str.strip_chars(" \t\r\n\xa0\0\ufeff\u200b").str.normalize("NFC")
    cell = cell.str.replace_all("\xa0", " ", literal=True)  # or an --exclude-code that looks the same would miss it
    cell = cell.str.replace(r'^"([^"]*)"$', "$1")  # a reader keeps the quotes of a field that starts with a space
    return pl.when(~cell.is_in(["", "NULL", r"\N"])).then(cell)


def _first_lines(lines: Iterable[str], count: int) -> list[str]:
    """Return the first lines, each cut to the longest field that Python's CSV reader accepts."""
    return [line[: csv.field_size_limit()] for line in islice(lines, count)]


def _split_line(line: str, separator: str) -> list[str]:
    return next(csv.reader([line], delimiter=separator))


@dataclass(frozen=True)
class TableFile:
    """A plain Parquet or UTF-8 text file whose columns are known. `open_table` makes one."""

    path: Path
    label: str  # its name in messages
    columns: list[str]  # as `column_name` spells them
    separator: str | None = None  # None for Parquet
    header_lines: int = 0  # the lines down to and including the header

    def batches(self, columns: Collection[str]) -> Iterator[pl.DataFrame]:
        """Yield these columns of every row. An empty cell is null."""
        for name in columns:
            if self.columns.count(name) > 1:
                raise InputError(f"{self.label} has two columns named `{name}`; rename or remove one.")
        indices = [self.columns.index(name) for name in columns]
        read_blocks = self._text_blocks if self.separator else self._parquet_blocks
        pending: list[pa.RecordBatch] = []
        with reading(self.label):
            for block in read_blocks(indices):
                pending.append(block.rename_columns(list(columns)))
                if sum(map(len, pending)) >= _BATCH_ROWS or len(pending) >= _BATCH_BLOCKS:
                    yield pl.DataFrame(pa.Table.from_batches(pending))
                    pending = []
            if pending:
                yield pl.DataFrame(pa.Table.from_batches(pending))

    def header_cells(self) -> list[str]:
        """Return the cells of a text table's header and of the lines above it."""
        if not self.separator:
            return []
        with reading(self.label), self.path.open(encoding="utf-8", errors="replace") as file:
            lines = _first_lines(file, self.header_lines)
        return [cell for line in lines for cell in _split_line(line, self.separator)]

    def _parquet_blocks(self, indices: list[int]) -> Iterator[pa.RecordBatch]:
        """Yield the columns at these positions of a Parquet file."""
        with pq.ParquetFile(self.path, buffer_size=_BLOCK_BYTES) as file:
            titles = [file.schema_arrow.names[index] for index in indices]
            for block in file.iter_batches(columns=titles):
                yield pa.record_batch([self._typed_or_text(block[title], title) for title in titles], titles)

    def _typed_or_text(self, cells: pa.Array, title: str) -> pa.Array:
        """Keep a Parquet column of numbers, Booleans or times as it is, and cast any other to text."""
        if any(has_type(cells.type) for has_type in _KEPT_TYPES):
            return cells
        try:
            return cells.cast(pa.large_string())
        except pa.ArrowException:
            raise InputError(f"`{title}` in {self.label} is not text, numbers or dates; convert it.") from None

    def _has_rows(self) -> bool:
        with self.path.open(encoding="utf-8", errors="replace") as file:
            return any(line.strip() for line in islice(file, self.header_lines, None))

    def _text_blocks(self, indices: list[int]) -> Iterator[pa.RecordBatch]:
        """Yield the columns at these positions of a text table. Refuse a line with the wrong number of fields."""
        if not self._has_rows():  # pyarrow fails on a header alone, in a way that can abort the program as it exits
            return
        ragged_rows: list[pyarrow.csv.InvalidRow] = []

        def on_ragged_row(row: pyarrow.csv.InvalidRow) -> str:
            is_blank = not row.text.strip(_SEPARATORS + " " + _DOS_END_OF_FILE)
            if is_blank:
                return "skip"
            ragged_rows.append(row)
            return "error"

        # Titles may be empty or repeated, so pyarrow knows each column by its position.
        every_column = [str(index) for index in range(len(self.columns))]
        wanted = [str(index) for index in indices]
        read_options = pyarrow.csv.ReadOptions(
            use_threads=False, block_size=_BLOCK_BYTES, skip_rows=self.header_lines, column_names=every_column
        )
        parse_options = pyarrow.csv.ParseOptions(
            delimiter=self.separator, newlines_in_values=True, invalid_row_handler=on_ragged_row
        )
        convert_options = pyarrow.csv.ConvertOptions(
            include_columns=wanted,
            column_types=dict.fromkeys(wanted, pa.string()),
            null_values=[""],
            strings_can_be_null=True,
        )
        try:
            with pa.OSFile(str(self.path)) as file:
                yield from pyarrow.csv.open_csv(file, read_options, parse_options, convert_options)
        except (pa.ArrowInvalid, UnicodeError) as error:
            if ragged_rows:
                row = ragged_rows[0]
                raise InputError(
                    f"Line {row.number} of {self.label} has {row.actual_columns} field(s) where the header "
                    f"has {len(self.columns)}; the file is truncated, or a quote is missing."
                ) from None
            if isinstance(error, UnicodeError) or "UTF8" in str(error):
                raise encoding_error(self.label) from None
            raise


def _require_file(path: Path, label: object) -> None:
    if not path.is_file():
        raise InputError(f"{label} {'is not a file' if path.exists() else 'does not exist'}.")


def _detect_header(path: Path, label: str, lines: list[str], wanted: set[str]) -> TableFile:
    """Try each of a text table's first lines as the header, with each separator, and return the best reading.

    The best names the most `wanted` columns. Ties go to the earliest line, and then to the most columns.
    """
    candidates = []
    for number, line in enumerate(lines, 1):
        if line.strip():
            for separator in _SEPARATORS:
                columns = [column_name(title) for title in _split_line(line, separator)]
                candidates.append(TableFile(path, label, columns, separator, header_lines=number))

    def merit(table: TableFile) -> tuple[int, int, int]:
        return len(wanted.intersection(table.columns)), -table.header_lines, len(table.columns)

    best = max(candidates, key=merit)
    return replace(best, header_lines=0) if wanted.isdisjoint(best.columns) else best


def open_table(path: Path, wanted: Collection[str], label: str = "") -> TableFile:
    """Open a plain Parquet or UTF-8 text file, and find its columns.

    A text table's header is the line that names most of the `wanted` columns, and any lines above it are ignored. If
    no line names any, every line is a row, and the first line's cells are given as the columns.
    """
    label = label or str(path)
    _require_file(path, label)
    with path.open("rb") as file, reading(label):
        magic = file.peek(4)[:4]
        if magic == PARQUET_MAGIC:
            return TableFile(path, label, [column_name(title) for title in pq.read_schema(path).names])
        if magic in _WORKBOOK_MAGIC:
            raise InputError(f"{label} is a workbook or an archive; save the table as CSV UTF-8.")
        head = io.TextIOWrapper(file, "utf-8", errors="replace").read(_HEAD_CHARACTERS)
    if not head.strip("\ufeff \t\n"):
        raise InputError(f"{label} is empty.")
    lines = _first_lines(io.StringIO(head), _HEAD_LINES)
    if "\0" in lines[0]:  # as in UTF-16
        raise encoding_error(label)
    return _detect_header(path, label, lines, set(wanted))


@contextmanager
def open_id_table(path: Path, wanted: Collection[str], encoding: str | None) -> Iterator[TableFile]:
    """Open an opt-out list or a person map, which may be compressed. `encoding` is that of the source data.

    Such a file is often saved by another program than the source. One that is valid UTF-8 is read as such, since
    reading it in another encoding would garble some ids and miss their patients.
    """
    encoding = encoding or "utf-8"
    validate_encoding(encoding)
    _require_file(path, path)
    with unpacked(path) as plain, in_utf8(plain, "utf-8" if is_utf8(plain) else encoding, path) as recoded:
        yield open_table(recoded, wanted, str(path))
