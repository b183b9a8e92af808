import math

import pytest
from pytest import approx

from energy_tracking.analysis.data import between
from energy_tracking.analysis.sensor import reading_effect, unfit_counter
from energy_tracking.analysis.updates import fit_updates
from traces import Trace, random_trace


def idle_readings(seed=0, **board):
    return between(Trace(seed, **board).readings(), 3, 6).copy()


@pytest.mark.parametrize(("board", "share"), [({}, 0), ({"read_j": 0.08}, 0.02), ({"read_loss_s": 0.01}, -0.165)])
def test_the_effect_of_reading_is_measured_from_the_reads_themselves(board, share):
    readings = Trace(**board).readings()
    assert reading_effect(readings, fit_updates(readings)).share == approx(share, abs=0.006)


def test_a_sound_counter_is_never_found_unfit():
    assert not any(unfit_counter(between(random_trace(seed).readings(), 3, 6)) for seed in range(100))


def test_a_drained_counter_always_is():
    assert {name for seed in range(30) for name in unfit_counter(idle_readings(seed, read_loss_s=0.01))} == {
        "counter_drained"
    }


@pytest.mark.parametrize(
    ("gain", "name"),
    [(37 / 65, "counter_disagrees"), (100, "counter_disagrees"), (0, "counter_frozen"), (math.nan, "counter_failing")],
)
def test_a_counter_that_is_wrong_or_missing_gives_way_to_power_readings(gain, name):
    readings = idle_readings()
    readings["energy_mj"] *= gain
    assert list(unfit_counter(readings)) == [name]
    readings["power_w"] = math.nan
    assert unfit_counter(readings) == {}


def slowed(readings, from_s):
    late = readings["time_s"] > from_s
    readings["energy_mj"][late] -= (readings["energy_mj"][late] - readings["energy_mj"][late][0]) / 4
    return readings


def test_a_counter_that_goes_wrong_during_the_work_is_flagged():
    trace = Trace().run(0, 200, 40)
    assert list(trace.settled(slowed(trace.readings(), from_s=20)).flags) == ["counter_disagrees"]


def test_readings_that_alias_a_periodic_load_do_not_discredit_the_counter():
    trace = Trace(period_s=0.101)
    for _ in range(300):
        trace.run(0, 130, 0.052).pause(0.052)
    assert trace.settled().flags == {}


def in_step(seed, cycle_s, seconds=3):
    trace = Trace(seed)
    for _ in range(int(seconds / cycle_s)):
        trace.run(0, 300, 0.4 * cycle_s).pause(0.6 * cycle_s)
    return trace


@pytest.mark.parametrize("cycle_s", [0.0503, 0.1005, 0.1012, 0.201])
def test_nor_do_readings_that_see_one_moment_of_every_step(cycle_s):
    assert [in_step(seed, cycle_s, seconds=14).settled().flags for seed in range(6)] == [{}] * 6


def test_a_short_idle_after_such_steps_does_not_give_the_counter_up():
    for trace in (in_step(seed, 0.1005) for seed in range(10)):
        assert unfit_counter(between(trace.readings(), trace.now_s - 2, trace.now_s + 1), trace.now_s) == {}


def test_a_counter_that_goes_wrong_during_such_steps_is_flagged_after_them():
    trace = in_step(0, 0.1005, seconds=20)
    assert list(trace.settled(slowed(trace.readings(), from_s=15)).flags) == ["counter_disagrees"]
