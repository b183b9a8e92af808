import math

import numpy as np
import pytest
from pytest import approx

from energy_tracking.analysis.data import READING, SPAN
from support import recording
from traces import Trace, settled, span


def integrated(time_s, power_w, *spans):
    """Each span's joules, from readings alone."""
    readings = np.array([(at_s, 1e-5, math.nan, watts) for at_s, watts in zip(time_s, power_w, strict=True)], READING)
    rows = np.array([span(task, *edges_s) for task, edges_s in enumerate(spans)], SPAN)
    sums = settled(readings, rows, time_s[0], time_s[-1], "power_samples")
    return [sums.tasks[task] for task in range(len(spans))]


@pytest.mark.parametrize(("period_s", "window_s"), [(0.02, 0.01), (0.1, 0.025), (0.1, 0.1), (0.1, 0.7), (0.1, 1.0)])
def test_the_averaging_window_is_learned_and_allowed_for(period_s, window_s):
    # Taken at face value, readings that average over a second would miss a sixth of this.
    trace = Trace(source="power_samples", period_s=period_s, jitter_s=2e-4, power_window_s=window_s).run(0, 200, 2)
    assert trace.settled().tasks[0].energy_j == approx(trace.true_task_j()[0], rel=0.02)


@pytest.mark.parametrize(("source", "window_s"), [("counter", 0.01), ("power_samples", 0.02), ("power_samples", 0.014)])
def test_a_sharp_sensor_finds_no_shape_in_flat_tasks(source, window_s):
    shares = []
    for seed in range(6):
        board = {"period_s": 0.02, "jitter_s": 2e-4, "delay_s": 0.0035 * seed, "power_window_s": window_s}
        trace = Trace(seed, source=source, **board).cycle([(0, 250, 0.04), (1, 60, 0.025)], 9)
        light = trace.settled().tasks[1]
        shares.append(np.array([abs(light.energy_j - trace.true_task_j()[1]), light.bias_j]) / light.energy_j)
    error, bias = np.max(shares, axis=0)
    assert (error < 0.05, bias < 0.1) == (True, True), shares


def test_tasks_in_turn_are_told_apart_by_power_readings():
    trace = Trace(source="power_samples", period_s=0.02, jitter_s=2e-4, power_window_s=0.02)
    sums = trace.cycle([(0, 250, 0.04), (1, 60, 0.025)], 25).settled()
    assert {task: totals.energy_j for task, totals in sums.tasks.items()} == approx(trace.true_task_j(), rel=0.01)


def test_readings_that_never_vary_are_integrated():
    time_s = np.arange(0, 12, 0.06)
    (totals,) = integrated(time_s, np.where((time_s > 3) & (time_s < 8), 150.0, 40.0), (3, 8))
    assert totals.energy_j == approx(750, rel=0.01)


def test_time_with_no_readings_is_not_made_up():
    time_s = np.r_[np.arange(0, 6, 0.06), np.arange(9, 12, 0.06)]
    (totals,) = integrated(time_s, np.full(len(time_s), 150.0), (1, 9.5))
    assert totals.measured_s == approx(5, abs=0.2)
    assert totals.energy_j == approx(150 * totals.measured_s)


@pytest.mark.parametrize(("board", "load_s"), [("a100", 5.970), ("rtx3090", 5.929), ("rtx4090", 5.981)])
def test_a_recorded_load_is_within_a_tenth_of_its_external_meter(board, load_s):
    smi, meter = (
        np.genfromtxt(recording(f"sensor-traces/{board}-step-{kind}.csv"), delimiter=",", names=True)
        for kind in ("smi", "meter")
    )
    (totals,) = integrated(smi["time_s"], smi["power_draw_w"], (0, load_s))
    metered_j = load_s * meter["power_w"][(meter["time_s"] > 0) & (meter["time_s"] < load_s)].mean()
    assert (totals.measured_s, totals.energy_j) == (approx(load_s), approx(metered_j, rel=0.1))
