import json
import socket
import statistics
import time

import mlflow
import numpy as np
import pytest
import torch
from pytest import approx

import rig
from energy_tracking import MeasurementError, RepeatError, measure
from support import ADJUSTED, NO_WAIT, QUICK, UNADJUSTED, energy_warnings

BRIEF = NO_WAIT | {"trials": 1, "target_seconds": 0.05}


class Task:
    def __init__(self, work=lambda: rig.sleep(0.01)):
        self.work, self.predictions, self.metadata = work, np.array([1.0, np.nan]), {"weights_sha256": "ab", "calls": 0}

    def run(self):
        self.work()
        self.metadata["calls"] += np.int64(1)

    def outputs(self):
        return self.predictions, self.metadata


def test_the_result_has_the_protocols_keys_and_its_formulas_hold(board, cuda, capsys):
    result = measure(Task(lambda: board.launch(180, 0.02)), 3, 1.0, **QUICK)

    assert json.loads(json.dumps(result, allow_nan=False)) == result
    assert result["calibration_ms"] == approx(20, rel=0.1)
    assert result["repeats_per_trial"] == np.ceil(1000 / result["calibration_ms"])
    for number, trial in enumerate(result["trials"]):
        before, active, after = windows = [trial[name] for name in ("idle_before", "active", "idle_after")]
        for window in windows:
            assert window["duration_s"] == approx(window["end"]["time_s"] - window["start"]["time_s"])
            assert window["energy_j"] == approx((window["end"]["energy_mj"] - window["start"]["energy_mj"]) / 1000)
            assert window["average_power_w"] == approx(window["energy_j"] / window["duration_s"])
            assert window["start"]["inferred"]
        assert before["end"]["energy_mj"] < active["start"]["energy_mj"] < active["end"]["energy_mj"]
        assert active["end"]["energy_mj"] < after["start"]["energy_mj"]
        assert trial["paired_idle_w"] == approx((before["average_power_w"] + after["average_power_w"]) / 2)
        net_j = active["energy_j"] - trial["paired_idle_w"] * active["duration_s"]
        assert trial[ADJUSTED] == approx(1000 * net_j / trial["invocations"], rel=1e-9)
        assert trial[UNADJUSTED] == approx(1000 * active["energy_j"] / trial["invocations"], rel=1e-9)
        assert trial["wall_ms_per_task"] == approx(1000 * active["duration_s"] / trial["invocations"], rel=1e-9)
        assert (trial["trial"], after["settle_seconds"], trial["cuda_ms_per_task"]) == (
            number,
            0.15,
            approx(20, rel=0.1),
        )
        assert list(trial["telemetry_after"]) == ["temperature_c", "power_w", "graphics_clock_mhz", "memory_clock_mhz"]
        assert trial["telemetry_before"]["power_w"] == approx(67.3, rel=0.02)

    summary = result["summary"][ADJUSTED]
    assert summary["values"] == [trial[ADJUSTED] for trial in result["trials"]]
    assert summary["mean"] == statistics.mean(summary["values"]) == approx(3600, rel=0.02)
    assert summary["sample_sd"] == statistics.stdev(summary["values"])
    assert 0 < summary["margin"] < 200
    assert result["hardware"] == {
        "index": 0,
        "host": socket.gethostname().partition(".")[0],
        "gpu": board.name,
        "uuid": board.uuid,
        "total_memory_bytes": 80 * 2**30,
        "power_limit_w": 400,
        "driver": "580.95.05",
        "cuda_pci_bus_id": "0000:1A:00.0",
        "nvml_pci_bus_id": "00000000:1A:00.0",
        "nvml_handle_selected_by_cuda_pci_bus_id": True,
        "gpu_count": 1,
        "kind": "gpu",
    }
    assert list(result["software"]) == ["python", "torch", "numpy", "cuda", "nvidia_ml_py"]
    assert result["repeat_predictions_equal"] is result["repeat_state_hashes_equal"] is True
    assert result["state_hash_keys_checked"] == ["weights_sha256"]
    assert result["before_metadata"]["calls"] == 1 < result["after_metadata"]["calls"]
    progress = capsys.readouterr().err
    assert (progress.count("waiting"), "trial 3 of 3" in progress, str(result) in progress) == (4, True, True)


def test_a_very_short_task_reaches_its_target_despite_a_slow_first_call():
    calls = []
    result = measure(lambda: calls.append(rig.sleep(2e-5 if calls else 0.3)), **BRIEF | {"target_seconds": 0.3})
    (trial,) = result["trials"]
    assert result["calibration_ms"] < 0.1
    assert trial["invocations"] > 1000
    assert trial["active"]["duration_s"] >= 0.3
    assert (result["summary"][ADJUSTED]["sample_sd"], result["repeat_predictions_equal"]) == (None, None)
    assert "Simulated" in str(result)


