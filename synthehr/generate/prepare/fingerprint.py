"""Describe a training's options by their content, so that two commands can be compared even if files have moved."""

from pathlib import Path
from typing import Any

from synthehr.audit.policy import as_policy
from synthehr.audit.verdict import min_reported_count
from synthehr.cohort.layout import parquet_files
from synthehr.errors import InputError
from synthehr.generate.pack import LABEL_FILE
from synthehr.generate.settings import CODE_LIST_OPTIONS, STARTING_POINT_OPTIONS, Training
from synthehr.storage import sha256

_PATH_OPTIONS = ("data", "person_map", "exclude_patients", "profile", *STARTING_POINT_OPTIONS)


def content_hashes(path: Path) -> dict[str, str]:
    """Return the SHA-256 of a file, or of each file that identifies a MEDS folder or a pack."""
    if not path.exists():
        raise InputError(f"{path} does not exist.")
    if path.is_file():
        return {"file": sha256(path)}
    candidates = [*parquet_files(path / "data"), *path.glob("metadata/*_splits.parquet"), path / LABEL_FILE]
    files = sorted(filter(Path.is_file, candidates))
    return {file.relative_to(path).as_posix(): sha256(file) for file in files}


def fingerprint_options(training: Training) -> dict[str, Any]:
    """Return the options that are set, in the form of the manifest's `Options`.

    Paths become hashes, lists of codes are sorted, and a policy is reduced to its `min_people`.
    """
    options: dict[str, Any] = {}
    for name, value in vars(training).items():
        if value is None:
            continue
        if name in _PATH_OPTIONS:
            options[name] = content_hashes(Path(value))
        elif name == "synthetic":
            options[name] = [content_hashes(Path(path)) for path in value]
        elif name in CODE_LIST_OPTIONS:
            options[name] = sorted(set(value))
        elif name == "policy":
            options["min_people"] = min_reported_count(as_policy(value))
        elif name == "size":
            options[name] = str(value)
        else:
            options[name] = value
    return options
