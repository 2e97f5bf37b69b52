"""Bring the real data into a run: group it by person, exclude, split, keep a copy, and screen it for identifiers."""

import logging
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import polars as pl

from synthehr.cohort.hospital import write_hospital
from synthehr.cohort.identifiers.find import find_identifiers
from synthehr.cohort.identifiers.screening import Screening
from synthehr.cohort.people.intake import group_and_split
from synthehr.cohort.profile import Profile, has_prefix
from synthehr.cohort.read import HELD_OUT, TRAIN, TUNING, Cohort, open_cohort
from synthehr.cohort.write import write_cohort
from synthehr.conventions import MIN_PEOPLE
from synthehr.errors import InputError
from synthehr.generate.prepare.fingerprint import content_hashes
from synthehr.generate.settings import Training
from synthehr.run.folder import Run
from synthehr.run.manifest import DataSource
from synthehr.storage import atomic_folder
from synthehr.tables.importer import import_tables

log = logging.getLogger(__name__)

# The options that decide what `run.real` holds.
DATA_OPTIONS = ("data", "encoding", "resplit", "person_map", "exclude_code", "exclude_patients")
_DEMO_PATIENTS = 6000


def _meds_folder(training: Training, scratch: Path) -> Path:
    """Return `--data` as a MEDS folder. An event table, or else the simulated hospital, is written to `scratch`."""
    if training.data is None:
        write_hospital(scratch, _DEMO_PATIENTS)
        return scratch
    if Path(training.data).is_file():
        import_tables(training.data, scratch, encoding=training.encoding)
        return scratch
    return Path(training.data)


def batches_without_codes(cohort: Cohort, prefixes: list[str]) -> Iterator[pl.DataFrame]:
    """Yield the cohort's batches without the codes that have these prefixes.

    After the last batch, this raises if a prefix matched nothing: a misspelt one would let the protected codes through.
    """
    unmatched = set(prefixes)
    for events in cohort.batches():
        if prefixes:
            codes = events.select(pl.col("code").unique())
            unmatched -= {prefix for prefix in unmatched if codes.filter(has_prefix([prefix])).height}
            events = events.filter(~has_prefix(prefixes))
        yield events
    if unmatched:
        raise InputError(f"--exclude-code {min(unmatched)} matches no code; check its spelling and letter case.")


def _require_enough_people(cohort: Cohort) -> None:
    """Refuse a cohort that is too small to train and tune on; otherwise log the size of each split."""
    people = {name: cohort.split(name).people for name in (TRAIN, TUNING, HELD_OUT)}
    if people[TRAIN] < MIN_PEOPLE or not people[TUNING]:
        raise InputError(
            f"Too few patients: {people[TRAIN]} are left for training, and it takes {MIN_PEOPLE} to learn "
            "anything; a release needs about a thousand."
        )
    sizes = ", ".join(f"{count:,} {name}" for name, count in people.items())
    log.info(f"People: {sizes}.")


def ingest_real_data(training: Training, profile: Profile, run: Run, dp: bool = False) -> dict[str, Any]:
    """Write the run's copy of the data to `run.real`, and return the manifest's `demo` and `source` entries.

    With `dp`, no person's presence may affect how another is grouped or split, as differential privacy needs.
    """
    manifest = run.manifest()
    # The shares of the run's earlier splits are kept, so that no person moves to another split.
    earlier_shares = None if dp or manifest.demo else manifest.source.shares
    with TemporaryDirectory(prefix=".scratch-", dir=run.private) as scratch:
        intake = group_and_split(
            _meds_folder(training, Path(scratch) / "meds"),
            profile=profile,
            person_map=training.person_map,
            exclude_patients=training.exclude_patients,
            resplit=bool(training.resplit),
            encoding=training.encoding,
            shares=earlier_shares,
            dp=dp,
        )
        cohort = intake.cohort
        _require_enough_people(cohort)
        import_metadata = cohort.metadata().get("synthehr", {})
        with atomic_folder(run.real) as folder:
            batches = batches_without_codes(cohort, list(training.exclude_code or ()))
            write_cohort(folder, batches, {}, cohort.descriptions(), cohort.subjects)
    source = DataSource(
        hashes=content_hashes(Path(training.data)) if training.data else {},
        excluded_codes=bool(training.exclude_code or import_metadata.get("excluded_codes")),
        excluded_patients=bool(training.exclude_patients or import_metadata.get("excluded_patients")),
        shares=intake.shares,
        private_splits=dp or not intake.used_shares,
    )
    is_demo = training.data is None or bool(import_metadata.get("demo"))
    return {"demo": is_demo, "source": source}


def log_screening(screening: Screening) -> Screening:
    """Warn of each identifier that is withheld or pooled, and return `screening` unchanged."""
    for line in screening.log_lines():
        log.warning(line)
    return screening


def screen_identifiers(run: Run) -> Screening:
    """Find and log the identifiers in the run's training split. A DP training does this itself, from its budget."""
    train = open_cohort(run.real).split(TRAIN)
    allow_list = run.manifest().options.allow_code
    return log_screening(find_identifiers(train, run.profile(), allow_list))
