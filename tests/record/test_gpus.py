"""What a record calls its GPUs, and what their means cover."""

from dataclasses import replace

import numpy as np
import pytest

import rig
from energy_tracking import flush, track_energy
from energy_tracking.analysis.data import TELEMETRY, CounterValue, Window
from energy_tracking.analysis.flags import flag
from energy_tracking.devices.base import DeviceInfo
from energy_tracking.record.gpus import gpu_names
from energy_tracking.record.merge import merge
from energy_tracking.runs.telemetry import TelemetryMeans
from records import segment_of


def test_gpus_that_would_share_a_name_are_told_apart():
    places = [("GPU-a", 0, "node1"), ("GPU-b", 0, "node1"), ("GPU-c", 0, "node2")]
    names = gpu_names({"uuid": uuid, "index": index, "host": host} for uuid, index, host in places)
    assert list(names.values()) == ["GPU 0 on node1 (GPU-a)", "GPU 0 on node1 (GPU-b)", "GPU 0 on node2"]


def test_a_gpu_keeps_nvidia_smis_number_under_a_mask(board, monkeypatch):
    second = rig.add_board("a100")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1")
    with track_energy(devices=0, idle_w=67, trackers=[]):
        second.run(200, 1)
    record = flush()
    assert (record["hardware"][0]["index"], "(GPU 1 on " in str(record)) == (1, True)


@pytest.mark.parametrize(
    ("raising", "start"), [([1], "GPU 1 on n: The GPU"), ([0, 1], "GPU 1 on n and 1 more: The"), ([0, 1, 2], "The GPU")]
)
def test_a_flag_names_its_gpu_unless_all_have_it(raising, start):
    def segment(index):
        device = DeviceInfo(f"GPU-{index}", "counter", index=index, host="n")
        flags = flag("thermal_throttling", throttled=5 + index, readings=9) if index in raising else {}
        return replace(segment_of(id=str(index)), device=device, flags=flags)

    assert merge([segment(index) for index in range(3)])["flags"]["thermal_throttling"].startswith(start)


def test_the_means_leave_out_the_waits_before_and_during_the_work():
    telemetry = np.zeros(20, TELEMETRY)
    telemetry["time_s"] = time_s = np.arange(20) + 0.5
    at_work = ((time_s > 3) & (time_s < 8)) | (time_s > 12)
    telemetry["temperature_c"], telemetry["graphics_clock_mhz"] = np.where(at_work, [[70], [1400]], [[30], [200]])
    telemetry["utilization_pct"] = 100 * (at_work * 0.5 + np.roll(at_work, 1) * 0.5)  # it lags
    means = TelemetryMeans()
    means.add(telemetry)
    means.claim(3, 20, [Window.starting(CounterValue(8, 0), 4, 240)])
    assert [means.values[name] for name in ("temperature_c", "graphics_clock_mhz", "utilization_pct")] == [
        70,
        1400,
        100,
    ]


def test_a_lone_gpu_that_was_named_by_mistake_is_found(board):
    other = rig.add_board("a100")
    with track_energy(devices=1, trackers=[]):
        board.run(200, 6)
    (finding,) = flush()["findings"]
    assert (finding["kind"], finding["saving_j"]) == ("idle_boards_measured", None)
    assert finding["evidence"].startswith(f"GPU {other.index} on ")
