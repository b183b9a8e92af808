import time

import pytest
from pytest import approx

import rig
from energy_tracking.devices import nvml
from energy_tracking.devices.base import DeviceError, DeviceInfo
from support import energy_warnings


def test_a_board_describes_itself(board):
    (device,) = nvml.open_boards()
    expected = ("NVIDIA A100-SXM4-80GB", "00000000:1A:00.0", "580.95.05", 400, 80 * 2**30)
    assert device.info == DeviceInfo(board.uuid, "counter", *expected)


def test_readings_are_in_the_units_of_their_names(board):
    board.add_process(1, 2**30)
    (device,) = nvml.open_boards()
    time.sleep(0.15)
    assert device.energy_mj() == approx(7.3e10, abs=1e6)
    assert device.telemetry() == {
        "power_w": approx(67.3, rel=0.01),
        "temperature_c": 32,
        "graphics_clock_mhz": 1095,
        "memory_clock_mhz": 1215,
        "utilization_pct": 0,
        "memory_used_bytes": 2**30,
        "contexts": 1,
    }
    assert board["setter_calls"] == 0


def test_an_unsupported_reading_is_absent_and_warns_once(board, recwarn):
    board.set(power_error=3)
    (device,) = nvml.open_boards()
    device.telemetry()
    assert "power_w" not in (readings := device.telemetry())
    assert readings["temperature_c"] == 32
    (warning,) = energy_warnings(recwarn)
    assert "power_w" in warning


def test_a_missing_counter_is_an_error_and_never_zero():
    rig.add_board("p100")
    with pytest.raises(DeviceError, match=r"counter of Tesla P100.*Not Supported"):
        nvml.open_boards()[0].energy_mj()


def test_a_lost_board_hides_no_other():
    rig.add_board(device_error=15)
    working = rig.add_board()
    lost, found = nvml.open_boards()
    assert (lost, found.info.uuid) == (None, working.uuid)


def test_a_driver_that_does_not_start_gives_the_cause(board):
    board.set(init_error=9)
    with pytest.raises(DeviceError, match="Driver Not Loaded"):
        nvml.open_boards()
