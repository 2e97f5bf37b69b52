"""Turn a compressed, zipped or differently encoded table into a plain UTF-8 file, with a limit against zip bombs."""

import bz2
import codecs
import gzip
import lzma
import shutil
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import IO, Any

import pyarrow as pa

from synthehr.errors import InputError

MAX_EXPANSION = 200  # times the packed size...
FREE_EXPANSION = 100_000_000  # ...unless the result is under this many bytes
DECOMPRESSORS: dict[str, Callable[[Any], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": lambda file: pa.CompressedInputStream(file, "zstd"),
}
PARQUET_MAGIC = b"PAR1"  # the first bytes of a Parquet file
_COPY_BYTES = 2 * 2**20  # decompressed between two looks at the limit


def validate_expansion(unpacked_bytes: int, packed_bytes: int, label: object) -> None:
    """Refuse a file that grows past the limit as it is unpacked. `label` names it in the message."""
    if unpacked_bytes > max(FREE_EXPANSION, MAX_EXPANSION * packed_bytes):
        raise InputError(f"{label} expands over {MAX_EXPANSION} times, the limit; if you trust it, unpack it first.")


@contextmanager
def unpacking(label: object) -> Iterator[None]:
    """Turn a decompressor's failure into an InputError that names the file."""
    try:
        yield
    except (OSError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error, lzma.LZMAError) as error:
        raise InputError(f"Cannot unpack {label}: it is truncated, damaged or encrypted.") from error


@contextmanager
def unpacked(path: Path, member: str | None = None, scratch: Path | None = None) -> Iterator[Path]:
    """Yield a plain file with the content of `path`, or of a member of that zip.

    Whatever must be decompressed goes to a temporary file under `scratch`. A plain file is yielded as it is.
    """
    label = member or path
    decompress = DECOMPRESSORS.get(Path(label).suffix.lower())
    if not (member or decompress):
        yield path
        return
    with TemporaryDirectory(dir=scratch) as folder, path.open("rb") as packed:
        with unpacking(label):
            stream: IO[bytes] = zipfile.ZipFile(packed).open(member) if member else packed  # noqa: SIM115
            if decompress:
                stream = decompress(stream)
        plain = Path(folder) / "table"
        with plain.open("wb") as file:
            while True:
                with unpacking(label):  # and not around the write, whose failure means a full disk
                    block = stream.read(_COPY_BYTES)
                if not block:
                    break
                file.write(block)
                validate_expansion(file.tell(), path.stat().st_size, label)
        yield plain


def validate_encoding(encoding: str) -> None:
    try:
        "".encode(encoding)
    except LookupError as error:
        raise InputError("That --encoding is unknown; try utf-8, utf-16 or cp1252.") from error


def encoding_error(label: object, encoding: str = "utf-8") -> InputError:
    return InputError(f"{label} is not {encoding} text; save it as CSV UTF-8, or pass its --encoding.")


def is_utf8(path: Path) -> bool:
    """Tell whether a file is UTF-8 text. UTF-16 can pass for that, but has NUL bytes."""
    try:
        return "\0" not in path.read_text(encoding="utf-8")
    except UnicodeError:
        return False


@contextmanager
def in_utf8(path: Path, encoding: str, label: object, scratch: Path | None = None) -> Iterator[Path]:
    """Yield a temporary UTF-8 copy of a text table, or the file itself if it is Parquet or `encoding` is UTF-8.

    pyarrow could recode as it reads, but does so on a thread that can abort the program as it exits.
    """
    with path.open("rb") as file:
        needs_no_copy = codecs.lookup(encoding).name == "utf-8" or file.read(len(PARQUET_MAGIC)) == PARQUET_MAGIC
    if needs_no_copy:
        yield path
        return
    with TemporaryDirectory(dir=scratch) as folder:
        copy = Path(folder) / "table"
        with path.open(encoding=encoding, newline="") as file, copy.open("w", encoding="utf-8", newline="") as recoded:
            try:
                shutil.copyfileobj(file, recoded)
            except UnicodeError:
                raise encoding_error(label, encoding) from None
        yield copy
