"""Whole jobs on each back end, at a power that the test knows."""

import json
import os

import pytest
from pytest import approx

import rig
from energy_tracking import flush, measure, track_energy
from energy_tracking.devices import nvml
from support import ADJUSTED, OFFLINE, QUICK, ROOT
from vendors import MIB, Load, gpu_metrics


def job(work, calls=4, **options):
    tracked = track_energy(work, name="step", **(OFFLINE | options))
    for _ in range(calls):
        tracked()
    return flush()


def holds(figures, true_mj, rel=0.03):
    assert figures[ADJUSTED] == approx(true_mj, rel=rel)
    assert figures[ADJUSTED] == approx(true_mj, abs=2 * figures["margin_mj_per_task"])


@pytest.mark.parametrize(
    ("sensor", "source", "flag"),
    [("counter", "counter", None), ("hwmon", "power_samples", None), ("slow counter", "power_samples", "counter_")],
)
def test_a_job_on_a_sysfs_tree_reads_within_3_percent(machine, sensor, source, flag):
    device = machine.card(0, 3)

    def show(watts, joules):
        if sensor == "hwmon":
            machine.write(f"{device}/hwmon/hwmon3", power1_average=watts * 10**6)
        else:
            count = 1000 + int(joules * 2**16 * (1 if sensor == "counter" else 0.001))  # an MI100's is far too small
            machine.write(device, gpu_metrics=gpu_metrics((1, 3), watts, count))

    with Load(40, show).shown() as load:
        record = job(lambda: load.run(180, 1), idle_s=1.5)
    holds(record["tasks"]["step"], 180_000)
    assert (record["source"], record["tasks"]["step"]["paired_idle_w"]) == (source, approx(40, rel=0.03))
    assert not flag or flag in record["quality"]


def test_an_apus_figures_say_that_they_include_the_cpu(machine):
    machine.card(0, 0x64, model="15BF", watts=9)
    assert "includes_cpu" in job(lambda: rig.sleep(0.3), calls=1, idle_w=3)["flags"]


@pytest.fixture
def host(machine):
    """Its package wraps every 150 J, and its memory draws a tenth as much."""
    package, memory = machine.zone(0, "package-0", range_uj=150_000_000), machine.zone("0:0", "dram")

    def show(watts, joules):
        machine.write(package, energy_uj=int(1e6 * joules) % 150_000_000)
        machine.write(memory, energy_uj=int(1e5 * joules))

    with Load(20, show).shown() as load:
        yield load


def test_a_job_on_the_cpu_alone_reads_within_3_percent_through_wraps(host):
    record = job(lambda: host.run(80, 1), devices="cpu")
    assert record["cpu"]["total_j"] > 2 * 150
    holds(record["cpu"]["tasks"]["step"], 80_000)
    holds(record["dram"]["tasks"]["step"], 8_000)
    holds(record["tasks"]["step"], 88_000)
    assert str(record).startswith("CPU energy")


def test_the_cpu_is_never_added_to_a_gpu(host, board, store):
    def work():
        board.launch(200, 1)
        host.run(80, 1)

    record = job(work, devices=["all", "cpu"], trackers=None)
    run = store.only_run().data
    assert run.metrics["energy/task_mj"] == approx(200_000, rel=0.03)
    assert run.metrics["energy_step/unadjusted_mj_by_step"] == approx(267_300, rel=0.03)
    assert run.metrics[f"energy_step/cpu_{ADJUSTED}"] == approx(80_000, rel=0.03)
    assert run.metrics[f"energy_step/dram_{ADJUSTED}"] == approx(8_000, rel=0.03)
    assert (record["total_j"], run.metrics["energy/cpu_total_j"]) == approx((4 * 267.3, 400), rel=0.03)
    assert (run.tags["energy.gpu"], run.tags["energy.gpu_count"], run.tags["energy.headline"]) == (
        board.name,
        "1",
        "gpu",
    )
    assert {key.split("/")[1] for key in run.metrics if key.endswith("/energy_j")} == {
        "energy_gpu_0",
        "energy_cpu",
        "energy_dram",
    }


