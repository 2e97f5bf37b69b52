from collections import Counter

import numpy as np

from synthehr.cohort.profile import load_profile
from synthehr.cohort.read import Cohort
from synthehr.fidelity.metrics.r2 import code_counts
from synthehr.fidelity.token_counts import count_codes_and_tokens
from synthehr.fidelity.token_scheme import GROUP, TokenScheme, fit_deciles


def test_a_worked_timeline_gets_the_published_tokens(events_of):
    values = events_of([(1, 0, "LAB//X", value) for value in range(1, 102)])
    events = events_of(
        [
            (1, None, "GENDER//F", None),
            (1, -24 * 365 * 63, "MEDS_BIRTH", None),
            (1, 0, "LAB//X", 1),
            (1, 0.05, "LAB//X", 55),  # 3 minutes: no interval
            (1, 2.5, "DIAGNOSIS//ICD//10//E1165", None),
            (1, 2.5 + 24 * 400, "LAB//X", 500),  # the longest interval, twice
        ]
    )
    counts = TokenScheme(load_profile(), fit_deciles(values)).count_tokens(events, code_counts(events))
    groups = Counter()
    for group, count in counts.select(GROUP, "count").iter_rows():
        groups[group] += count
    once = ["timeline start", "timeline end", "static age", "static sex", "icd_10_cm part 1", "icd_10_cm part 2"]
    once += ["quantile Q1", "quantile Q6", "quantile Q10", "interval from 2 h"]
    assert groups == dict.fromkeys(once, 1) | {"LAB": 3, "interval from 180 d": 2}


def test_counts_do_not_depend_on_the_batch_size(stored, perfect, monkeypatch):
    cohort, scheme = stored(perfect), TokenScheme(load_profile(), fit_deciles(perfect))
    whole = count_codes_and_tokens(cohort, scheme, lambda done: None)
    batches = Cohort.batches
    monkeypatch.setattr(Cohort, "batches", lambda self: batches(self, 15_000))
    pieces = count_codes_and_tokens(cohort, scheme, lambda done: None)
    for level in ("codes", "tokens"):
        ours, theirs = (getattr(counts, level).overall() for counts in (whole, pieces))
        assert ours.drop("share").equals(theirs.drop("share"))
        assert np.allclose(ours["share"], theirs["share"])
    assert whole.codes.overall()["count"].sum() == perfect.height
