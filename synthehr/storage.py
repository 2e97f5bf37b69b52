"""Write files and folders so that a crash or a full disk never leaves half of one."""

import hashlib
import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from synthehr.errors import InputError


def _flush(path: Path) -> None:
    """Force a file's bytes to the disk, so that a rename cannot reach it before them."""
    with path.open("r+b") as file:
        os.fsync(file.fileno())


def temporary_path(path: Path) -> Path:
    """Return where `path` is written until it is whole."""
    return path.with_name(f".{path.name}.synthehr-partial")


@contextmanager
def atomic_file(path: Path) -> Iterator[Path]:
    """Yield a temporary path that becomes `path` once the block ends without error."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = temporary_path(path)
    try:
        yield partial
        _flush(partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


@contextmanager
def atomic_folder(path: Path, staging: Path | None = None) -> Iterator[Path]:
    """Yield an empty folder in `staging` (default: beside `path`) that replaces `path` once the block ends.

    The caller must own `path`: whatever stood there is deleted.
    """
    staging = staging or path.parent
    partial = temporary_path(staging / path.name)
    replaced = staging / f".{path.name}.synthehr-replaced"
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir(parents=True)
    try:
        yield partial
        for file in filter(Path.is_file, partial.rglob("*")):
            _flush(file)
        shutil.rmtree(replaced, ignore_errors=True)
        if path.exists():
            path.rename(replaced)
        path.parent.mkdir(parents=True, exist_ok=True)
        partial.rename(path)
        shutil.rmtree(replaced, ignore_errors=True)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


@contextmanager
def locked(path: Path, busy: str) -> Iterator[None]:
    """Hold a lock that the operating system frees if the process dies. `busy` is the error if another has it."""
    try:
        held = FileLock(path).acquire(timeout=0)
    except Timeout:
        raise InputError(busy) from None
    with held:
        yield


def write_json(path: Path, content: Any) -> None:
    with atomic_file(path) as partial:
        partial.write_text(json.dumps(content, indent=1, allow_nan=False) + "\n", encoding="utf-8")


def read_versioned(path: Path, newest: int) -> dict[str, Any]:
    """Read a JSON object of ours, refusing one that is damaged or from a later release."""
    try:
        content = json.loads(path.read_bytes())
        newer = content["format_version"] > newest
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(f"{path} is missing or damaged; restore it from a copy, or start a new run.") from error
    if newer:
        raise InputError(f"{path} has format version {content['format_version']}, newer than ours; upgrade synthehr.")
    return dict(content)


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
