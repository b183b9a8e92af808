import math

import pytest
from pytest import approx

from energy_tracking.analysis.data import between
from energy_tracking.analysis.sensor import reading_effect, unfit_counter
from energy_tracking.analysis.ticks import fit_ticks
from traces import Trace, random_trace


def idle_stamps(seed=0, **board):
    return between(Trace(seed, **board).stamps(), 3, 6).copy()


@pytest.mark.parametrize(("board", "share"), [({}, 0), ({"read_j": 0.08}, 0.02), ({"read_loss_s": 0.01}, -0.165)])
def test_the_effect_of_reading_is_measured_from_the_reads_themselves(board, share):
    stamps = Trace(**board).stamps()
    assert reading_effect(stamps, fit_ticks(stamps)).share == approx(share, abs=0.006)


def test_a_sound_counter_is_never_found_unfit():
    assert not any(unfit_counter(between(random_trace(seed).stamps(), 3, 6)) for seed in range(100))


def test_a_drained_counter_always_is():
    assert {name for seed in range(30) for name in unfit_counter(idle_stamps(seed, read_loss_s=0.01))} == {
        "counter_drained"
    }


@pytest.mark.parametrize(
    ("gain", "name"),
    [(37 / 65, "counter_disagrees"), (100, "counter_disagrees"), (0, "counter_frozen"), (math.nan, "counter_failing")],
)
def test_a_counter_that_is_wrong_or_missing_gives_way_to_power_readings(gain, name):
    stamps = idle_stamps()
    stamps["energy_mj"] *= gain
    assert list(unfit_counter(stamps)) == [name]
    stamps["power_w"] = math.nan
    assert unfit_counter(stamps) == {}


def test_a_counter_that_goes_wrong_during_the_work_is_flagged():
    trace = Trace().run(0, 200, 40)
    stamps = trace.stamps()
    late = stamps["time_s"] > 20
    stamps["energy_mj"][late] -= (stamps["energy_mj"][late] - stamps["energy_mj"][late][0]) / 4
    assert list(trace.ledger(stamps).flags) == ["counter_disagrees"]


def test_readings_that_alias_a_periodic_load_do_not_discredit_the_counter():
    trace = Trace(period_s=0.101)
    for _ in range(300):
        trace.run(0, 130, 0.052).pause(0.052)
    assert trace.ledger().flags == {}
