"""Where each way in logs, in each situation."""

import logging
import os
from types import SimpleNamespace

import mlflow
import pytest

import rig
from energy_tracking import flush, track_energy
from energy_tracking.export import mlflow_runs
from energy_tracking.export.wandb import WandbExporter
from energy_tracking.options import Options
from energy_tracking.runs import session
from energy_tracking.runs.router import Caller, one_off
from support import NO_WAIT

LOGGER = SimpleNamespace(run_id="logger", experiment=SimpleNamespace(tracking_uri="sqlite:///logger.db"))
BOTH = ["mlflow", "wandb"]
NEW, LATER = "a new MLflow run", "decided later"

# The way in, what is there, `trackers`, and where the figures go.
CASES = [
    ("decorator", "", None, [LATER]),
    ("decorator", "", ["mlflow"], [LATER]),
    ("decorator", "", ["wandb"], ["new_wandb"]),
    ("decorator", "", BOTH, [NEW, "new_wandb"]),
    ("decorator", "active wandb stage", [], []),
    ("decorator", "active", None, ["active"]),
    ("decorator", "active stage", None, ["stage"]),
    ("decorator", "active stage run_id", None, ["run_id"]),
    ("decorator", "wandb", None, ["wandb"]),
    ("decorator", "wandb", ["mlflow"], [LATER]),
    ("decorator", "wandb", BOTH, [NEW, "wandb"]),
    ("decorator", "active wandb", None, ["active", "wandb"]),
    ("decorator", "active wandb", ["mlflow"], ["active"]),
    ("decorator", "active wandb", ["wandb"], ["wandb"]),
    ("decorator", "active wandb run_id rank_1", BOTH, []),
    ("trainer", "", None, [NEW]),
    ("trainer", "inherited", None, ["inherited"]),
    ("trainer", "inherited active", None, ["active"]),
    ("trainer", "parents", None, ["parents"]),
    ("trainer", "active logger", None, ["logger"]),
    ("trainer", "active logger run_id", None, ["run_id"]),
    ("trainer", "active logger", [], []),
    ("trainer", "logger", ["wandb"], ["new_wandb"]),
    ("trainer", "wandb", None, ["wandb"]),
    ("trainer", "wandb logger", None, ["logger", "wandb"]),
    ("trainer", "previous", None, ["previous"]),
    ("trainer", "previous wandb", None, ["previous", "wandb"]),
    ("trainer", "previous active", None, ["active"]),
    ("trainer", "active logger wandb run_id dry_run", None, []),
    ("trainer", "active logger rank_1", None, []),
    ("measure", "", None, []),
    ("measure", "", ["mlflow"], [NEW]),
    ("measure", "", ["wandb"], ["new_wandb"]),
    ("measure", "inherited", None, []),
    ("measure", "stage", None, []),
    ("measure", "active", None, ["active"]),
    ("measure", "active run_id", None, ["run_id"]),
    ("measure", "wandb", None, ["wandb"]),
    ("measure", "active rank_1", ["mlflow"], []),
]


@pytest.mark.parametrize(("way_in", "situation", "trackers", "expected"), CASES, ids=str)
def test_the_first_rule_that_applies_chooses(monkeypatch, way_in, situation, trackers, expected):
    def given(name):
        return name if name in situation.split() else None

    def run_named(name):
        return given(name) and router.route(Options.checked(run_id=name, trackers="mlflow"))

    def wandb_run(name):
        return name and type("Run", (), {"name": name, "id": name})()

    router, open_in_wandb = session.current().router, wandb_run(given("wandb"))
    router.stage, previous = run_named("stage"), run_named("previous")
    monkeypatch.setattr(mlflow_runs, "active_run_id", lambda: given("active"))
    monkeypatch.setattr(WandbExporter, "active_run", lambda: open_in_wandb)
    monkeypatch.setattr(WandbExporter, "start_run", lambda: wandb_run("new_wandb"))
    os.environ |= {"MLFLOW_RUN_ID": given("inherited") or "", "RANK": "1" if given("rank_1") else "0"}
    known = {"dry_run": bool(given("dry_run")), "logger": given("logger") and LOGGER, "active_run_id": given("parents")}
    caller = {"decorator": None, "trainer": Caller(previous=previous, **known), "measure": one_off()}[way_in]

    run = router.route(Options.checked(trackers=trackers, run_id=given("run_id")), caller)
    found = [each.run.name if hasattr(each, "run") else each.run_id or NEW for each in run.destination.exporters]
    assert ([LATER] if run.provisional else found) == expected


def test_a_function_that_loads_for_minutes_and_then_opens_and_ends_a_run_has_all_its_charts_there(store):
    @track_energy(name="main", **NO_WAIT)
    def main():
        rig.sleep(120)
        with mlflow.start_run(run_name="mine"):
            pass

    main()
    flush()
    assert store.only_run().info.run_name == "mine"
    assert store.history("system/energy_gpu_0/energy_j")[0][0] == 0


def test_calls_inside_a_function_that_opens_no_run_do_not_wait_for_it_for_ever(store):
    with track_energy(name="main", **NO_WAIT):
        for _ in range(50):
            track_energy(name="step", **NO_WAIT)(rig.sleep)(1)
        assert not session.current().router.route(Options.checked()).provisional
    assert (flush()["tasks"]["step"]["invocations"], store.only_run().info.status) == (50, "FINISHED")


def test_calls_that_come_back_to_back_each_go_to_the_run_that_is_open(store):
    step = track_energy(name="step", **NO_WAIT)(lambda: None)
    with mlflow.start_run() as outer:
        step()
        with mlflow.start_run(nested=True) as inner:
            step(), step()
        step(), step()
    flush()
    key = "energy_step/invocations"
    assert [mlflow.get_run(run.info.run_id).data.metrics[key] for run in (outer, inner)] == [3, 2]


def test_the_debug_log_says_which_run_and_why(store, caplog):
    with caplog.at_level(logging.DEBUG, "energy_tracking"), mlflow.start_run() as run:
        track_energy(**NO_WAIT)(rig.sleep)(0.1)
    assert f"Figures go to MLflow run {run.info.run_id} at {store.uri}, as it is MLflow's active run" in caplog.text