def test_a_task_that_speeds_up_after_calibration_still_reaches_its_target():
    lengths_s = iter([0.01, 0.4])
    result = measure(lambda: rig.sleep(next(lengths_s, 0.02)), **BRIEF | {"target_seconds": 0.5})
    assert result["repeats_per_trial"] == 2 < result["trials"][0]["invocations"]
    assert result["trials"][0]["active"]["duration_s"] >= 0.5


@pytest.mark.parametrize(
    ("change", "named", "check"),
    [
        (lambda task, state: task.predictions.__iadd__(1), "the predictions", "repeat_predictions_equal"),
        (
            lambda task, state: task.metadata.update(weights_sha256=time.time()),
            "weights_sha256",
            "repeat_state_hashes_equal",
        ),
        (lambda task, state: state.add_(1), "the state", "repeat_state_hashes_equal"),
    ],
)
def test_a_change_raises_an_assertion_error_that_names_it_and_carries_the_result(change, named, check):
    task, state = Task(), torch.zeros(2)
    task.work = lambda: (rig.sleep(0.01), change(task, state))
    with pytest.raises(AssertionError, match=named) as raised:
        measure(task, state=state, **BRIEF)
    assert isinstance(raised.value, RepeatError)
    assert raised.value.result[check] is False
    assert raised.value.result["summary"][ADJUSTED]["mean"] > 0


def test_when_not_strict_a_change_and_a_missing_sensor_only_warn(recwarn):
    task = Task()
    task.work = lambda: (rig.sleep(0.01), task.predictions.__iadd__(1))
    with pytest.raises(MeasurementError, match="strict=False"):
        measure(task)
    result = measure(task, 2, 0.05, strict=False)
    assert (result["source"], result["trials"][0]["active"], result["summary"][ADJUSTED]["mean"]) == (
        "none",
        None,
        None,
    )
    assert result["summary"]["wall_ms_per_task"]["mean"] > 0
    assert len(energy_warnings(recwarn)) == 2


def test_the_tasks_own_error_passes_through():
    lengths_s = iter([0.01, 0.4])
    with pytest.raises(StopIteration):
        measure(lambda: rig.sleep(next(lengths_s)), **BRIEF)
    assert measure(Task(), **BRIEF)["trials"][0]["invocations"] >= 1


def test_it_logs_to_an_active_run_and_starts_none(store):
    measure(Task(), **BRIEF)
    assert store.runs() == []
    with mlflow.start_run():
        result = measure(Task(), name="knn", samples=4, **BRIEF | {"trials": 2})
    run, summary = store.only_run(), result["summary"][ADJUSTED]
    assert store.history("energy_knn/idle_adjusted_mj_by_trial") == list(enumerate(summary["values"]))
    assert run.data.metrics["energy_knn/margin_mj_per_task"] == approx(summary["margin"], rel=1e-4)
    assert run.data.metrics["energy/sample_mj"] == approx(run.data.metrics["energy/task_mj"] / 4, rel=1e-4)
    assert run.data.metrics["energy_knn/state_unchanged"] == 1
    assert len(run.data.tags["energy.knn.predictions"]) == 12


def test_trials_are_added_until_the_margin_is_within_the_precision(board, cuda):
    # The first two trials disagree, and only more of them can narrow that.
    watts = iter([170, 190])
    trial = {"watts": 180, "ended_s": 0.0}

    def run():
        if 0 < trial["ended_s"] < rig.now() - 0.5:
            trial["watts"] = next(watts, 180)
        trial["ended_s"] = board.launch(trial["watts"], 0.02)[1]

    result = measure(run, 2, 0.6, precision=0.1, **QUICK)
    figure = result["summary"][ADJUSTED]
    assert (result["stopped_by"], len(result["trials"]) > 3) == ("precision", True)
    assert figure["margin"] <= 0.1 * figure["mean"]
    assert "within the precision" in str(result)


def test_a_precision_out_of_reach_stops_at_max_seconds():
    result = measure(Task(), **BRIEF, precision=1e-9, max_seconds=0.1)
    assert (result["stopped_by"], len(result["trials"]), result["repeat_predictions_equal"]) == ("max_seconds", 1, True)
    assert "max_seconds ran out" in str(result)


@pytest.mark.parametrize("options", [{"precision": 0}, {"precision": 5}, {"precision": 0.01, "idle_s": 0}])
def test_a_precision_that_means_nothing_is_refused(options):
    with pytest.raises(ValueError, match="precision"):
        measure(Task(), **options)
