"""Idles, devices, faults and endings, which all ways in share."""

import os
import signal
import warnings

import mlflow
import pytest
import torch
from pytest import approx

import rig
from energy_tracking import MeasurementError, flush, track_energy
from energy_tracking.recorder import gpus
from support import ADJUSTED, OFFLINE, QUICK, UNADJUSTED, energy_warnings, run_python


def work(board, seconds=1.0, **options):
    """One call at 200 W above idle."""
    track_energy(name="step", **OFFLINE | options)(board.launch)(200, seconds)


def waits(capsys):
    return capsys.readouterr().err.count("energy-tracking: waiting")


def two_boards(monkeypatch):
    pair = [rig.add_board(awake_w=0, awake_s=0) for _ in range(2)]
    return *pair, rig.stand_in_for_cuda(patch=monkeypatch.setattr)


def test_a_new_run_waits_only_once_the_last_idle_is_two_minutes_old(board, cuda, store, capsys):
    for seconds in (31, 100, 31):
        with mlflow.start_run():
            track_energy(name="step", **QUICK)(board.run)(200, seconds)
    flush()
    assert waits(capsys) == 3
    assert [run.data.metrics["energy/task_mj"] for run in store.runs()] == approx([6.2e6, 20e6, 6.2e6], rel=0.01)
    assert {run.data.tags["energy.quality"] for run in store.runs()} == {"ok"}


def test_nobody_waits_for_a_gpu_that_has_been_quiet(board, cuda, capsys):
    work(board)
    assert waits(capsys) == 1
    rig.sleep(5.5)
    record = flush()
    assert waits(capsys) == 0
    assert (record["tasks"]["step"]["paired_idle_w"], record["quality"]) == (approx(68.6, abs=1.5), "ok")


def test_untracked_work_is_not_mistaken_for_quiet(board, cuda, capsys):
    work(board, 0.2)
    board.run(100, 4.5)
    assert flush()["tasks"]["step"]["paired_idle_w"] == approx(68.6, abs=2)
    assert waits(capsys) == 2


def test_a_wait_is_charged_to_no_task(board, cuda):
    with track_energy(name="outer", **OFFLINE):
        board.launch(200, 0.7)
        flush()
        board.launch(200, 0.7)
    outer = flush()["tasks"]["outer"]
    assert (outer["invocations"], outer["cuda_ms_per_task"]) == (1, approx(1400, abs=300))
    assert outer[ADJUSTED] == approx(280_000, rel=0.03)


def test_a_given_idle_is_used_and_the_record_says_so(board, cuda, capsys):
    work(board, idle_w=50)
    record = flush()
    assert (waits(capsys), record["idle_source"], record["quality"]) == (0, "given", "ok")
    assert record["tasks"]["step"][ADJUSTED] == approx(218_600, rel=0.03)


def test_with_no_idle_there_are_only_unadjusted_figures(board, cuda, capsys):
    work(board, idle_s=0)
    step = flush()["tasks"]["step"]
    assert (waits(capsys), step[ADJUSTED], step["margin_mj_per_task"]) == (0, None, None)
    assert step[UNADJUSTED] == approx(268_600, rel=0.03)


def test_ctrl_c_ends_the_closing_wait_and_keeps_the_figures(board, cuda, monkeypatch):
    work(board)
    monkeypatch.setattr(
        "energy_tracking.console.say", lambda line: "waiting" in line and signal.raise_signal(signal.SIGINT)
    )
    record = flush()
    assert (record["quality"], record["tasks"]["step"][ADJUSTED]) == ("idle_unpaired", approx(200_000, rel=0.04))


def test_several_boards_add_up(monkeypatch):
    first, second, _ = two_boards(monkeypatch)
    with track_energy(name="step", devices="all", **OFFLINE):
        first.launch(200, 1.0), second.launch(100, 1.5)
    record = flush()
    assert (record["tasks"]["step"]["invocations"], len(record["hardware"])) == (1, 2)
    assert record["tasks"]["step"][ADJUSTED] == approx(350_000, rel=0.03)


