from datetime import datetime, timedelta

import polars as pl
import pytest

from synthehr.cohort.hospital import simulate
from synthehr.cohort.read import SCHEMA, open_cohort, sort_events
from synthehr.cohort.write import write_cohort

DAY_ONE = datetime(2020, 1, 1)


@pytest.fixture(scope="session")
def events_of():
    """Make events from (subject, hours or None, code, value) rows."""

    def make(rows):
        timed = [(s, None if h is None else DAY_ONE + timedelta(hours=h), code, v) for s, h, code, v in rows]
        return sort_events(pl.DataFrame(timed, SCHEMA, orient="row"))

    return make


@pytest.fixture(scope="session")
def stored(tmp_path_factory):
    """Write events as MEDS and open them. `split` is an expression over subject_id."""

    def store(events, split=None, **made):
        root = tmp_path_factory.mktemp("meds")
        splits = None if split is None else events.select(pl.col("subject_id").unique()).with_columns(split=split)
        write_cohort(root, [events], {"synthehr": made}, splits=splits)
        return open_cohort(root)

    return store


@pytest.fixture(scope="session")
def perfect():
    """What a perfect generator of the simulated hospital would write."""
    return simulate(600, seed=7, first_id=10**6)
