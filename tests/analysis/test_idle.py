import itertools

from pytest import approx

from energy_tracking.analysis.baseline import pair, subtracted_error_j
from energy_tracking.analysis.data import CounterValue, Window
from energy_tracking.analysis.idle import Idle, measure_idle
from traces import NO_TELEMETRY, Trace

MOMENTS_S = itertools.count(step=10)


def idle_at(watts):
    return Idle(
        Window.starting(CounterValue(next(MOMENTS_S), 0), 3, 3 * watts),
        3,
        error_w=0.01,
        swing_w=0.1,
        power_reading_w=None,
    )


def test_idle_power_does_not_depend_on_how_many_updates_the_window_holds():
    # Raw reads at the ends of a 3 s window hold 29 or 30 updates, 3% apart.
    for seed in range(20):
        idle = measure_idle(Trace(seed, idle_w=64).readings(), NO_TELEMETRY, 3, 6, settle_s=3)
        assert idle.window.average_power_w == approx(64, rel=0.003)


def test_updates_too_fast_to_place_do_not_make_a_steady_idle_look_noisy():
    for seed in range(10):
        readings = Trace(seed, period_s=0.02, jitter_s=2e-4).readings()
        idle = measure_idle(readings[readings["time_s"] < 6], NO_TELEMETRY, 3, 6, settle_s=3)
        assert abs(idle.window.average_power_w - 67) < 2 * idle.error_w < 1.6


def test_millijoules_become_joules_and_watts():
    window = Window(CounterValue(0, 40_000), CounterValue(60, 1_000_000))
    assert (window.energy_j, window.average_power_w) == (960, 16)


def test_a_window_with_no_whole_update_has_no_idle():
    assert measure_idle(Trace().readings(), NO_TELEMETRY, 3, 3.05, settle_s=3) is None


def test_paired_idle_is_the_mean_and_drift_widens_its_error():
    steady, warming = pair(idle_at(62), idle_at(62)), pair(idle_at(60), idle_at(64))
    assert steady.power_w == warming.power_w == approx(62)
    assert subtracted_error_j([(warming, 1)]) > 1 > 0.01 > subtracted_error_j([(steady, 1)])


def test_one_idle_alone_is_used_with_a_wider_error():
    assert pair(idle_at(60), None).power_w == approx(60)
    assert subtracted_error_j([(pair(idle_at(60), None), 1)]) > 1
    assert pair(None, None) is None
