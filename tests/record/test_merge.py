import json
from dataclasses import replace

import pytest
from pytest import approx

from energy_tracking.analysis.data import CounterValue, Window
from energy_tracking.analysis.idle import Idle
from energy_tracking.analysis.totals import Totals, Usage
from energy_tracking.devices.base import DeviceInfo
from energy_tracking.export.keys import Keys
from energy_tracking.record.merge import merge
from energy_tracking.record.provenance import environment
from energy_tracking.record.segment import Checks, Segment
from support import ADJUSTED, UNADJUSTED

# 100 invocations of 32 samples, for 10 s at 260 W
STEPS = Totals(100, 3200.0, wall_s=9, device_s=10, busy_s=10, measured_s=10, energy_j=2600, variance_j2=1)


def idle(watts):
    return Idle(Window.starting(CounterValue(0, 0), 3, 3 * watts), 3, error_w=0, swing_w=0, power_reading_w=None)


def segment(tasks=None, uuid="GPU-a", **changes):
    tasks = tasks or {"step": STEPS}
    usual = Segment(
        id="s", pair_id="p", device=DeviceInfo(uuid, "counter", "A100"), clock="cuda", opened_s=0, closed_s=16,
        idle_before=idle(60), idle_after=idle(60), given_idle_w=None, opening_idle_w=60, tick_period_s=0.1,
        total_j=sum(totals.energy_j for totals in tasks.values()), tasks=tasks, checks={}, flags={}, scope=None,
        trial=None, environment=environment.describe(),
    )  # fmt: skip
    return replace(usual, **changes)


def test_figures_follow_the_protocols_formulas():
    record = merge([segment(idle_before=idle(58), idle_after=idle(62))])
    expected = {
        ADJUSTED: 20_000,
        UNADJUSTED: 26_000,
        "idle_adjusted_mj_per_sample": 625,
        "cuda_ms_per_task": 100,
        "wall_ms_per_task": 90,
        "paired_idle_w": 60,
        "invocations": 100,
        "samples": 3200,
    }
    assert {name: record["tasks"]["step"][name] for name in expected} == approx(expected)
    assert (record["quality"], record["total_j"]) == ("ok", 2600)
    assert json.loads(json.dumps(record, allow_nan=False)) == record


def test_later_pairs_add_invocations_and_other_devices_add_energy():
    later = merge([segment(), segment(pair_id="q")])["tasks"]["step"]
    wider = merge([segment(), segment(uuid="GPU-b")])["tasks"]["step"]
    assert (later["invocations"], later[ADJUSTED], later["paired_idle_w"]) == (200, approx(20_000), approx(60))
    assert (wider["invocations"], wider[ADJUSTED], wider["paired_idle_w"]) == (100, approx(40_000), approx(120))


def test_what_is_missing_is_none_in_the_record_and_absent_from_the_metrics():
    counted_only = Totals(5, None, wall_s=1, device_s=1, busy_s=1)
    record = merge([segment({"step": counted_only}, device=None, clock="host", idle_before=None, idle_after=None)])
    assert (record["source"], record["total_j"], record["tasks"]["step"][UNADJUSTED]) == ("none", None, None)
    assert Keys().metrics(record) == {"energy_step/invocations": 5, "energy_step/wall_ms_per_task": 200}


def test_a_task_that_the_sensor_partly_missed_is_estimated_and_flagged():
    record = merge([segment({"step": replace(STEPS, measured_s=5, energy_j=1300)})])
    assert record["quality"] == "partly_measured"
    assert record["tasks"]["step"][ADJUSTED] == approx(20_000)
    assert record["tasks"]["step"]["margin_mj_per_task"] == approx(1320, rel=0.01)


def test_trials_that_disagree_widen_the_margin():
    trials = [
        segment({"step": replace(STEPS, energy_j=energy_j)}, pair_id=str(trial), trial=trial)
        for trial, energy_j in enumerate([2500, 2600, 2700])
    ]
    assert merge(trials)["tasks"]["step"]["margin_mj_per_task"] == approx(4.303 * 1000 / 3**0.5, rel=0.001)


