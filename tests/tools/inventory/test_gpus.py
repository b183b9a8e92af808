import json
import os
import signal
import subprocess
import sys

import psutil
import pytest
from click.testing import CliRunner
from pytest import approx

import rig
from energy_tracking.cli import main
from energy_tracking.tools import inventory
from energy_tracking.tools.inventory import entries, text
from support import energy_warnings, run_python


def gpus(*arguments):
    result = CliRunner().invoke(main, ["gpus", *arguments])
    assert result.exit_code == 0, result.exception
    return result


def listed():
    return json.loads(gpus("--json").stdout)["gpus"]


def test_json_has_every_reading_and_null_for_one_that_is_not_supported(board):
    board.add_process(os.getpid(), 2**30, sm_percent=60)
    board.add_process(2**22 + 1, 2**20, sm_percent=20, graphics=True)
    board.set(throttle_reasons=4, noise=0)
    board.launch(200, 30)
    rig.sleep(0.3)
    (gpu,) = listed()
    assert gpu == {
        **{"index": 0, "vendor": "NVIDIA", "name": board.name, "uuid": board.uuid, "pci_address": "00000000:1A:00.0"},
        **{"driver": "580.95.05", "cuda_ordinal": 0, "backend": "nvml", "method": "counter", "note": None},
        **{"utilization_pct": 100, "memory_controller_pct": 33, "temperature_c": approx(32, abs=5), "fan_pct": None},
        **{
            "memory_used_bytes": 2**30 + 2**20,
            "memory_free_bytes": 79 * 2**30 - 2**20,
            "memory_total_bytes": 80 * 2**30,
        },
        **{"power_w": approx(267.3, abs=0.1), "power_limit_w": 400, "throttle_reasons": ["power_cap"], "mig": False},
        **{"graphics_clock_mhz": 1410, "sm_clock_mhz": 1410, "memory_clock_mhz": 1215},
        **{"pcie_generation": 4, "pcie_max_generation": 4, "pcie_width": 16, "pcie_max_width": 16},
        **{
            "pcie_sent_bytes_per_s": approx(1024e5, rel=1e-3),
            "pcie_received_bytes_per_s": approx(1024 * 9e5, rel=1e-3),
        },
        **{"ecc_volatile_corrected": 2, "ecc_aggregate_corrected": 7},
        **{"ecc_volatile_uncorrected": 0, "ecc_aggregate_uncorrected": 0},
        "processes": [
            {"pid": os.getpid(), "name": psutil.Process().name(), "type": "compute", "memory_bytes": 2**30}
            | {"sm_pct": 60, "memory_controller_pct": 20, "estimated_power_w": approx(200.5, abs=0.2)},
            {"pid": 2**22 + 1, "name": None, "type": "graphics", "memory_bytes": 2**20}
            | {"sm_pct": 20, "memory_controller_pct": 6, "estimated_power_w": approx(66.8, abs=0.2)},
        ],
    }
    assert board["setter_calls"] == 0
    shown = gpus("--full").stdout
    assert all(part in shown for part in (board.uuid, "power_cap", "power (estimate)", "1,024 MiB", "7 corrected"))


def test_a_lost_board_or_an_unreadable_field_hides_nothing_else():
    rig.add_board(device_error=15), rig.add_board("p100"), rig.add_board(power_error=3, counter_error=4, mig=1)
    keys = ("method", "temperature_c", "utilization_pct", "mig")
    assert [[gpu[key] for key in keys] for gpu in listed()] == [
        ["none", None, None, None],
        ["power_samples", 32, 0, False],
        ["none", 32, None, True],
    ]
    _, lost, _, unreadable, note = gpus().stdout.splitlines()
    assert ("- / -" in lost, "- / 400 W" in unreadable, note[:25]) == (True, True, "GPU 0: It does not answer")
    assert gpus("--full").stdout.count("PCIe width") == 3


@pytest.mark.real_time
def test_a_board_that_hangs_holds_up_no_other(board, monkeypatch):
    hung = rig.add_board()
    found = inventory.discover().gpus
    monkeypatch.setattr(entries, "TIMEOUT_S", 1)
    hung.set(hang_s=2)
    try:
        working, silent = entries.describe(found)
    finally:
        hung.set(hang_s=0)
    assert (working["temperature_c"], silent["temperature_c"], silent["uuid"]) == (32, None, hung.uuid)


@pytest.mark.parametrize(("mask", "ordinals"), [("2,0", [1, None, 0]), ("", [None] * 3)])
def test_hidden_boards_are_listed_with_no_ordinal(monkeypatch, mask, ordinals):
    rig.add_board(), rig.add_board(), rig.add_board()
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", mask)
    assert [gpu["cuda_ordinal"] for gpu in inventory.gpus()] == ordinals


def test_the_ordinals_of_unlike_boards_are_unknown_until_torch_says(monkeypatch):
    slow, fast = rig.add_board("v100"), rig.add_board("h100")
    assert [gpu["cuda_ordinal"] for gpu in inventory.gpus()] == [None, None]
    rig.stand_in_for_cuda([fast, slow], monkeypatch.setattr)
    assert [gpu["cuda_ordinal"] for gpu in inventory.gpus()] == [1, 0]


def test_with_no_gpu_it_says_what_was_tried(board, recwarn):
    board.set(init_error=9)
    result = gpus("--json")
    assert json.loads(result.stdout) == {"gpus": []}
    tried = [line.split(":")[0].strip() for line in result.stderr.splitlines()[1:]]
    assert tried == ["nvml", "nvidia-smi", "amdsmi", "sysfs", "amd-smi", "rocm-smi"]
    assert (gpus("--watch").stdout, inventory.gpus()) == ("", [])
    assert "Driver Not Loaded" in energy_warnings(recwarn)[0]


def test_a_process_cannot_steer_the_terminal_by_its_name(board):
    board.add_process(2**22 + 1, 1)
    (gpu,) = listed()
    gpu["processes"][0]["name"] = "\x1b[2J[bold]x"
    assert "?[2J[bold]x" in text.full([gpu])


def test_watch_gives_a_line_each_time_until_ctrl_c(board):
    command = [sys.executable, "-c", "from energy_tracking.cli import main; main()", "gpus", "--watch", "--json"]
    with subprocess.Popen([*command, "--interval-s", "0.1"], stdout=subprocess.PIPE) as watcher:
        try:
            assert json.loads(watcher.stdout.readline())["gpus"][0]["processes"] == []
            board.add_process(os.getpid(), 1)
            assert any(json.loads(watcher.stdout.readline())["gpus"][0]["processes"] for _ in range(100))
        finally:
            watcher.send_signal(signal.SIGINT)
    assert watcher.returncode == 0


def test_eight_boards_take_eight_lines_and_nothing_heavy_is_imported():
    for _ in range(8):
        rig.add_board()
    done = run_python("""
        import sys
        from energy_tracking.cli import main
        main(["gpus"], standalone_mode=False)
        assert not {"torch", "mlflow", "numpy"} & sys.modules.keys()
    """)
    assert (done.returncode, len(done.stdout.splitlines()), done.stderr) == (0, 1 + 8, "")
