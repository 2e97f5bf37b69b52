"""Group subjects into people by a user's table."""

import logging
from dataclasses import dataclass, replace
from pathlib import Path

import polars as pl

from synthehr.cohort.people.ids import SOURCE_ID, clean_ids, normalise_ids, source_ids
from synthehr.cohort.read import ID, Cohort
from synthehr.cohort.table_files import open_id_table
from synthehr.errors import InputError

_SUBJECT_COLUMNS = ("subject_id", "patient_id")
_PERSON_COLUMNS = ("person", "person_id", "uniquepid", "patient_id", "mrn")
_KEY = pl.col("key")

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class PersonMap:
    """A user's table of subjects and people, matched to a cohort. `key` is the user's id for a person, as text."""

    rows: pl.DataFrame  # source_id, key: the whole file, which may list subjects that the cohort lacks
    keys: pl.DataFrame  # subject_id, key: the cohort's listed subjects

    def group(self, cohort: Cohort) -> Cohort:
        """Make one person of the subjects with one key. An unlisted subject is its own person."""
        people = self.keys.select(ID, mapped=ID.min().over("key"))
        subjects = cohort.subjects.join(people, on="subject_id", how="left", maintain_order="left")
        return replace(cohort, subjects=subjects.with_columns(person=pl.coalesce("mapped", ID)).drop("mapped"))

    def aliases(self) -> pl.DataFrame:
        """Return source_id and subject_id: each id by which the map knows a person, with one of their subjects.

        Those ids are the person's key, and the ids of all their listed subjects, whether in the cohort or not.
        """
        ids = pl.concat([self.rows, self.rows.with_columns(source_id=_KEY)]).unique()
        first_subjects = self.keys.group_by("key").agg(ID.min())
        return ids.join(first_subjects, on="key").select(SOURCE_ID, ID)


def _choose_columns(columns: list[str], path: str | Path) -> list[str]:
    """Return the names of a map's subject column and person column.

    The person column may have any name if it is the only other one.
    """
    subject = next((name for name in _SUBJECT_COLUMNS if name in columns), None)
    others = [name for name in columns if name and name != subject]
    person = others[0] if len(others) == 1 else next((name for name in _PERSON_COLUMNS if name in others), None)
    if subject is None or person is None:
        raise InputError(f"{path} needs the columns subject_id and person.")
    return [subject, person]


def _read_rows(path: str | Path, encoding: str | None) -> pl.DataFrame:
    """Return the map's distinct, complete rows, as source_id and key."""
    with open_id_table(Path(path), {*_SUBJECT_COLUMNS, *_PERSON_COLUMNS}, encoding) as table:
        parts = list(table.batches(_choose_columns(table.columns, path)))
    if not parts:
        raise InputError(f"{path} has no rows.")
    subjects, people = pl.concat(parts).get_columns()
    return pl.DataFrame({"source_id": clean_ids(subjects, path), "key": clean_ids(people, path)}).drop_nulls().unique()


def _look_up_keys(subjects: pl.DataFrame, rows: pl.DataFrame) -> pl.DataFrame:
    """Return subject_id and key for the subjects (source_id, subject_id) that the map's rows list.

    Each is looked up by its source id, or else by its subject_id, or else by its normalised source id. The search goes
    from the subject to the map, so that its result does not depend on the other subjects.
    """
    normalised_rows = rows.with_columns(source_id=normalise_ids(SOURCE_ID))
    unambiguous_rows = normalised_rows.filter(_KEY.n_unique().over("source_id") == 1)
    attempts = [(SOURCE_ID, rows), (ID.cast(pl.String), rows), (normalise_ids(SOURCE_ID), unambiguous_rows)]
    found = []
    for spelling, table in attempts:
        matched = subjects.with_columns(source_id=spelling).join(table, on="source_id").select(ID, _KEY).unique()
        found.append(matched)
        subjects = subjects.join(matched, on="subject_id", how="anti")
    return pl.concat(found)


def read_person_map(path: str | Path, cohort: Cohort, encoding: str | None = None) -> PersonMap:
    """Read a table of subject_id and person, and find the cohort's subjects in it."""
    rows = _read_rows(path, encoding)
    keys = _look_up_keys(source_ids(cohort), rows)
    if keys.is_empty() or keys["subject_id"].is_duplicated().any():
        raise InputError(f"{path} must list this cohort's subjects, each under one person.")
    unlisted = len(cohort) - keys.height
    if unlisted:
        log.warning("%d subject(s) are not in %s; each counts as a person.", unlisted, path)
    return PersonMap(rows, keys)


def apply_person_map(cohort: Cohort, person_map: str | Path, encoding: str | None = None) -> Cohort:
    """Group subjects by a table of subject_id and person. An unlisted subject is its own person."""
    return read_person_map(person_map, cohort, encoding).group(cohort)
