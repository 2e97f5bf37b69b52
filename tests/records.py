"""Small cohorts written by hand, for tests."""

from datetime import datetime, timedelta

import polars as pl

from synthehr.cohort.profile import load_profile
from synthehr.cohort.read import SCHEMA, open_cohort, sort_events
from synthehr.cohort.write import write_cohort
from synthehr.timeline.fit import fit_tokenizer

START = datetime(2020, 3, 1, 8, 30)


def frame(*patients, first_id=0):
    """Each patient is a list of (hours or None, code[, value])."""
    rows = [
        (number, None if hours is None else START + timedelta(hours=hours), code, value[0] if value else None)
        for number, patient in enumerate(patients, first_id)
        for hours, code, *value in patient
    ]
    return sort_events(pl.DataFrame(rows, schema=SCHEMA, orient="row"))


def tokenizer_of(events, folder, **options):
    write_cohort(folder, [events], {})
    return fit_tokenizer(open_cohort(folder), load_profile(), **options)


def story(events):
    """Return one patient's events as (hours or None, code, value)."""
    return [
        (None if time is None else (time - START) / timedelta(hours=1), code, value)
        for time, code, value in events.select("time", "code", "numeric_value").iter_rows()
    ]
