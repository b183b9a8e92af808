import csv
import json
from pathlib import Path

import mlflow
import pytest

import rig
from energy_tracking import flush, track_energy
from support import ADJUSTED, NO_WAIT

TABLE = 'Total Time (ns),Instances,Name\n1000,1,"=cmd|<script>"\n3000,2,gemm\n'


@pytest.fixture
def table():
    (file := Path("kernels.csv")).write_text(TABLE)
    return file


def tracked_record(**options):
    for _ in range(5):
        with track_energy(name="step", **NO_WAIT, **options):
            rig.sleep(0.1)
    return flush()


def test_json_has_the_largest_total_first(invoke, table):
    assert json.loads(invoke("profile", "--import", table, "--json", "--no-log").stdout)["kernels"] == [
        {"name": "gemm", "total_ns": 3000, "count": 2},
        {"name": "=cmd|<script>", "total_ns": 1000, "count": 1},
    ]
    assert not Path("mlflow.db").exists()


def test_logging_to_a_server_adds_nothing_to_the_json(invoke, table, server):
    done = invoke("profile", "--import", table, "--json", "--tracking-uri", server.uri)
    assert json.loads(done.stdout)["kernels"][0]["name"] == "gemm"
    assert server.only_run().info.run_id in done.stderr


def test_a_table_joins_a_run_and_its_report_with_estimates(invoke, table, store, monkeypatch):
    with mlflow.start_run(run_name="plain"):
        energy_mj = tracked_record()["tasks"]["step"][ADJUSTED]
    monkeypatch.setenv("ENERGY_TRACKING_REPORT", "1")
    done = invoke("profile", "--import", table, "--run", "plain", "--baseline", "plain")
    assert done.exit_code == 0, done.stderr
    assert "profiled" not in store.only_run().data.tags["energy.quality"]

    with open(store.artifacts() / "profile/nsys/kernels.csv") as text:
        gemm, other = csv.DictReader(text)
    assert float(gemm["estimated_mj_per_task"]) == pytest.approx(0.75 * energy_mj)
    assert other["name"] == "'=cmd|<script>"
    page = (store.artifacts() / "report.html").read_text()
    for shown in (done.stdout, page):
        assert "estimated mJ" in shown
        assert "simulated mJ above idle" in shown
    assert "=cmd|&lt;script&gt;" in page
    assert "Where the energy went" in page


def test_the_tables_are_printed_even_if_they_cannot_be_logged(invoke, table):
    done = invoke("profile", "--import", table, "--tracking-uri", "unknown://user:secret@store")
    assert (done.exit_code, "gemm" in done.stdout) == (2, True)
    assert "Could not start a run" in done.stderr
    assert "secret" not in done.stderr


def test_a_baseline_must_have_the_task_and_no_profiler(invoke, table):
    record = tracked_record(trackers=[])
    Path("plain.json").write_text(json.dumps(record))
    Path("profiled.json").write_text(json.dumps(record | {"flags": {"profiled": "nsys was attached"}}))
    assert "was profiled itself" in invoke("profile", "--import", table, "--baseline", "profiled.json").stderr
    done = invoke("profile", "--import", table, "--baseline", "plain.json", "--task", "train")
    assert "has no task 'train', only 'step'" in done.stderr


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("", "nothing to profile"),
        ("python train.py", "Give a command after --"),
        ("--import kernels.csv -- true", "takes no command"),
        ("--import missing.csv", "cannot be read"),
        ("--import .", "cannot be read"),
        ("--import kernels.csv --steps 1:2", "does not say which step"),
        ("--steps 20:10 -- true", "holds no step"),
        ("--steps -5: -- true", "no negative number"),
        ("--output x -- true", "--output cannot be passed to nsys"),
        ("--on-demand --steps 1:2 -- true", "makes its own captures"),
        ("--tool-path nowhere -- true", "There is no nsys at nowhere"),
    ],
)
def test_bad_arguments(invoke, table, arguments, cause):
    done = invoke("profile", *arguments.split())
    assert done.exit_code == 2
    assert cause in done.stderr


def test_what_cannot_work_is_refused_before_the_profiler_starts(invoke, stand_in):
    nsys = stand_in("nsys", "2026.1.0.0", "open('started', 'w')")
    assert invoke("profile", "--tool-path", nsys, "--", "no-such-program").exit_code == 127
    assert "cannot be written" in invoke("profile", "--tool-path", nsys, "--report", "no/x", "--", "true").stderr
    assert not Path("started").exists()
