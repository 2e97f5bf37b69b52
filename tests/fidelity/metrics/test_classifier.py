import numpy as np
import pytest

from synthehr.fidelity.metrics.classifier import two_sample_test

EVERYONE = np.ones(200, bool)


def test_a_person_with_many_records_is_not_recognised_across_folds():
    rng = np.random.default_rng(0)
    features = [rng.normal(size=(50, 6)).repeat(4, axis=0) for _ in range(2)]
    by_person = two_sample_test(features, [np.arange(200) // 4] * 2)
    by_record = two_sample_test(features, [np.arange(200)] * 2)
    assert by_person.auc(EVERYONE, EVERYONE).low < 0.5 < 0.8 < by_record.auc(EVERYONE, EVERYONE).low


@pytest.mark.slow
def test_the_interval_covers_one_half_95_times_in_100_when_the_cohorts_are_alike():
    rng, covered = np.random.default_rng(0), []
    for _ in range(200):
        estimate = two_sample_test(rng.normal(size=(2, 200, 6)), [np.arange(200)] * 2).auc(EVERYONE, EVERYONE)
        covered.append(estimate.low <= 0.5 <= estimate.high)
    assert np.mean(covered) == pytest.approx(0.95, abs=0.04)
