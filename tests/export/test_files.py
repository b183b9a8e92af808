"""Where there is no tracker, a run is kept in a folder."""

import json
import os
import signal
import sys
import time
from pathlib import Path

import mlflow
import pytest
from pytest import approx

import jobs
import rig
from energy_tracking import flush, track_energy
from energy_tracking.export.stored import open_run
from energy_tracking.runs import session
from energy_tracking.tools.audit import audit
from support import NO_WAIT, energy_warnings

WORKING_W = 210  # of the simulated GPU


@pytest.fixture(autouse=True)
def no_mlflow(fresh_process, monkeypatch):
    monkeypatch.setitem(sys.modules, "mlflow", None)


def work(seconds, **options):
    track_energy(name="step", **NO_WAIT, **options)(rig.sleep)(seconds)


def runs(home="energy-runs"):
    return sorted(Path(home).absolute().glob("*"))


def test_each_run_gets_a_folder_that_the_commands_open_and_one_line_says_where(capsys, recwarn):
    for seconds in (1, 2):
        work(seconds)
        flush(reset=True)

    said = [line for line in capsys.readouterr().err.splitlines() if "energy-runs" in line]
    assert sorted(said) == [f"Logged to {folder}" for folder in runs()]
    assert sorted(open_run(each).record["total_j"] for each in runs()) == approx([WORKING_W, 2 * WORKING_W], rel=0.01)
    assert all(audit(str(each)).passed for each in runs())
    assert not energy_warnings(recwarn)


def test_a_later_flush_adds_to_the_folder_whose_report_has_the_steps():
    for _ in range(2):
        for _ in range(60):
            work(0.5)
        os.environ["ENERGY_TRACKING_REPORT"] = "1" if runs() else "0"
        flush()

    (folder,) = runs()
    run = open_run(folder)
    assert run.record["tasks"]["step"]["invocations"] == 120
    assert [mj for _, mj in run.series()["step"]] == approx([500 * WORKING_W] * len(run.series()["step"]), rel=0.02)
    assert "<svg" in (folder / "energy/report.html").read_text()


def test_with_no_trackers_asked_for_nothing_is_written():
    work(1, trackers=[])
    assert flush()["total_j"] == approx(WORKING_W, rel=0.01)
    assert not runs()


def test_where_the_jobs_folder_cannot_take_it_the_state_folder_does(capsys):
    Path("energy-runs").touch()
    work(1)
    flush()
    (folder,) = runs("state/energy-tracking/energy-runs")
    assert f"Logged to {folder}" in capsys.readouterr().err


def test_a_command_keeps_its_name_and_exit_code():
    line = ["run", "--devices", "simulated", "--idle-w", "60", "--run-name", "../lr 0.1", "--", "sh", "-c", "exit 3"]
    assert jobs.command_line(*line).returncode == 3
    (folder,) = runs()
    assert "-lr-0-1-" in folder.name
    assert json.loads((folder / "energy/tags.json").read_text())["energy.exit_code"] == "3"


@pytest.mark.parametrize(("number", "flag"), [(signal.SIGTERM, "interrupted"), (signal.SIGKILL, "killed")])
def test_a_job_that_a_signal_ends_keeps_its_figures(number, flag):
    def job():
        jobs.use_virtual_clock()
        for _ in range(40):
            work(1)
        session.current().router.function_runs["mlflow"].destination.flush(time.perf_counter() + 60)
        os.kill(os.getpid(), number)
        while True:
            rig.sleep(0.01)

    jobs.Job(job).ends_with(-number)
    (folder,) = runs()
    record = open_run(folder).record
    assert flag in record["flags"]
    assert record["total_j"] > 25 * WORKING_W


def test_mlflow_skinny_with_no_server_says_so_and_loses_nothing(monkeypatch, recwarn):
    monkeypatch.setitem(sys.modules, "mlflow", mlflow)
    monkeypatch.setitem(sys.modules, "sqlalchemy", None)
    os.environ["MLFLOW_TRACKING_URI"] = "sqlite:///mlflow.db"
    work(1)
    flush()
    assert open_run(runs()[0]).record["total_j"] == approx(WORKING_W, rel=0.01)
    (warning,) = energy_warnings(recwarn)
    assert warning.endswith("pip install mlflow")
