"""The whole way from stamps to a figure and its margin, on generated traces."""

import numpy as np

from energy_tracking.analysis.flags import spoiling
from energy_tracking.record.figures import task_figures
from support import ADJUSTED
from traces import random_trace


def held(traces):
    """For each figure that no flag spoils, whether its margin holds the truth."""
    segments = ((trace, trace.segment()) for trace in traces)
    figures = ((trace, task_figures([each], "0")) for trace, each in segments if not spoiling(each.flags))
    return [abs(each[ADJUSTED] - trace.true_adjusted_mj(0)) <= each["margin_mj_per_task"] for trace, each in figures]


def test_margins_hold_the_truth_about_95_times_in_100():
    found = held(random_trace(seed) for seed in range(520))
    assert len(found) >= 500
    assert 0.92 <= np.mean(found) <= 0.99


def test_so_do_those_from_power_readings():
    boards = [(0.02, 0.02), (0.1, 0.025), (0.1, 0.1), (0.1, 1.0), (0.5, 0.5)]
    found = held(
        random_trace(seed, source="power_samples", period_s=period_s, jitter_s=2e-4, power_window_s=window_s)
        for seed, (period_s, window_s) in enumerate(boards * 12)
    )
    assert len(found) >= 55
    assert np.mean(found) >= 0.9
