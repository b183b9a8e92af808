"""Each check passes on a simulated GPU whose settings it must find, and fails on one that has its fault."""

import numpy as np
import pytest
import torch
from pytest import approx

import rig
from hardware import checks, machines, training, workers


@pytest.fixture
def check(monkeypatch, tmp_path):
    def run(name, model="h100-real", **settings):
        rig.add_board(model, **settings)
        return checks.ON_A_MACHINE[name](machines.Simulated(monkeypatch.setattr), tmp_path)

    return run


@pytest.mark.parametrize("model", ["h100-real", "rtx3070ti"])
def test_the_recording_gives_back_the_gpu_that_made_it(check, model):
    fitted = check("habits", model).figures["rig_settings"]
    (gpu,) = rig.boards()
    within = {"idle_w": 1, "context_w": 3, "awake_w": 3, "awake_s": 1.5, "leak_w_per_c": 0.2, "period_s": 0.001}
    within |= {"query_cost_j": 0.03, "slow_c_per_w": 0.02, "max_clock_mhz": 0, "asleep_pstate": 0}
    assert {name: fitted[name] for name in within} == {name: approx(gpu[name], abs=by) for name, by in within.items()}
    assert rig.add_board(model, **fitted)["idle_w"] == fitted["idle_w"]


@pytest.mark.parametrize("name", ["habits", "tail", "settling"])
def test_a_gpu_with_no_counter_fails(check, name):
    outcome = check(name, "p100")
    assert (outcome.verdict, checks.NO_COUNTER in outcome.summary) == ("failed", True)


@pytest.mark.parametrize("name", ["tail", "settling", "doctor"])
def test_a_sensor_that_does_not_show_the_work_fails(check, name):
    outcome = check(name, work_gain=0)
    assert (outcome.verdict, "read only" in outcome.summary) == ("failed", True)


@pytest.mark.parametrize(("tail_s", "verdict"), [(0, "passed"), (0.04, "passed"), (0.09, "failed")])
def test_the_tail_is_found_and_must_be_one_that_the_package_can_learn(check, tail_s, verdict):
    outcome = check("tail", tail_s=tail_s)
    assert (outcome.verdict, outcome.figures["rig_settings"]) == (verdict, {"tail_s": approx(tail_s, abs=0.003)})


def test_a_tail_that_the_package_misses_fails(check, monkeypatch):
    monkeypatch.setattr("energy_tracking.analysis.response.LEAST_CHANGE", np.inf)
    outcome = check("tail", tail_s=0.02)
    assert (outcome.verdict, outcome.figures["learned_tail_s"]) == ("failed", 0)


def test_a_counter_that_sees_part_of_each_period_fits_no_tail(check):
    outcome = check("tail", duty=0.25)
    assert (outcome.verdict, "rig_settings" in outcome.figures) == ("failed", False)


@pytest.mark.parametrize(
    ("model", "settings", "verdict"),
    [
        ("h100-real", {"awake_s": 0, "leak_w_per_c": 1.4}, "passed"),  # warmth alone need not be waited out
        ("h100-real", {"awake_s": 1, "awake_w": 20}, "failed"),  # as its clocks would not tell of it
        ("a100", {"awake_s": 2}, "passed"),
        ("a100", {"awake_s": 5}, "failed"),
    ],
)
def test_the_settling_time_is_found_and_held_against_the_rule(check, model, settings, verdict):
    outcome = check("settling", model, **settings)
    assert (outcome.verdict, outcome.figures["settling_s"]) == (verdict, approx(settings["awake_s"], abs=0.2))


@pytest.fixture
def short_training(monkeypatch):
    for name, seconds in {"WARM_UP_S": 0.2, "UNTRACKED_S": 1, "TRACKED_S": 6}.items():
        monkeypatch.setattr(training, name, seconds)


def test_the_transformers_figure_is_held_against_the_counter(check, short_training, tmp_path):
    outcome = check("transformer")
    true_w = 72 + 50 + 400 + 8  # idle, the context, the work and warming
    assert (outcome.verdict, outcome.figures["step_mj"]) == ("passed", approx(50 * true_w, rel=0.02))
    assert len(np.load(tmp_path / "transformer.npz")["readings"]) > 100


def test_a_tracker_that_slows_the_job_fails(check, short_training, monkeypatch):
    monkeypatch.setattr(training.EnergyCallback, "on_before_backward", lambda *_: rig.sleep(0.055))
    outcome = check("transformer")
    assert (outcome.verdict, outcome.figures["slowdown_pct"]) == ("failed", approx(10, abs=5))


def test_a_tracker_that_leaves_cuda_events_for_a_worker_to_destroy_fails(check, monkeypatch):
    def leave_an_event_as_garbage(*_):
        cycle = [torch.cuda.current_stream().record_event()]
        cycle.append(cycle)

    monkeypatch.setattr(workers.EnergyCallback, "on_fit_end", leave_an_event_as_garbage)
    monkeypatch.setattr(workers, "BATCHES", 4)
    outcome = check("workers")
    first, second = outcome.figures["fits"]
    assert (outcome.verdict, first["steps"], "exited unexpectedly" in second["error"]) == ("failed", 8, True)
