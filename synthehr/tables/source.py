"""Find the tables in a file, a folder or a zip."""

import re
import zipfile
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath

from synthehr.cohort.layout import files_under
from synthehr.cohort.table_files import (
    DECOMPRESSORS,
    TableFile,
    check_expansion,
    in_utf8,
    open_table,
    unpacked,
    unpacking,
)
from synthehr.errors import InputError

_ENDING = re.compile(
    rf"(\.(snappy|zstd|gz))?\.(csv|tsv|tab|psv|txt|parquet|pq)({'|'.join(map(re.escape, DECOMPRESSORS))})?$"
)
MAX_FILES = 100_000


@dataclass(frozen=True)
class SourceFile:
    name: PurePosixPath  # within the source, as if every zip were unpacked where it lies
    path: Path
    size: int
    member: str | None = None

    @property
    def stem(self) -> str:
        return _ENDING.sub("", self.name.name.lower())

    @contextmanager
    def open(self, wanted: Collection[str], encoding: str, scratch: Path) -> Iterator[TableFile]:
        with (
            unpacked(self.path, self.member, scratch) as plain,
            in_utf8(plain, encoding, self.name, scratch) as recoded,
        ):
            yield open_table(recoded, wanted, str(self.name))


def _members(path: Path, folder: PurePosixPath) -> list[SourceFile]:
    """List a zip. Its members' names are only labels: nothing is ever written under them."""
    with unpacking(path), zipfile.ZipFile(path) as archive:
        members = [member for member in archive.infolist() if not member.is_dir()]
    check_expansion(sum(member.file_size for member in members), path.stat().st_size, path)
    return [SourceFile(folder / m.filename.replace("\\", "/"), path, m.file_size, m.filename) for m in members]


def _is_table(file: SourceFile) -> bool:
    hidden = any(part.startswith((".", "__MACOSX", "~$")) for part in file.name.parts)
    return not hidden and bool(_ENDING.search(file.name.name.lower()))


def find_tables(source: Path, ignored: Collection[Path] = ()) -> list[SourceFile]:
    """List the tables of a source, apart from those at or under the resolved paths in `ignored`."""
    if not source.exists():
        raise InputError(f"{source} does not exist.")
    if source.is_file() and source.suffix.lower() != ".zip":
        return [SourceFile(PurePosixPath(source.name), source, source.stat().st_size)]
    files = []
    for path in [source] if source.is_file() else files_under(source):
        name = PurePosixPath(path.relative_to(source).as_posix())
        if not any(path.resolve().is_relative_to(other) for other in ignored):
            is_zip = path.suffix.lower() == ".zip"
            files += _members(path, name.parent) if is_zip else [SourceFile(name, path, path.stat().st_size)]
    tables = sorted(filter(_is_table, files), key=lambda file: file.name)
    if not tables:
        raise InputError(f"{source} holds no CSV, TSV or Parquet table.")
    if len(tables) > MAX_FILES:
        raise InputError(f"{source} holds over {MAX_FILES:,} tables, the limit; merge them into fewer files.")
    return tables


def parts_of(table: str, files: Sequence[SourceFile]) -> list[SourceFile]:
    """Return the files of a table: `labs.csv`, or `labs_001.csv` and so on, or else whatever is in a folder `labs`."""
    pattern = _ENDING.sub("", table.lower()).replace("[", "[[]")
    if pattern == "*":  # every table but a MEDS folder's metadata and notes such as README.txt
        found = [f for f in files if f.name.parent.name != "metadata" and f.name.suffix.lower() != ".txt"] or list(
            files
        )
    else:
        names = [
            (f, (f.stem, re.sub(r"[_.-]\d+$", "", f.stem), f"{f.name.parent.name.lower()}/{f.stem}")) for f in files
        ]
        found = [f for f, spellings in names if any(fnmatchcase(name, pattern) for name in spellings)]
        found = found or [f for f in files if fnmatchcase(f.name.parent.name.lower(), pattern)]
    seen: dict[object, SourceFile] = {}
    for file in found:
        # Only a pattern may find one name in two folders, as in train/0 and tuning/0.
        if (twin := seen.setdefault((file.name.parent if "*" in pattern else None, file.stem), file)) is not file:
            raise InputError(f"{twin.name} and {file.name} look like copies of one table; keep one in the source.")
    return found