def test_measure_keeps_them_apart_too(host, board):
    def work():
        board.launch(200, 0.1)
        host.run(80, 0.1)

    result = measure(work, trials=1, target_seconds=2, devices="0,cpu", **OFFLINE)
    assert result["summary"][ADJUSTED]["mean"] == approx(20_000, rel=0.03)
    assert result["cpu"]["tasks"]["task"][ADJUSTED] == approx(8_000, rel=0.03)


def test_a_cpu_that_cannot_be_read_costs_the_gpu_nothing(machine, board):
    record = job(lambda: board.run(200, 1), calls=1, devices="all,cpu")
    assert (record["quality"], record["tasks"]["step"][ADJUSTED]) == ("ok", approx(200_000, rel=0.03))
    assert (record["cpu"]["quality"], record["cpu"]["total_j"]) == ("no_sensor", None)


NVIDIA_SMI = f"""
sys.path.insert(0, {str(ROOT / "tests" / "rig")!r})
import pynvml, rig
rig.boards()
pynvml.nvmlInit()
handle = pynvml.nvmlDeviceGetHandleByIndex(0)
if "pmon" in asked:
    print("# gpu pid type sm mem fb command")
    while True:
        print(0, os.getppid(), "C", 70, 20, 512, "python", flush=True)
        time.sleep(1)
print("index, uuid, name, compute_cap, power.draw [W]")
while True:
    watts = pynvml.nvmlDeviceGetPowerUsage(handle) / 1000
    print(f"0, GPU-1, Board, {{os.environ['CAPABILITY']}}, {{watts:.2f}} W", flush=True)
    if "-lms" not in asked:
        break
    time.sleep(int(sys.argv[-1]) / 1000)
"""


@pytest.mark.real_time
@pytest.mark.parametrize(("model", "capability"), [("a100", "8.0"), ("h100", "9.0")])
def test_a_job_through_nvidia_smi_has_a_margin_that_admits_how_coarse_it_is(machine, monkeypatch, model, capability):
    board = rig.add_board(model, awake_w=0, awake_s=0)
    monkeypatch.setattr(nvml.pynvml, "nvmlInit", lambda: nvml.pynvml._nvmlCheckReturn(12))  # no library
    monkeypatch.setenv("CAPABILITY", capability)
    machine.program("nvidia-smi", NVIDIA_SMI)
    record = job(lambda: board.run(200, 1), settle_s=1.3)
    figures = record["tasks"]["step"]
    holds(figures, 200_000, rel=0.1)
    assert record["source"] == "power_samples"
    assert figures["margin_mj_per_task"] > 750  # a counter's is about 500
    assert (record["peaks"]["own_memory_bytes"], record["peaks"]["own_sm_pct"]) == (512 * MIB, 70)
    assert len(machine.calls()) == 3  # one to find the boards, one for their readings and one for their processes


@pytest.mark.real_time
def test_a_job_through_amd_smi_has_one_too(machine):
    machine.program(
        "amd-smi", "print(open(os.environ['ENERGY_TRACKING_SYSFS'] + '/metric').read() if 'metric' in asked else '[]')"
    )

    def show(watts, joules):
        machine.write(".", metric=json.dumps([{"gpu": 0, "power": {"socket_power": {"value": watts, "unit": "W"}}}]))

    with Load(40, show).shown() as load:
        record = job(lambda: load.run(180, 1), settle_s=1.3)
    holds(record["tasks"]["step"], 180_000, rel=0.2)


@pytest.mark.parametrize("pid", [os.getpid, lambda: 2**22 + 1], ids=["on the host", "in a container"])
def test_a_run_logs_its_own_use_apart_from_the_whole_gpus(board, store, pid):
    def work():
        board.add_process(pid(), 2**30, sm_percent=40)
        board.run(200, 2.5)

    board.add_process(os.getppid(), 3 * 2**30, graphics=True)
    job(work, calls=1, trackers=None, **QUICK)
    run, known = store.only_run().data, pid is os.getpid
    peaks = {key.rpartition("/")[2]: value for key, value in run.metrics.items() if "energy_peak" in key}
    own = {"own_memory_bytes": 2**30, "own_sm_pct": 40} if known else {}
    assert peaks == {"memory_used_bytes": 4 * 2**30, "utilization_pct": 100} | own
    assert run.tags["energy.own_use"] == ("known" if known else "unknown")
    assert not known or run.metrics["system/energy_gpu_0/own_memory_bytes"] == 2**30
