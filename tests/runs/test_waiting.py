"""A job waits for idle power only as long as its GPU needs, and holds up nobody else."""

import mlflow
import pytest
from pytest import approx

import rig
from energy_tracking import autolog, flush, track_energy
from programs import run_in_threads
from support import ADJUSTED


def job(model, monkeypatch, quiet_s=0, **options):
    """Six seconds of steps. Return the waits before and after them."""
    gpu = rig.add_board(model)
    rig.stand_in_for_cuda(patch=monkeypatch.setattr).place_model("cuda:0")
    if quiet_s:
        autolog(trackers=[])
        rig.sleep(quiet_s)
    step, called_s = track_energy(name="step", trackers=[], **options)(gpu.run), rig.now()
    bursts = [step(200, 0.05) for _ in range(120)]
    record = flush()
    true_mj = 1000 * gpu.joules(bursts[0][0], bursts[-1][1]).above_idle / 120
    assert (record["quality"], record["tasks"]["step"][ADJUSTED]) == ("ok", approx(true_mj, rel=0.01))
    return bursts[0][0] - called_s, rig.now() - bursts[-1][1]


@pytest.mark.parametrize(
    ("model", "most_before_s", "most_after_s"), [("h100-real", 1.5, 2), ("a100", 4.5, 4.5), ("rtx3070ti", 4.5, 4.5)]
)
def test_a_wait_is_as_short_as_the_gpu_allows(monkeypatch, model, most_before_s, most_after_s):
    before_s, after_s = job(model, monkeypatch)
    assert before_s < most_before_s + 0.15  # for the sensor's first reading
    assert after_s < most_after_s + 0.05


def test_quiet_that_was_seen_since_autolog_costs_no_wait(monkeypatch):
    assert job("l40s", monkeypatch, quiet_s=6)[0] < 0.4


def test_given_lengths_are_obeyed(monkeypatch):
    assert job("h100-real", monkeypatch, settle_s=2, idle_s=4) == approx((6, 6), abs=0.3)


def test_a_new_run_brings_no_second_opening_wait(board, store, capsys):
    for pause_s in (0, 1, 600):
        board.run(100, pause_s)  # untracked, so that no quiet is seen meanwhile
        with mlflow.start_run():
            track_energy(name="step")(board.run)(200, 1)
            flush()
    assert capsys.readouterr().err.count("before the work") == 1


def test_another_runs_wait_stalls_no_call(clock, store):
    gpus, lengths_s = [rig.add_board() for _ in range(2)], []
    serving, evaluation = (store.client.create_run("0").info.run_id for _ in range(2))
    request = track_energy(name="request", wait=False, devices=gpus[0].uuid, run_id=serving)(gpus[0].run)
    request(200, 0.02)

    def serve():
        for _ in range(700):
            started_s = rig.now()
            request(200, 0.02)
            lengths_s.append(rig.now() - started_s)

    def evaluate():
        track_energy(name="evaluate", devices=gpus[1].uuid, run_id=evaluation)(gpus[1].run)(200, 1)
        assert flush()["quality"] == "ok"

    run_in_threads(clock, serve, evaluate)
    assert max(lengths_s) < 0.03


@pytest.mark.parametrize("seed", range(6))
def test_a_first_idle_from_few_readings_is_right_whatever_the_sensors_period(seed):
    gpu = rig.add_board("h100-real", seed, period_s=0.07 + 0.007 * seed, leak_w_per_c=0)
    gpu.open_context()
    track_energy(name="step", trackers=[])(gpu.run)(200, 8)
    assert flush()["tasks"]["step"]["idle_w"] == approx(122 + 1.3, rel=0.015)  # with our own reads
