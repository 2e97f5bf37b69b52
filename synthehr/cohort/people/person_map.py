"""Group subjects into people by a user's table."""

import logging
from dataclasses import dataclass, replace
from pathlib import Path

import polars as pl

from synthehr.cohort.people.ids import SOURCE_ID, clean_ids, loosely, source_ids
from synthehr.cohort.read import ID, Cohort
from synthehr.cohort.table_files import open_list
from synthehr.errors import InputError

_SUBJECT_COLUMNS = ("subject_id", "patient_id")
_PERSON_COLUMNS = ("person", "person_id", "uniquepid", "patient_id", "mrn")
_KEY = pl.col("key")

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class PersonMap:
    """A key is the user's name for a person."""

    rows: pl.DataFrame  # source_id, key: the whole file, which may list subjects that the cohort lacks
    keys: pl.DataFrame  # subject_id, key: the cohort's listed subjects

    def group(self, cohort: Cohort) -> Cohort:
        """Make one person of the subjects with one key. An unlisted subject is its own person."""
        people = self.keys.select(ID, mapped=ID.min().over("key"))
        subjects = cohort.subjects.join(people, on="subject_id", how="left", maintain_order="left")
        return replace(cohort, subjects=subjects.with_columns(person=pl.coalesce("mapped", ID)).drop("mapped"))

    def spellings(self) -> pl.DataFrame:
        """Return source_id and subject_id: each id by which the map knows a person, with one of their subjects."""
        ids = pl.concat([self.rows, self.rows.with_columns(source_id=_KEY)]).unique()
        return ids.join(self.keys.group_by("key").agg(ID.min()), on="key").select(SOURCE_ID, ID)


def _read_rows(path: str | Path, encoding: str | None) -> pl.DataFrame:
    with open_list(Path(path), {*_SUBJECT_COLUMNS, *_PERSON_COLUMNS}, encoding) as table:
        subject = [name for name in _SUBJECT_COLUMNS if name in table.columns][:1]
        others = [name for name in table.columns if name and name not in subject]
        person = others if len(others) == 1 else [name for name in _PERSON_COLUMNS if name in others][:1]
        if not (subject and person):
            raise InputError(f"{path} needs the columns subject_id and person.")
        parts = list(table.batches(subject + person))
    if not parts:
        raise InputError(f"{path} has no rows.")
    subjects, people = (clean_ids(column, path) for column in pl.concat(parts))
    return pl.DataFrame({"source_id": subjects, "key": people}).drop_nulls().unique()


def _keys_of(subjects: pl.DataFrame, rows: pl.DataFrame) -> pl.DataFrame:
    """Look each subject up by its source id, or else by its subject_id, or else by its source id spelled loosely.

    The search goes from the subject to the map, so that its result does not depend on the other subjects.
    """
    loose = rows.with_columns(source_id=loosely(SOURCE_ID)).filter(_KEY.n_unique().over("source_id") == 1)
    found = []
    for spelling, table in ((SOURCE_ID, rows), (ID.cast(pl.String), rows), (loosely(SOURCE_ID), loose)):
        found.append(subjects.with_columns(source_id=spelling).join(table, on="source_id").select(ID, _KEY).unique())
        subjects = subjects.join(found[-1], on="subject_id", how="anti")
    return pl.concat(found)


def read_person_map(path: str | Path, cohort: Cohort, encoding: str | None = None) -> PersonMap:
    """Read a table of subject_id and person, and find the cohort's subjects in it."""
    rows = _read_rows(path, encoding)
    keys = _keys_of(source_ids(cohort), rows)
    if keys.is_empty() or keys["subject_id"].is_duplicated().any():
        raise InputError(f"{path} must list this cohort's subjects, each under one person.")
    if unlisted := len(cohort) - keys.height:
        log.warning("%d subject(s) are not in %s; each counts as a person.", unlisted, path)
    return PersonMap(rows, keys)


def apply_person_map(cohort: Cohort, person_map: str | Path, encoding: str | None = None) -> Cohort:
    """Group subjects by a table of subject_id and person. An unlisted subject is its own person."""
    return read_person_map(person_map, cohort, encoding).group(cohort)
