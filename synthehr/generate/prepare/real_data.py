"""Bring the real data into a run: group by person, exclude, split, keep a private copy, and screen it."""

import logging
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import polars as pl

from synthehr.audit.policy import as_policy
from synthehr.audit.verdict import min_reported_count
from synthehr.cohort.hospital import write_hospital
from synthehr.cohort.identifiers.find import find_identifiers
from synthehr.cohort.identifiers.screening import Screening
from synthehr.cohort.layout import parquet_files
from synthehr.cohort.people.intake import take_people
from synthehr.cohort.profile import Profile, has_prefix
from synthehr.cohort.read import HELD_OUT, TRAIN, TUNING, Cohort, open_cohort
from synthehr.cohort.write import write_cohort
from synthehr.conventions import MIN_PEOPLE
from synthehr.errors import InputError
from synthehr.generate.pack import LABEL_FILE
from synthehr.generate.settings import CODE_LIST_OPTIONS, STARTING_POINT_OPTIONS, Training
from synthehr.run.folder import Run
from synthehr.run.manifest import DataSource
from synthehr.storage import atomic_folder, sha256
from synthehr.tables.importer import import_tables

log = logging.getLogger(__name__)

DATA_OPTIONS = ("data", "encoding", "resplit", "person_map", "exclude_code", "exclude_patients")
_DEMO_PATIENTS = 6000


def _hashes(path: Path) -> dict[str, str]:
    if not path.exists():
        raise InputError(f"{path} does not exist.")
    if path.is_file():
        return {"file": sha256(path)}
    files = [*parquet_files(path / "data"), *path.glob("metadata/*_splits.parquet"), path / LABEL_FILE]
    return {file.relative_to(path).as_posix(): sha256(file) for file in sorted(filter(Path.is_file, files))}


def fingerprint(training: Training) -> dict[str, Any]:
    """Return the options that are set, as the manifest's `Options` holds them."""
    options: dict[str, Any] = {}
    for name, value in vars(training).items():
        if value is None:
            continue
        if name in ("data", "person_map", "exclude_patients", "profile", *STARTING_POINT_OPTIONS):
            options[name] = _hashes(Path(value))
        elif name == "synthetic":
            options[name] = [_hashes(Path(path)) for path in value]
        elif name in CODE_LIST_OPTIONS:
            options[name] = sorted(set(value))
        elif name == "policy":
            options["min_people"] = min_reported_count(as_policy(value))
        else:
            options[name] = str(value) if name == "size" else value
    return options


def _as_meds(training: Training, scratch: Path) -> Path:
    data = training.data
    if data is None:
        write_hospital(scratch, _DEMO_PATIENTS)
    elif Path(data).is_file():
        import_tables(data, scratch, encoding=training.encoding)
    else:
        return Path(data)
    return scratch


def batches_without_codes(cohort: Cohort, prefixes: list[str]) -> Iterator[pl.DataFrame]:
    unmatched = set(prefixes)
    for events in cohort.batches():
        if prefixes:
            codes = events.select(pl.col("code").unique())
            unmatched -= {prefix for prefix in unmatched if codes.filter(has_prefix([prefix])).height}
            events = events.filter(~has_prefix(prefixes))
        yield events
    if unmatched:  # a misspelt prefix would let the protected codes through
        raise InputError(f"--exclude-code {min(unmatched)} matches no code; check its spelling and letter case.")


def ingest_real_data(training: Training, profile: Profile, run: Run, private: bool = False) -> dict[str, Any]:
    """Write `run.real`, and return the manifest's entries about it. `private` says that --epsilon will train on it."""
    before = run.manifest()
    with TemporaryDirectory(prefix=".scratch-", dir=run.private) as scratch:
        intake = take_people(
            _as_meds(training, Path(scratch) / "meds"),
            profile=profile,
            person_map=training.person_map,
            exclude_patients=training.exclude_patients,
            resplit=bool(training.resplit),
            encoding=training.encoding,
            shares=None if private or before.demo else before.source.shares,
            private=private,
        )
        cohort = intake.cohort
        people = {name: cohort.split(name).people for name in (TRAIN, TUNING, HELD_OUT)}
        if people[TRAIN] < MIN_PEOPLE or not people[TUNING]:
            raise InputError(
                f"Too few patients: {people[TRAIN]} are left for training, and it takes {MIN_PEOPLE} to learn "
                "anything; a release needs about a thousand."
            )
        log.info(f"People: {', '.join(f'{count:,} {name}' for name, count in people.items())}.")
        imported = cohort.metadata().get("synthehr", {})
        with atomic_folder(run.real) as folder:
            batches = batches_without_codes(cohort, list(training.exclude_code or ()))
            write_cohort(folder, batches, {}, cohort.descriptions(), cohort.subjects)
    source = DataSource(
        hashes=_hashes(Path(training.data)) if training.data else {},
        excluded_codes=bool(training.exclude_code or imported.get("excluded_codes")),
        excluded_patients=bool(training.exclude_patients or imported.get("excluded_patients")),
        shares=intake.shares,
        private_splits=private or not intake.dealt,
    )
    return {"demo": training.data is None or bool(imported.get("demo")), "source": source}


def log_screening(screening: Screening) -> Screening:
    """Log which identifiers are withheld or pooled, and pass the screening on."""
    for line in screening.lines():
        log.warning(line)
    return screening


def screen_identifiers(run: Run) -> Screening:
    """Find the identifiers in the run's data. Under --epsilon the private training does this, from its budget."""
    allowed = run.manifest().options.allow_code
    return log_screening(find_identifiers(open_cohort(run.real).split(TRAIN), run.profile(), allowed))
