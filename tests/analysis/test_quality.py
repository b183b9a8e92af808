import math

import numpy as np
import pytest

from energy_tracking.analysis.data import TELEMETRY
from energy_tracking.analysis.idle import measure_idle
from energy_tracking.analysis.quality import Watch, idle_faults
from traces import NO_TELEMETRY, Trace

READINGS = Trace().readings()


def telemetry(seconds=range(12), **columns):
    rows = np.full(len(seconds), math.nan, TELEMETRY)
    for name, values in {"time_s": seconds, **columns}.items():
        rows[name] = values
    return rows


def watched(readings=READINGS, rows=NO_TELEMETRY):
    watch = Watch(3, "counter")
    watch.add(readings, rows)
    return list(watch.flags)


def idle(readings=NO_TELEMETRY, start_s=3, trace=None, **board):
    return measure_idle((trace or Trace(**board)).readings(), readings, start_s, start_s + 3, settle_s=3)


@pytest.mark.parametrize(("utilization_pct", "flags"), [(2, []), (40, ["idle_busy"])])
def test_work_during_an_idle_is_flagged_but_a_desktop_is_not(utilization_pct, flags):
    assert list(idle_faults(idle(), idle(telemetry(utilization_pct=utilization_pct)))) == flags


def test_an_idle_in_which_the_clocks_fall_has_not_settled():
    assert list(idle_faults(idle(), idle(start_s=7, trace=Trace().run(0, 200, 1)))) == ["idle_unsettled"]


@pytest.mark.parametrize(("clock_mhz", "flags"), [(1095, []), (1410, ["idle_unsettled"])])
def test_a_higher_closing_idle_is_warmth_unless_the_clock_is_still_up(clock_mhz, flags):
    before, after = idle(telemetry(graphics_clock_mhz=1095)), idle(telemetry(graphics_clock_mhz=clock_mhz), idle_w=84)
    assert list(idle_faults(before, after)) == flags


@pytest.mark.parametrize(
    ("loaded_w", "flags"), [([41.4] * 6, ["sensor_unresponsive"]), ([57] * 6, []), ([40.3] * 5 + [50], [])]
)
def test_a_sensor_must_rise_under_load(loaded_w, flags):
    assert watched(rows=telemetry(power_w=[40.3] * 6 + loaded_w, utilization_pct=[0] * 6 + [98] * 6)) == flags


@pytest.mark.parametrize(("readings", "flags"), [(1, []), (20, ["thermal_throttling"])])
def test_a_touch_of_the_limit_of_heat_is_not_throttling(readings, flags):
    throttled = np.arange(40) < readings
    assert (
        watched(rows=telemetry(range(4, 44), thermal_throttled=throttled, power_throttled=1, utilization_pct=99))
        == flags
    )


@pytest.mark.parametrize(
    ("columns", "seconds", "flags"),
    [(["energy_mj"], 0.2, []), (["energy_mj"], 1, ["counter_failing"]), (["energy_mj", "power_w"], 1, ["device_lost"])],
)
def test_reads_that_fail_for_long_are_flagged(columns, seconds, flags):
    readings = READINGS.copy()
    for column in columns:
        readings[column][(readings["time_s"] > 5) & (readings["time_s"] < 5 + seconds)] = math.nan
    assert watched(readings) == flags


@pytest.mark.parametrize(
    ("others_working", "contexts", "flags"),
    [(0, 3, []), ([1] + [0] * 7, 3, []), (1, 2, ["gpu_shared"]), (math.nan, 2, ["maybe_shared"]), (math.nan, 1, [])],
)
def test_a_board_is_shared_if_others_work_on_it(others_working, contexts, flags):
    readings = telemetry(range(4, 12), others_working=others_working, contexts=contexts, utilization_pct=99)
    assert watched(rows=readings) == flags
