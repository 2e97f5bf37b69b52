"""The rule of two limits."""

import numpy as np
import pytest

from synthehr.audit.verdict import verdict_by_limits
from synthehr.stats.interval import Interval


@pytest.mark.parametrize(
    ("figure", "significant", "verdict"),
    [
        ((0.0, -0.2, 0.2), False, "PASS"),
        ((0.05, 0.02, 0.08), True, "PASS"),
        ((0.15, -0.1, 0.3), False, "PASS"),
        ((0.15, 0.02, 0.3), True, "FAIL"),
        ((0.5, 0.11, 0.9), False, "FAIL"),
        ((0.0, -0.4, 0.35), False, "INCONCLUSIVE"),
        ((np.nan, np.nan, 0.2), False, "INCONCLUSIVE"),
        ((np.nan, 0.0, np.nan), False, "INCONCLUSIVE"),
    ],
)
def test_the_rule(figure, significant, verdict):
    assert verdict_by_limits(Interval(*figure), 0.1, 0.35, significant=significant) == verdict
