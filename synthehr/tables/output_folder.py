"""Claim an import's output folder: it appears whole or not at all, and never over files that no import wrote."""

import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from synthehr.cohort.layout import DATASET_FILE
from synthehr.errors import InputError
from synthehr.storage import atomic_folder, locked

FORMAT_VERSION = 1


def import_record(files: Iterable[str]) -> dict[str, Any]:
    """Return the entry in dataset.json by which a later import can tell this import's files from a user's."""
    return {"import": {"format_version": FORMAT_VERSION, "files": sorted(files)}}


def _files_of_earlier_import(out: Path) -> set[Path]:
    """Return the files that an earlier import wrote in `out`, by its `import_record`. Without one, there are none."""
    try:
        record = json.loads((out / DATASET_FILE).read_bytes())["synthehr"]["import"]
        return {out / name for name in (*record["files"], DATASET_FILE)}
    except (OSError, ValueError, KeyError, TypeError):
        return set()


def _require_replaceable(out: Path) -> None:
    """Allow only a new or empty folder, or an earlier import to which nothing was added."""
    if out.is_file() or out == Path.cwd() or out.is_mount():
        raise InputError(f"--out {out} cannot be replaced; name a new folder.")
    files = _files_of_earlier_import(out)
    folders = {folder for file in files for folder in file.parents}
    if any(entry not in files and entry not in folders for entry in out.rglob("*")):
        raise InputError(f"{out} holds files that `synthehr import` did not write; pass a new or empty --out folder.")


@contextmanager
def claim_output(out: Path) -> Iterator[Path]:
    """Lock `out`, and yield an owner-only temporary folder that replaces it if the block succeeds.

    The operating system frees the lock if the process dies.
    """
    out.parent.mkdir(parents=True, exist_ok=True)
    with locked(out.parent / f".{out.name}.synthehr-lock", f"Another import is writing {out}; wait for it to end."):
        _require_replaceable(out)
        with atomic_folder(out) as root:
            root.chmod(0o700)
            yield root
            _require_replaceable(out)  # someone may have put files there meanwhile