@pytest.mark.parametrize(
    ("changes", "quality"), [({"bias_j": 500}, "tasks_unresolved"), ({"energy_j": 600.5}, "not_above_idle")]
)
def test_a_doubtful_figure_is_flagged_unless_its_task_is_a_sliver_of_the_run(changes, quality):
    assert merge([segment({"step": replace(STEPS, **changes)})])["quality"] == quality
    beside_a_step = {"aside": replace(STEPS, **changes), "step": replace(STEPS, energy_j=1e6)}
    assert merge([segment(beside_a_step)])["quality"] == "ok"


@pytest.mark.parametrize(
    ("smaller", "larger", "main"),
    [
        ("train", "b", "train"),
        ("train_step", "evaluate", "train_step"),
        ("Trainer.fitOneBatch", "rollout", "Trainer.fitOneBatch"),
        ("update", "val_step", "update"),
        ("update", "save_checkpoint", "update"),
        ("update", "load_train_data", "update"),
        ("update", "predict", "update"),
        ("step", "score", "step"),
        ("test", "checkpoint", "test"),
        ("interval", "latest", "latest"),
        ("load_model", "predict", "predict"),
        ("/health", "/predict", "/predict"),
    ],
)
def test_the_main_task_is_the_one_that_trains_or_else_the_one_that_used_most(smaller, larger, main):
    assert merge([segment({larger: STEPS, smaller: replace(STEPS, energy_j=1000)})])["task"] == main


def test_a_chore_does_not_take_the_place_of_predicting():
    assert merge([segment({"log": replace(STEPS, samples=None, energy_j=700), "predict": STEPS})])["task"] == "predict"


def test_a_part_of_an_evaluation_is_not_the_main_task():
    tasks = {"update": replace(STEPS, energy_j=1000), "evaluate": STEPS, "decode": replace(STEPS, energy_j=2000)}
    assert merge([segment(tasks, usage={"decode": Usage({"evaluate": 1.0})})])["task"] == "update"


@pytest.mark.parametrize(
    ("later_task", "later_flags", "recovered"),
    [("step", {}, True), ("test", {}, False), ("step", {"killed": "Stopped again."}, False)],
)
def test_a_run_has_recovered_if_it_went_on_with_the_same_task_to_the_end(later_task, later_flags, recovered):
    stopped = segment(flags={"interrupted": "Stopped."})
    later = segment({later_task: STEPS}, id="t", pair_id="q", opened_s=20, closed_s=36, flags=later_flags)
    assert (merge([stopped])["recovered"], merge([stopped, later])["recovered"]) == (False, recovered)


def test_a_function_gives_up_its_name_only_to_a_stage_in_the_same_run():
    assert list(merge([segment({"function.train": STEPS})])["tasks"]) == ["train"]
    assert list(merge([segment({"function.train": STEPS, "train": STEPS})])["tasks"]) == ["function.train", "train"]


def test_state_is_compared_within_each_stage_and_not_between_them():
    stages = [segment(pair_id=state, checks={"step": Checks(state, state, True)}) for state in "ab"]
    figures = merge(stages)["tasks"]["step"]
    assert (figures["state_before"], figures["state_after"], figures["state_unchanged"]) == ("a", "b", True)


def test_a_record_prints_as_a_table_in_which_names_stay_text():
    assert str(merge([segment({"[bold]step": STEPS})])).splitlines() == [
        "GPU energy on A100",
        "           |       |   mJ/step | mJ/sample |      mJ/step |         |  J in all |",
        "task       | steps | with idle | with idle |   above idle | ms/step | with idle |  share",
        "-----------|-------|-----------|-----------|--------------|---------|-----------|-------",
        "[bold]step |   100 |    26,000 |    812.50 | 20,000 +- 20 |   100.0 |     2,600 | 100.0%",
        "untracked  |       |           |           |              |         |         0 |   0.0%",
        "Total 2,600.0 +- 2.0 J, idle included. Quality: ok.",
    ]


def test_metrics_are_rounded_but_counts_are_exact():
    metrics = Keys().metrics(merge([segment({"step": replace(STEPS, invocations=1_234_567)})]))
    assert (metrics["energy/task_mj"], metrics["energy_step/invocations"]) == (1.62, 1_234_567)
