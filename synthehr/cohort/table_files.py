"""Read a user's CSV, TSV or Parquet table in batches. Every cell of a text table stays text."""

import bz2
import codecs
import csv
import gzip
import io
import lzma
import re
import shutil
import unicodedata
import zipfile
import zlib
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import IO, Any

import polars as pl
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq

from synthehr.cohort.read import reading
from synthehr.errors import InputError

MAX_EXPANSION = 200  # times the packed size...
FREE_EXPANSION = 100_000_000  # ...unless the result is under this many bytes
BATCH_ROWS = 500_000
DECOMPRESSORS: dict[str, Callable[[Any], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": lambda file: pa.CompressedInputStream(file, "zstd"),
}
_PARQUET = b"PAR1"
_SEPARATORS = ",;\t|"
_BLOCK_BYTES = 1 << 21
_HEAD_CHARACTERS, _HEAD_LINES = 1 << 18, 50


def column_name(title: str) -> str:
    """Spell a column's title so that letter case and spacing do not matter."""
    return re.sub(r"[\s_-]+", "_", unicodedata.normalize("NFKC", title).strip('\ufeff" \t\xa0').casefold())


def check_expansion(size: int, packed: int, label: object) -> None:
    if size > max(FREE_EXPANSION, MAX_EXPANSION * packed):
        raise InputError(f"{label} expands over {MAX_EXPANSION} times, the limit; if you trust it, unpack it first.")


@contextmanager
def unpacking(label: object) -> Iterator[None]:
    try:
        yield
    except (OSError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error, lzma.LZMAError) as error:
        raise InputError(f"Cannot unpack {label}: it is truncated, damaged or encrypted.") from error


@contextmanager
def unpacked(path: Path, member: str | None = None, scratch: Path | None = None) -> Iterator[Path]:
    """Yield a plain file with the content of `path`, or of a member of that zip, decompressed under `scratch`."""
    decompress, label = DECOMPRESSORS.get(Path(member or path).suffix.lower()), member or path
    if not (member or decompress):
        yield path
        return
    with TemporaryDirectory(dir=scratch) as folder, path.open("rb") as packed:
        with unpacking(label):
            stream: IO[bytes] = zipfile.ZipFile(packed).open(member) if member else packed  # noqa: SIM115
            stream = decompress(stream) if decompress else stream
        with (plain := Path(folder) / "table").open("wb") as file:
            while True:
                with unpacking(label):  # and not around the write, whose failure means a full disk
                    block = stream.read(_BLOCK_BYTES)
                if not block:
                    break
                file.write(block)
                check_expansion(file.tell(), path.stat().st_size, label)
        yield plain


@contextmanager
def in_utf8(path: Path, encoding: str, label: object, scratch: Path | None = None) -> Iterator[Path]:
    """Yield a UTF-8 copy of a text table. pyarrow would recode on a thread that can abort the program as it exits."""
    with path.open("rb") as file:
        as_is = codecs.lookup(encoding).name == "utf-8" or file.read(4) == _PARQUET
    if as_is:
        yield path
        return
    with TemporaryDirectory(dir=scratch) as folder:
        copy = Path(folder) / "table"
        with path.open(encoding=encoding, newline="") as file, copy.open("w", encoding="utf-8", newline="") as recoded:
            try:
                shutil.copyfileobj(file, recoded)
            except UnicodeError:
                raise _wrong_encoding(label, encoding) from None
        yield copy


@dataclass(frozen=True)
class TableFile:
    path: Path
    label: str  # its name in messages
    columns: list[str]  # as `column_name` spells them
    separator: str | None = None  # None for Parquet
    preamble: int = 0  # lines down to and including the header

    def batches(self, columns: Collection[str]) -> Iterator[pl.DataFrame]:
        """Yield these columns of every row. An empty cell is null."""
        if twice := [name for name in columns if self.columns.count(name) > 1]:
            raise InputError(f"{self.label} has two columns named `{twice[0]}`; rename or remove one.")
        places = [self.columns.index(name) for name in columns]
        held: list[pa.RecordBatch] = []
        with reading(self.label):
            for block in self._text(places) if self.separator else self._parquet(places):
                held.append(block.rename_columns(list(columns)))
                if sum(map(len, held)) >= BATCH_ROWS or len(held) * _BLOCK_BYTES >= 1 << 27:
                    yield pl.DataFrame(pa.Table.from_batches(held))
                    held = []
            if held:
                yield pl.DataFrame(pa.Table.from_batches(held))

    def heading(self) -> list[str]:
        """Return the cells of a text table's header and of the lines above it."""
        if not self.separator:
            return []
        with reading(self.label), self.path.open(encoding="utf-8", errors="replace") as file:
            lines = [line[: csv.field_size_limit()] for line in islice(file, self.preamble)]
        return [cell for line in lines for cell in next(csv.reader([line], delimiter=self.separator))]

    def _parquet(self, places: list[int]) -> Iterator[pa.RecordBatch]:
        with pq.ParquetFile(self.path, buffer_size=_BLOCK_BYTES) as file:
            titles = [file.schema_arrow.names[place] for place in places]
            for block in file.iter_batches(columns=titles):
                yield pa.record_batch([self._typed_or_text(block[title], title) for title in titles], titles)

    def _typed_or_text(self, cells: pa.Array, title: str) -> pa.Array:
        kinds = (
            pa.types.is_integer,
            pa.types.is_floating,
            pa.types.is_boolean,
            pa.types.is_timestamp,
            pa.types.is_date,
        )
        try:
            return cells if any(is_kind(cells.type) for is_kind in kinds) else cells.cast(pa.large_string())
        except pa.ArrowException:
            raise InputError(f"`{title}` in {self.label} is not text, numbers or dates; convert it.") from None

    def _has_rows(self) -> bool:
        with self.path.open(encoding="utf-8", errors="replace") as file:
            return any(line.strip() for line in islice(file, self.preamble, None))

    def _text(self, places: list[int]) -> Iterator[pa.RecordBatch]:
        if not self._has_rows():  # pyarrow fails on a header alone, in a way that can abort the program as it exits
            return
        ragged: list[pyarrow.csv.InvalidRow] = []

        def judge(row: pyarrow.csv.InvalidRow) -> str:
            if not row.text.strip(_SEPARATORS + " \x1a"):
                return "skip"
            ragged.append(row)
            return "error"

        names, wanted = list(map(str, range(len(self.columns)))), list(map(str, places))
        read = pyarrow.csv.ReadOptions(
            use_threads=False,
            block_size=_BLOCK_BYTES,
            skip_rows=self.preamble,
            column_names=names,
        )
        parse = pyarrow.csv.ParseOptions(delimiter=self.separator, newlines_in_values=True, invalid_row_handler=judge)
        convert = pyarrow.csv.ConvertOptions(
            include_columns=wanted,
            column_types=dict.fromkeys(wanted, pa.string()),
            null_values=[""],
            strings_can_be_null=True,
        )
        try:
            with pa.OSFile(str(self.path)) as file:
                yield from pyarrow.csv.open_csv(file, read, parse, convert)
        except (pa.ArrowInvalid, UnicodeError) as error:
            if ragged:
                raise InputError(
                    f"Line {ragged[0].number} of {self.label} has {ragged[0].actual_columns} field(s) where the header "
                    f"has {len(names)}; the file is truncated, or a quote is missing."
                ) from None
            if isinstance(error, UnicodeError) or "UTF8" in str(error):
                raise _wrong_encoding(self.label) from None
            raise


def _wrong_encoding(label: object, encoding: str = "utf-8") -> InputError:
    return InputError(f"{label} is not {encoding} text; save it as CSV UTF-8, or pass its --encoding.")


def _check_is_file(path: Path, label: object) -> None:
    if not path.is_file():
        raise InputError(f"{label} {'is not a file' if path.exists() else 'does not exist'}.")


def open_table(path: Path, wanted: Collection[str], label: str = "") -> TableFile:
    """Open a plain file. Its header is the line that names most of the `wanted` columns; what is above is a title.

    If no line names any, the first line's cells are given as the columns and `preamble` is 0.
    """
    label = label or str(path)
    _check_is_file(path, label)
    with path.open("rb") as file, reading(label):
        magic = file.peek(4)[:4]
        if magic == _PARQUET:
            return TableFile(path, label, [column_name(title) for title in pq.read_schema(path).names])
        if magic in (b"PK\3\4", b"\xd0\xcf\x11\xe0"):
            raise InputError(f"{label} is a workbook or an archive; save the table as CSV UTF-8.")
        head = io.TextIOWrapper(file, "utf-8", errors="replace").read(_HEAD_CHARACTERS)
    lines = [line[: csv.field_size_limit()] for line in islice(io.StringIO(head), _HEAD_LINES)]
    if not head.strip("\ufeff \t\n"):
        raise InputError(f"{label} is empty.")
    if "\0" in lines[0]:
        raise _wrong_encoding(label)
    tables = [
        TableFile(path, label, [column_name(title) for title in next(csv.reader([line], delimiter=mark))], mark, number)
        for number, line in enumerate(lines, 1)
        for mark in _SEPARATORS
        if line.strip()
    ]
    best = max(tables, key=lambda t: (len(set(t.columns) & set(wanted)), -t.preamble, len(t.columns)))
    return best if set(best.columns) & set(wanted) else TableFile(path, label, best.columns, best.separator, 0)


def check_encoding(encoding: str) -> None:
    try:
        "".encode(encoding)
    except LookupError as error:
        raise InputError("That --encoding is unknown; try utf-8, utf-16 or cp1252.") from error


def _is_utf8(path: Path) -> bool:
    try:
        return "\0" not in path.read_text(encoding="utf-8")
    except UnicodeError:
        return False


@contextmanager
def open_list(path: Path, wanted: Collection[str], encoding: str | None) -> Iterator[TableFile]:
    """Open a table of ids, perhaps compressed, in the source's encoding.

    A list is often saved by another program than the source. One that is valid UTF-8 is read as such, since reading it
    in another encoding would garble some ids and miss their patients.
    """
    check_encoding(encoding := encoding or "utf-8")
    _check_is_file(path, path)
    with unpacked(path) as plain, in_utf8(plain, "utf-8" if _is_utf8(plain) else encoding, path) as recoded:
        yield open_table(recoded, wanted, str(path))


def text(column: str) -> pl.Expr:
    """Read a column as trimmed text in one Unicode form; an empty cell, or a database's word for one, is null."""
    cell = pl.col(column).cast(pl.String).str.strip_chars(" \t\r\n\xa0\0\ufeff\u200b").str.normalize("NFC")
    cell = cell.str.replace_all("\xa0", " ", literal=True)  # or an --exclude-code that looks the same would miss it
    cell = cell.str.replace(r'^"([^"]*)"$', "$1")  # a reader keeps the quotes of a field that starts with a space
    return pl.when(~cell.is_in(["", "NULL", r"\N"])).then(cell)
