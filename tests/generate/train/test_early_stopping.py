"""The limits on epochs and on memorisation follow the cohort's size, and are stricter for shared weights."""

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

from synthehr.generate.train.early_stopping import early_stopping_limits


@pytest.mark.parametrize(
    ("patients", "epochs", "epochs_if_shared"), [(100, 5, 1), (1200, 5, 2), (3600, 9, 6), (100_000, 12, 12)]
)
def test_a_smaller_cohort_gets_fewer_epochs_and_shared_weights_fewer_still(patients, epochs, epochs_if_shared):
    assert early_stopping_limits(patients, 200, shared=False).epochs == epochs
    assert early_stopping_limits(patients, 200, shared=True).epochs == epochs_if_shared


@pytest.mark.parametrize("tuning", [30, 200])
def test_the_shared_limit_is_three_standard_errors_of_an_auc_with_no_leak(tuning):
    rng = np.random.default_rng(0)
    is_member = np.repeat([True, False], tuning)
    chance_aucs = [roc_auc_score(is_member, rng.random(2 * tuning)) for _ in range(300)]
    limit = early_stopping_limits(5000, tuning, shared=True).gain_auc
    assert limit - 0.5 == pytest.approx(3 * np.std(chance_aucs), rel=0.15)
    assert limit < early_stopping_limits(5000, tuning, shared=False).gain_auc == 0.8


def test_tuning_patients_beyond_those_watched_do_not_tighten_the_limit():
    assert early_stopping_limits(10**6, 10**5, shared=True) == early_stopping_limits(10**6, 500, shared=True)
