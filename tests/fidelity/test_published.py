from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import r2_score

from synthehr.cohort.profile import load_profile
from synthehr.cohort.read import Cohort
from synthehr.fidelity.metrics.r2 import code_counts, headline_r2, r2
from synthehr.fidelity.tokens import GROUP, Scheme, fit_deciles, take_census


def spelt(patients):
    return [(subject, 0, code, None) for subject, codes in enumerate(patients) for code in codes]


def test_r2_matches_a_worked_example(stored, events_of):
    real, synthetic = (stored(events_of(spelt(side))) for side in (["AAAAAB", "BC"], ["AAB", "ABBBC"]))
    # Unigram shares, in eighths: 5, 2, 1 against 3, 4, 1. The mean is 8/3, so R² = 1 − 8 / (78/9).
    # DimWise shares, in 60ths: 25, 20, 15 against 26, 28, 6, so R² = 1 − 146 / 50.
    assert headline_r2(real, synthetic) == pytest.approx({"unigram_r2": 1 - 72 / 78, "dimwise_r2": -1.92}, abs=1e-6)


def test_a_code_that_only_the_synthetic_cohort_has_counts_against_it(stored, events_of):
    real, synthetic = (stored(events_of(spelt([codes]))) for codes in ("AAAB", "AAAZ"))
    assert headline_r2(real, synthetic)["unigram_r2"] == pytest.approx(r2_score([3, 1, 0], [3, 0, 1]), abs=1e-6)


@given(st.lists(st.tuples(st.integers(0, 9), st.integers(0, 9)), min_size=2, max_size=8))
def test_r2_agrees_with_scikit_learn_even_where_nothing_varies(pairs):
    real, other = np.array(pairs, dtype=float).T
    assert r2(real, other) == pytest.approx(r2_score(real, other))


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
    counts = Scheme(load_profile(), fit_deciles(values)).count(events, code_counts(events))
    groups = Counter()
    for group, count in counts.select(GROUP, "count").iter_rows():
        groups[group] += count
    once = ["timeline start", "timeline end", "static age", "static sex", "icd_10_cm part 1", "icd_10_cm part 2"]
    once += ["quantile Q1", "quantile Q6", "quantile Q10", "interval from 2 h"]
    assert groups == dict.fromkeys(once, 1) | {"LAB": 3, "interval from 180 d": 2}


def test_counts_do_not_depend_on_the_batch_size(stored, perfect, monkeypatch):
    cohort, scheme = stored(perfect), Scheme(load_profile(), fit_deciles(perfect))
    whole = take_census(cohort, scheme, lambda done: None)
    batches = Cohort.batches
    monkeypatch.setattr(Cohort, "batches", lambda self: batches(self, 15_000))
    pieces = take_census(cohort, scheme, lambda done: None)
    for level in ("codes", "tokens"):
        ours, theirs = (getattr(census, level).overall() for census in (whole, pieces))
        assert ours.drop("share").equals(theirs.drop("share"))
        assert np.allclose(ours["share"], theirs["share"])
    assert whole.codes.overall()["count"].sum() == perfect.height
