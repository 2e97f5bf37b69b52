"""Small records and attack scores that the audit's tests share."""

from datetime import datetime, timedelta

import numpy as np
import polars as pl
from scipy import stats

from synthehr.audit.checks.attack_scores import Attack
from synthehr.cohort.read import SCHEMA, VALUE, sort_events


def named(checks, verdict="FAIL"):
    """Return the names of the checks with this verdict."""
    return {check.name for check in checks if check.verdict == verdict}


def noisy(events, rng):
    """Change every value by about 0.3%."""
    return events.with_columns((VALUE * pl.Series(1 + 0.003 * rng.normal(size=events.height))).cast(pl.Float32))


def record(*events):
    """Return one man's record, from events given as (day or None, code, value)."""
    start = datetime(2055, 1, 1)
    rows = [(1, None, "GENDER//M", None), (1, datetime(2000, 1, 1), "MEDS_BIRTH", None)]
    rows += [(1, None if day is None else start + timedelta(day), code, value) for day, code, value in events]
    return sort_events(pl.DataFrame(rows, SCHEMA, orient="row"))


def attack(members, non_members, auc=0.5, seed=0):
    """Scores whose AUC is `auc` almost exactly, or by chance around it if `seed` is not 0."""
    rng = np.random.default_rng(seed)
    shift = np.sqrt(2) * stats.norm.ppf(auc)
    draws = [rng.random(n) if seed else rng.permutation(np.arange(n) + 0.5) / n for n in (members, non_members)]
    is_member = np.arange(members + non_members) < members
    return Attack("attack", stats.norm.ppf(np.concatenate(draws)) + shift * is_member, is_member)