def test_one_name_on_different_devices_counts_each_call_once():
    boards = [rig.add_board(awake_w=0, awake_s=0) for _ in range(2)]
    for devices, calls in (([0], 3), ([1], 2), ([0, 1], 1)):
        for _ in range(calls):
            with track_energy(name="step", devices=devices, samples=4, idle_w=68.6, trackers=[]):
                rig.sleep_until(max(boards[index].launch(200, 0.5)[1] for index in devices))
    (step,) = flush()["tasks"].values()
    assert (step["invocations"], step["samples"], step[ADJUSTED]) == (6, 24, approx(7 * 100_000 / 6, rel=0.03))


def test_cuda_is_not_started_for_the_job_and_its_later_choice_of_device_is_followed(monkeypatch):
    other, chosen, cuda = two_boards(monkeypatch)
    cuda.started = False
    with track_energy(name="main", **OFFLINE):
        assert cuda.waits == 0
        cuda.started = True
        torch.cuda.set_device(1)
        other.launch(300, 1.0), chosen.launch(200, 1.0)
    record = flush()
    assert [device["uuid"] for device in record["hardware"]] == [chosen.uuid]
    assert record["tasks"]["main"][ADJUSTED] == approx(200_000, rel=0.03)


def test_with_no_memory_held_a_change_of_the_current_device_is_followed(monkeypatch):
    first, second, _ = two_boards(monkeypatch)
    work(first)
    torch.cuda.set_device(1)
    work(second)
    record = flush()
    assert (record["quality"], len(record["boards"])) == ("ok", 2)
    assert record["tasks"]["step"][ADJUSTED] == approx(200_000, rel=0.03)


@pytest.mark.real_time
def test_a_driver_that_hangs_from_the_start_does_not_hang_the_job(board, monkeypatch, recwarn):
    monkeypatch.setattr(gpus, "DRIVER_START_S", 0.05)
    board.set(hang_s=1)
    work(board, 0.01)
    assert flush()["quality"] == "no_sensor"
    assert "did not answer" in energy_warnings(recwarn)[0]


def test_a_cuda_error_does_not_cost_the_figures_so_far(board, cuda, monkeypatch):
    work(board)
    board.run(0, 0.1)
    work(board, 0.001)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda _: 1 / 0)
    assert flush()["total_j"] > 260


def test_no_sensor_raises_only_when_strict():
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert track_energy(trackers=[])(lambda: 42)() == 42
    with pytest.raises(MeasurementError, match="no working GPU"):
        track_energy(name="strict", trackers=[], strict=True)(lambda: 42)()


def test_other_ranks_start_no_run(monkeypatch):
    monkeypatch.setenv("RANK", "1"), monkeypatch.setenv("WORLD_SIZE", "2")
    track_energy(lambda: None)()
    assert "one_rank_only" in flush()["flags"]
    assert not os.path.exists("mlflow.db")


def test_dataloader_workers_track_nothing():
    collate = track_energy(name="collate", strict=True)(sum)  # strict would raise here, where there is no GPU
    assert list(torch.utils.data.DataLoader(range(4), batch_size=2, num_workers=1, collate_fn=collate)) == [1, 5]


@pytest.mark.parametrize(
    ("ending", "code", "status", "quality"),
    [("pass", 0, "FINISHED", "ok"), ("1 / 0", 1, "FAILED", "idle_unpaired,interrupted")],
)
def test_figures_are_logged_at_exit(store, ending, code, status, quality):
    done = run_python(f"""
        import time
        from energy_tracking import track_energy

        with track_energy(name="step", devices="simulated", settle_s=0, idle_s=1):
            time.sleep(1)
        {ending}
    """)
    run = store.only_run()
    assert (done.returncode, done.stdout, run.info.status) == (code, "", status)
    assert (run.data.tags["energy.source"], run.data.tags["energy.quality"]) == ("simulated", quality)
    assert run.data.metrics["energy/task_mj"] == approx(
        150 * run.data.metrics["energy_step/wall_ms_per_task"], rel=0.05
    )
    assert "Simulated energy" in done.stderr


def test_importing_the_package_loads_nothing_heavy_and_starts_no_thread():
    done = run_python("""
        import sys, threading
        import energy_tracking
        print("numpy" in sys.modules)
        from energy_tracking import flush, measure, track_energy
        print({"torch", "lightning", "mlflow"} & set(sys.modules), threading.active_count())
    """)
    assert done.stdout == "False\nset() 1\n", done.stderr
