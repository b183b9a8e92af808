import numpy as np
import pytest
from pytest import approx

from energy_tracking.analysis.data import READING, between
from energy_tracking.analysis.updates import fit_updates
from support import recording
from traces import Trace


def placement_errors_s(trace, updates):
    update_s, counter_mj = trace.updates()
    return updates.time_s - update_s[np.searchsorted(counter_mj, 1000 * updates.energy_j - 0.5)]


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("period_s", [0.02, 0.05, 0.062, 0.1, 0.1005, 0.107])
def test_the_period_is_learned_and_updates_are_placed_within_two_milliseconds(period_s, seed):
    trace = Trace(seed, period_s=period_s, jitter_s=period_s / 200).pause(4)
    updates = fit_updates(trace.readings())
    assert updates.period_s == approx(period_s, rel=0.001)
    assert np.sqrt(np.mean(placement_errors_s(trace, updates) ** 2)) < 0.002


def test_updates_that_no_read_saw_do_not_shift_the_others():
    trace = Trace(missed_reads=0.3).pause(4)
    updates = fit_updates(trace.readings())
    assert np.diff(updates.time_s).max() > 1.9 * trace.period_s
    assert np.abs(placement_errors_s(trace, updates)).max() < 0.006


def test_a_counter_with_no_rhythm_gets_an_error_that_admits_it():
    trace = Trace(jitter_s=0.045).pause(4)
    updates = fit_updates(trace.readings())
    assert updates.error_s == approx(np.std(placement_errors_s(trace, updates)), rel=0.3)
    assert updates.error_s > 0.01


@pytest.mark.parametrize("energy_mj", [[], [5], [5, 5, 5, 5], [5, 5, 9, 9]])
def test_too_few_moves_give_no_updates(energy_mj):
    assert fit_updates(np.array([(0.06 * at, 0.003, value, 60) for at, value in enumerate(energy_mj)], READING)) is None


@pytest.mark.parametrize("seconds", [0.3, 0.5, 1, 2])
def test_a_short_series_gives_updates_in_order(seconds):
    for seed in range(20):
        updates = fit_updates(between(Trace(seed).readings(), 1, 1.15 + seconds))
        assert (np.diff(updates.time_s) > 0).all()
        assert (np.diff(updates.energy_j) > 0).all()


@pytest.mark.parametrize(("period_s", "reads"), [(0.1005, 16), (0.1005, 32), (0.1005, 48), (0.107, 48)])
def test_a_few_reads_are_not_fitted_to_a_wrong_period(period_s, reads):
    fits = [fit_updates(Trace(seed, period_s=period_s).readings()[:reads]) for seed in range(100)]
    periods_s = [updates.period_s for updates in fits if updates.error_s < 0.015]
    assert len(periods_s) > 70
    assert periods_s == approx([period_s] * len(periods_s), rel=0.03)


def test_the_period_of_a_recorded_a100():
    rows = np.genfromtxt(recording("sensor-traces/a100-counter-after-load.csv"), delimiter=",", names=True)
    readings = np.array([(row["energy_time_s"], 0.003, row["energy_mj"], row["power_w"]) for row in rows], READING)
    assert fit_updates(readings).period_s == approx(0.1008, abs=0.0003)
