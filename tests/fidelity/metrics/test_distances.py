from collections import Counter
from itertools import pairwise

import numpy as np
import polars as pl
import pytest
from scipy import stats

from synthehr.cohort.hospital import GLUCOSE, simulate
from synthehr.cohort.profile import load_profile
from synthehr.cohort.read import CODE, ID, TIME, VALUE
from synthehr.fidelity.metrics.histograms import histogram
from synthehr.fidelity.metrics.r2 import r2
from synthehr.fidelity.metrics.sample_metrics import fit_sample_metrics
from synthehr.fidelity.metrics.survival import follow_up_ends, survival_curves
from synthehr.fidelity.patient_arrays import CommonCodes, Observations, common_codes, patient_arrays
from synthehr.stats.bootstrap import GroupTotals, bootstrap_comparison, statistic_at_size

PROFILE = load_profile()


@pytest.fixture(scope="module")
def real():
    return simulate(600, seed=1)


def figure(name, real, other, codes=None):
    """Fit the metric `name` to the events `real`, and return its value for the events `other`."""
    codes = codes or common_codes(real, real.select(ID.unique()).with_columns(person=ID))
    ours, theirs = (patient_arrays(events, codes, PROFILE) for events in (real, other))
    metric = fit_sample_metrics(ours, np.arange(len(ours)))[name]
    return metric.statistic(*(metric.amounts(side).astype(float).mean(axis=0) for side in (ours, theirs)))


def test_ks_agrees_with_scipy(real, perfect):
    raised = perfect.with_columns(VALUE + 10)
    exact = stats.ks_2samp(*(e.filter(code=GLUCOSE)["numeric_value"] for e in (real, raised))).statistic
    assert figure("value_ks", real, raised, CommonCodes((GLUCOSE,), (GLUCOSE,))) == pytest.approx(exact, abs=0.01)
    shorter = perfect.filter(pl.int_range(pl.len()) % 4 > 0)
    exact = stats.ks_2samp(*(e.group_by(ID).len()["len"] for e in (real, shorter))).statistic
    assert figure("events_ks", real, shorter) == pytest.approx(exact, abs=0.01)


def test_a_code_with_no_synthetic_values_is_as_far_as_can_be(real, perfect):
    assert figure("value_ks", real, perfect.with_columns(numeric_value=pl.lit(None, pl.Float32))) == pytest.approx(1)


def test_bigrams_match_a_slow_count_and_ignore_the_order_within_an_instant(events_of):
    rng = np.random.default_rng(0)
    sides = [rng.choice(list("ABC"), (20, 8), p=p) for p in ([0.6, 0.3, 0.1], [0.4, 0.4, 0.2])]
    real, other = (events_of([(s, h, code, None) for (s, h), code in np.ndenumerate(side)]) for side in sides)
    counted = [Counter(pair for record in side for pair in pairwise(record)) for side in sides]
    slow = r2(*(np.array([counts[a, b] for a in "ABC" for b in "ABC"]) for counts in counted))
    assert figure("bigram_r2", real, other) == pytest.approx(slow)
    tied = real.with_columns(TIME.dt.truncate("4h"))
    assert figure("bigram_r2", tied, tied.sort(ID, TIME, CODE)) == pytest.approx(1)


def test_cooccurrence_notices_codes_given_to_the_wrong_patients(real, perfect):
    shuffled = perfect.with_columns(pl.when(TIME.is_null()).then(ID).otherwise(ID.shuffle(0))).sort(ID, TIME)
    assert figure("cooccurrence_r2", real, perfect) > 0.8 > 0.3 > figure("cooccurrence_r2", real, shuffled)


def test_survival_agrees_with_scipy(real):
    arrays = patient_arrays(real, CommonCodes((), ()), PROFILE)
    ends, died = follow_up_ends(arrays)
    expected = stats.ecdf(stats.CensoredData.right_censored(ends.value, ~died)).sf
    curve = survival_curves(arrays, arrays, np.arange(len(arrays)))
    assert len(curve.days) > 1
    assert curve.real == pytest.approx(expected.evaluate(24 * np.array(curve.days)), abs=1e-3)
    deaths_by = [(ends.value[died] <= 24 * day).sum() for day in curve.days]
    assert np.diff(deaths_by, prepend=0).min() >= 11


def test_a_histogram_hides_bins_of_few_people_however_many_values_they_hold():
    rows = np.concatenate([np.arange(40), np.zeros(500, int), np.arange(20), [3]])
    observed = Observations(rows, np.repeat([0.5, 1.5, 2.5, 9.5], [40, 500, 20, 1]))
    shown = histogram("x", np.arange(11.0), observed, observed, np.arange(40))
    assert (shown.edges, shown.real, shown.synthetic) == ([0, 1, 2, 3], *[[0.667, None, 0.333]] * 2)


def test_resampling_groups_gives_the_interval_of_resampling_patients():
    rng, n = np.random.default_rng(0), 5000
    real, other = (GroupTotals.of(rng.normal(size=(n, 1)), np.arange(n), np.ones(n, bool)) for _ in range(2))
    gap = bootstrap_comparison(lambda a, b: (a - b)[..., 0], real, other)
    assert gap.high - gap.low == pytest.approx(2 * 1.96 * np.sqrt(2 / n), rel=0.25)

    def distance(a, b):
        return np.abs(a - b)[..., 0]

    assert statistic_at_size(distance, other, other, 0.1) == pytest.approx(np.sqrt(2 / np.pi * 0.9 / 500), rel=0.4)
