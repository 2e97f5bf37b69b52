"""Find the tables in a file, a folder or a zip."""

import re
import zipfile
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath

from synthehr.cohort.layout import files_under
from synthehr.cohort.table_files import TableFile, open_table
from synthehr.cohort.unpack import DECOMPRESSORS, in_utf8, unpacked, unpacking, validate_expansion
from synthehr.errors import InputError

_COMPRESSIONS = "|".join(map(re.escape, DECOMPRESSORS))
# The ending of a table's file, such as `.csv`, `.csv.gz` or `.snappy.parquet`.
_TABLE_ENDING = re.compile(rf"(\.(snappy|zstd|gz))?\.(csv|tsv|tab|psv|txt|parquet|pq)({_COMPRESSIONS})?$")
_PART_NUMBER = re.compile(r"[_.-]\d+$")  # as in `labs_001`
_HIDDEN_PREFIXES = (".", "__MACOSX", "~$")  # of what macOS and Office leave beside a user's files
MAX_FILES = 100_000


@dataclass(frozen=True)
class SourceFile:
    """A file of the source: one on disk, or the `member` of the zip at `path`."""

    name: PurePosixPath  # within the source, as if every zip were unpacked where it lies
    path: Path
    size: int  # in bytes
    member: str | None = None

    @property
    def stem(self) -> str:
        """The file's name in lower case, without its ending."""
        return _TABLE_ENDING.sub("", self.name.name.lower())

    @property
    def folder(self) -> str:
        """The name of the folder that holds the file, in lower case."""
        return self.name.parent.name.lower()

    @contextmanager
    def open(self, wanted: Collection[str], encoding: str, scratch: Path) -> Iterator[TableFile]:
        """Unpack and recode the file under `scratch` as needed, and open it. The `wanted` columns find its header."""
        with (
            unpacked(self.path, self.member, scratch) as plain,
            in_utf8(plain, encoding, self.name, scratch) as recoded,
        ):
            yield open_table(recoded, wanted, str(self.name))


def _is_zip(path: Path) -> bool:
    return path.suffix.lower() == ".zip"


def _zip_members(path: Path, folder: PurePosixPath) -> list[SourceFile]:
    """List the files of a zip that lies in `folder`. Their names are only labels: nothing is written there."""
    with unpacking(path), zipfile.ZipFile(path) as archive:
        members = [member for member in archive.infolist() if not member.is_dir()]
    validate_expansion(sum(member.file_size for member in members), path.stat().st_size, path)
    return [
        SourceFile(folder / member.filename.replace("\\", "/"), path, member.file_size, member.filename)
        for member in members
    ]


def _is_table(file: SourceFile) -> bool:
    """Tell whether a file has a table's ending, and is not hidden."""
    is_hidden = any(part.startswith(_HIDDEN_PREFIXES) for part in file.name.parts)
    return not is_hidden and bool(_TABLE_ENDING.search(file.name.name.lower()))


def find_tables(source: Path, ignored: Collection[Path] = ()) -> list[SourceFile]:
    """List the table files of a source, sorted by name, except those at or under the resolved paths in `ignored`."""
    if not source.exists():
        raise InputError(f"{source} does not exist.")
    if source.is_file() and not _is_zip(source):
        return [SourceFile(PurePosixPath(source.name), source, source.stat().st_size)]

    paths = [source] if source.is_file() else files_under(source)
    files = []
    for path in paths:
        if any(path.resolve().is_relative_to(other) for other in ignored):
            continue
        name = PurePosixPath(path.relative_to(source).as_posix())
        if _is_zip(path):
            files += _zip_members(path, name.parent)
        else:
            files.append(SourceFile(name, path, path.stat().st_size))

    tables = sorted(filter(_is_table, files), key=lambda file: file.name)
    if not tables:
        raise InputError(f"{source} holds no CSV, TSV or Parquet table.")
    if len(tables) > MAX_FILES:
        raise InputError(f"{source} holds over {MAX_FILES:,} tables, the limit; merge them into fewer files.")
    return tables


def _matching_files(pattern: str, files: Sequence[SourceFile]) -> list[SourceFile]:
    """Return the files whose name matches a lower-case pattern, or else those whose folder's name does."""
    if pattern == "*":
        # Leave out a MEDS folder's metadata, and notes such as README.txt, unless there is nothing else.
        data = [file for file in files if file.name.parent.name != "metadata" and file.name.suffix.lower() != ".txt"]
        return data or list(files)

    def has_name(file: SourceFile) -> bool:
        names = (file.stem, _PART_NUMBER.sub("", file.stem), f"{file.folder}/{file.stem}")
        return any(fnmatchcase(name, pattern) for name in names)

    return [file for file in files if has_name(file)] or [file for file in files if fnmatchcase(file.folder, pattern)]


def files_of_table(table: str, files: Sequence[SourceFile]) -> list[SourceFile]:
    """Return the files of a table: `labs.csv`, or `labs_001.csv` and so on, or else whatever is in a folder `labs`.

    `table` may be a pattern with `*`. Two files with one name are refused, since they would give every event twice.
    """
    pattern = _TABLE_ENDING.sub("", table.lower()).replace("[", "[[]")  # a bracket stands for itself
    found = _matching_files(pattern, files)
    seen: dict[tuple[PurePosixPath | None, str], SourceFile] = {}
    for file in found:
        # Only a pattern may find one name in two folders, as in train/0 and tuning/0.
        key = (file.name.parent if "*" in pattern else None, file.stem)
        if key in seen:
            raise InputError(f"{seen[key].name} and {file.name} look like copies of one table; keep one in the source.")
        seen[key] = file
    return found
