"""Cohorts that are only a table of subjects, for tests that read no events."""

from pathlib import Path

import polars as pl

from synthehr.cohort.read import ID, Cohort


def cohort_of(subjects, per_person=1, split=None):
    """Return subjects 0, 1, 2 and so on, of whom each run of `per_person` is one person."""
    table = pl.select(subject_id=pl.int_range(subjects)).with_columns(
        person=ID // per_person, split=pl.lit(split, pl.String), events=1, files=[0]
    )
    return Cohort(Path("nowhere"), (), table)


def ids(cohort):
    return sorted(cohort.subjects["subject_id"])
