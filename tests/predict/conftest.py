import shutil
from datetime import datetime, timedelta
from unittest import mock

import polars as pl
import pytest
import torch

from synthehr.cohort.read import HELD_OUT, SCHEMA, open_cohort, sort_events
from synthehr.cohort.write import write_cohort
from synthehr.generate.checkpoint import load_checkpoint
from synthehr.pipeline.query import embed_codes
from synthehr.predict.query import pretrain
from synthehr.run.folder import Run

T0 = datetime(2020, 1, 1)


@pytest.fixture(scope="session")
def hours():
    """Turn a number of hours into a timestamp."""
    return lambda count: T0 + timedelta(hours=count)


@pytest.fixture(scope="session")
def events_from(hours):
    """Make events from (subject, hours or None, code[, value])."""

    def make(*rows):
        events = []
        for subject, hour, code, *value in rows:
            events.append((subject, None if hour is None else hours(hour), code, value[0] if value else None))
        return sort_events(pl.DataFrame(events, SCHEMA, orient="row"))

    return make


@pytest.fixture(scope="session")
def as_meds(tmp_path_factory):
    """Write events as a MEDS folder in which everyone is held out."""

    def store(events):
        root = tmp_path_factory.mktemp("meds")
        splits = events.select(pl.col("subject_id").unique(), split=pl.lit(HELD_OUT))
        write_cohort(root, [sort_events(events)], {}, {}, splits)
        return root

    return store


@pytest.fixture(scope="session")
def run(trained_run, tmp_path_factory):
    """A copy of the trained run that predictions may write to."""
    return shutil.copytree(trained_run, tmp_path_factory.mktemp("predict") / "run")


@pytest.fixture(scope="session")
def query_run(run):
    """The same run with a query model, trained for a number of steps and not of seconds."""
    brief = {"_TIMES_PER_PATIENT": 0, "_MIN_STEPS": 60, "_BATCH_SIZE": 128, "_TUNING_BATCHES": 1}
    with mock.patch.multiple(pretrain, **brief):
        embed_codes(run, train_minutes=30)
    return run


@pytest.fixture(scope="session")
def checkpoint(trained_run):
    return load_checkpoint(Run(trained_run).model, torch.device("cpu"))


@pytest.fixture(scope="session")
def held_out(hospital):
    return open_cohort(hospital).split(HELD_OUT)


@pytest.fixture(scope="session")
def few_patients(held_out):
    """The events of 25 unseen patients."""
    return held_out.sample(25).frame()
