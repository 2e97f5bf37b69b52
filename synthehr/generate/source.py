"""Bring the real data into a run: exclude, group by person, split, and keep a private copy."""

import logging
from collections.abc import Iterator
from dataclasses import fields
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import polars as pl

from synthehr.cohort.exclude import without_patients
from synthehr.cohort.hospital import write_hospital
from synthehr.cohort.importer.job import import_tables
from synthehr.cohort.layout import parquet_files
from synthehr.cohort.profile import Profile, has_prefix
from synthehr.cohort.read import HELD_OUT, MIN_PEOPLE, TRAIN, TUNING, Cohort, open_cohort
from synthehr.cohort.split import split_people, with_people
from synthehr.cohort.strata import pool_ages
from synthehr.cohort.write import write_cohort
from synthehr.errors import InputError
from synthehr.generate.pack import LABEL
from synthehr.generate.settings import BASES, Training
from synthehr.run import Run
from synthehr.storage import sha256, whole_folder

log = logging.getLogger(__name__)

DATA_OPTIONS = ("data", "resplit", "person_map", "exclude_code", "exclude_patients")
_DEMO_PATIENTS = 6000
_SPLIT_SEED = 0  # fixed, so that retraining never turns an earlier release's members into non-members


def _hashes(path: Path) -> dict[str, str]:
    if not path.exists():
        raise InputError(f"{path} does not exist.")
    if path.is_file():
        return {"file": sha256(path)}
    files = [*parquet_files(path / "data"), *path.glob("metadata/*_splits.parquet"), path / LABEL]
    return {file.relative_to(path).as_posix(): sha256(file) for file in sorted(filter(Path.is_file, files))}


def fingerprint(training: Training) -> dict[str, Any]:
    """Return the options that are set, with files as their hashes, so that moving a file changes nothing."""
    options: dict[str, Any] = {}
    for name in (field.name for field in fields(training)):
        if (value := getattr(training, name)) is None:
            continue
        if name in ("data", "person_map", "exclude_patients", "profile", *BASES):
            value = _hashes(Path(value))
        elif name == "synthetic":
            value = [_hashes(Path(path)) for path in value]
        elif name in ("exclude_code", "condition_on"):
            value = sorted(set(value))
        options[name] = str(value) if name == "size" else value
    return options


def split_cohort(
    data: str | Path, person_map: str | Path | None, exclude_patients: str | Path | None, resplit: bool
) -> Cohort:
    """Open a cohort and split it, in the one way that every command does."""
    cohort = open_cohort(data, use_splits=not resplit)
    cohort = with_people(cohort, person_map) if person_map else cohort
    return split_people(without_patients(cohort, exclude_patients) if exclude_patients else cohort, _SPLIT_SEED)


def _as_meds(data: str | Path | None, scratch: Path) -> Path:
    if data is None:
        write_hospital(scratch, _DEMO_PATIENTS)
    elif Path(data).is_file():
        import_tables(data, scratch)
    else:
        return Path(data)
    return scratch


def without_codes(cohort: Cohort, prefixes: list[str]) -> Iterator[pl.DataFrame]:
    unmatched = set(prefixes)
    for events in cohort.batches():
        if prefixes:
            codes = events.select(pl.col("code").unique())
            unmatched -= {prefix for prefix in unmatched if codes.filter(has_prefix([prefix])).height}
            events = events.filter(~has_prefix(prefixes))
        yield events
    if unmatched:  # a misspelt prefix would let the protected codes through
        raise InputError(f"--exclude-code {min(unmatched)} matches no code; check its spelling and letter case.")


def take_in(training: Training, profile: Profile, run: Run) -> dict[str, Any]:
    """Write `run.real`, and return the manifest's entries about it."""
    with TemporaryDirectory(prefix=".scratch-", dir=run.private) as scratch:
        meds = _as_meds(training.data, Path(scratch) / "meds")
        cohort = split_cohort(meds, training.person_map, training.exclude_patients, bool(training.resplit))
        people = {name: cohort.split(name).people for name in (TRAIN, TUNING, HELD_OUT)}
        if people[TRAIN] < MIN_PEOPLE or not people[TUNING]:
            raise InputError(
                f"Too few patients: {people[TRAIN]} are left for training, and it takes {MIN_PEOPLE} to learn "
                "anything; a release needs several hundred."
            )
        log.info(f"People: {', '.join(f'{count:,} {name}' for name, count in people.items())}.")
        earlier = cohort.metadata().get("synthehr", {})
        with whole_folder(run.real) as folder:
            batches = without_codes(cohort, list(training.exclude_code or ()))
            write_cohort(
                folder, (pool_ages(events, profile) for events in batches), {}, cohort.descriptions(), cohort.subjects
            )
    return {
        "demo": training.data is None or bool(earlier.get("demo")),
        "source": {
            "hashes": fingerprint(Training(data=training.data)).get("data", {}),
            "excluded_codes": bool(training.exclude_code or earlier.get("excluded_codes")),
            "excluded_patients": bool(training.exclude_patients or earlier.get("excluded_patients")),
        },
    }
