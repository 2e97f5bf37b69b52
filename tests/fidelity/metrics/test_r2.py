import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import r2_score

from synthehr.fidelity.metrics.r2 import headline_r2, r2


def one_letter_codes(patients):
    """Make event rows from one string a patient, with a code for each letter."""
    return [(subject, 0, code, None) for subject, codes in enumerate(patients) for code in codes]


def test_r2_matches_a_worked_example(stored, events_of):
    real, synthetic = (stored(events_of(one_letter_codes(side))) for side in (["AAAAAB", "BC"], ["AAB", "ABBBC"]))
    # Unigram shares, in eighths: 5, 2, 1 against 3, 4, 1. The mean is 8/3, so R² = 1 − 8 / (78/9).
    # DimWise shares, in 60ths: 25, 20, 15 against 26, 28, 6, so R² = 1 − 146 / 50.
    assert headline_r2(real, synthetic) == pytest.approx({"unigram_r2": 1 - 72 / 78, "dimwise_r2": -1.92}, abs=1e-6)


def test_a_code_that_only_the_synthetic_cohort_has_counts_against_it(stored, events_of):
    real, synthetic = (stored(events_of(one_letter_codes([codes]))) for codes in ("AAAB", "AAAZ"))
    assert headline_r2(real, synthetic)["unigram_r2"] == pytest.approx(r2_score([3, 1, 0], [3, 0, 1]), abs=1e-6)


@given(st.lists(st.tuples(st.integers(0, 9), st.integers(0, 9)), min_size=2, max_size=8))
def test_r2_agrees_with_scikit_learn_even_where_nothing_varies(pairs):
    real, other = np.array(pairs, dtype=float).T
    assert r2(real, other) == pytest.approx(r2_score(real, other))
