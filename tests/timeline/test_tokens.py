"""The index arithmetic for timelines laid end to end, on worked examples."""

import numpy as np

from synthehr.timeline.tokens import concatenated_ranges, positions_within_runs, run_starts, sort_into_series


def test_runs_are_numbered_and_an_empty_run_takes_no_place():
    sizes = np.array([2, 0, 3])
    assert run_starts(sizes).tolist() == [0, 2, 2]
    assert positions_within_runs(sizes).tolist() == [0, 1, 0, 1, 2]
    assert concatenated_ranges(np.array([10, 50, 20]), sizes).tolist() == [10, 11, 20, 21, 22]


def test_a_series_is_one_timelines_steps_of_one_code_in_order_of_time():
    owner = np.array([0, 0, 0, 1, 1])
    code = np.array([7, 300, 7, 7, 300])
    order, opens_series = sort_into_series(owner, code)
    series = np.split(order, np.flatnonzero(opens_series)[1:])
    assert [steps.tolist() for steps in series] == [[0, 2], [3], [1], [4]]
