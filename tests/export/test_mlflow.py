import json
import multiprocessing
import os
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import mlflow
import numpy as np
import pytest
import sqlalchemy
import torch
from pytest import approx

import rig
from energy_tracking import flush, load_runs, track_energy
from energy_tracking.export import channel, journal, mlflow_store
from energy_tracking.export.base import Batch, Metric
from energy_tracking.export.mlflow import MlflowExporter
from energy_tracking.runs import session
from jobs import Job, wait_until
from support import ADJUSTED, NO_WAIT, QUICK, ROOT, Store, energy_warnings, true_mj
from traces import settled

REFUSES_FOLDERS = hasattr(mlflow.environment_variables, "MLFLOW_ALLOW_FILE_STORE")


def tracked(name="step", **options):
    return track_energy(name=name, **NO_WAIT | options)(lambda: rig.sleep(0.02))


def invocations(store, name="step"):
    return [run.data.metrics.get(f"energy_{name}/invocations") for run in store.runs()]


def test_every_key_reaches_a_real_server(server, board, cuda):
    mlflow.set_tracking_uri(server.uri)
    mlflow.set_experiment("served")
    weights, bursts = torch.zeros(3), []

    @track_energy(name="step", samples=8, state=weights, **QUICK)
    def step():
        weights.add_(1)
        bursts.append(board.launch(200, 0.02))

    for _ in range(120):
        step()
    record = flush()

    run = server.only_run()
    metrics, tags = run.data.metrics, run.data.tags
    assert (run.info.status, server.client.get_experiment(run.info.experiment_id).name) == ("FINISHED", "served")
    assert metrics["energy/task_mj"] == metrics[f"energy_step/{ADJUSTED}"] == approx(true_mj(board, bursts), rel=0.02)
    assert metrics["energy/sample_mj"] == approx(500, rel=0.02)
    assert metrics["energy/total_j"] == approx(board.joules(bursts[0][0], bursts[-1][1]).total, rel=0.02)
    assert (metrics["energy_step/invocations"], metrics["energy_step/samples"]) == (120, 960)
    assert [value for _, value in server.history("energy_step/unadjusted_mj_by_step")] == approx([5370] * 3, rel=0.03)
    assert max(value for _, value in server.history("system/energy_gpu_0/power_w")) == approx(267, rel=0.02)
    assert metrics["system/energy_gpu_0/energy_j"] > 400
    assert (tags["energy.gpu_uuid"], tags["energy.source"], tags["energy.quality"]) == (board.uuid, "counter", "ok")
    assert (
        tags["energy.step.state_after"]
        == record["tasks"]["step"]["state_after"][:12]
        != tags["energy.step.state_before"]
    )
    assert "mlflow.user" in tags
    assert server.record() == record

    manual = (ROOT / "docs/reference.md").read_text()
    keys = [key for key in [*metrics, *tags] if not key.startswith("mlflow.")]
    assert len(keys) >= 37
    assert [key for key in keys if key.replace("/", ".").rsplit(".")[-1] + "`" not in manual] == []


def test_the_trace_is_enough_to_recompute_a_segment(store):
    step = tracked()
    for _ in range(20):
        step()
    flush()
    (segment,) = [json.loads(path.read_text()) for path in (store.artifacts() / "segments").iterdir()]
    (trace,) = [np.load(path) for path in (store.artifacts() / "trace").iterdir()]
    sums = settled(trace["stamps"], trace["spans"], segment["opened_s"], segment["closed_s"])
    assert list(trace["tasks"]) == ["step"]
    assert sums.tasks[0].energy_j == approx(segment["tasks"]["step"]["energy_j"], rel=1e-3)


def test_the_shortest_run_has_telemetry(store):
    tracked()()
    flush()
    assert store.only_run().data.metrics["system/energy_gpu_0/power_w"] in (60, 210)


def test_calls_under_different_runs_go_to_their_own(store):
    step = tracked()
    for calls in (2, 3):
        with mlflow.start_run():
            for _ in range(calls):
                step()
    flush()
    assert invocations(store) == [2, 3]


@pytest.mark.parametrize("seeded_inside", [True, False])
def test_each_run_of_a_sweep_is_tagged_with_its_own_seed(store, seeded_inside):
    train = track_energy(name="train", trackers=["mlflow"])(lambda seed: seeded_inside and torch.manual_seed(seed))
    for seed in (11, 12):
        torch.manual_seed(0 if seeded_inside else seed)
        with mlflow.start_run():
            train(seed)
    flush()
    assert [run.data.tags["energy.seed"] for run in store.runs()] == ["11", "12"]


def test_a_users_run_is_joined_from_threads_and_left_running(store):
    step = tracked()
    mlflow.start_run()
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda _: step(), range(6)))
    flush()
    assert (invocations(store), store.only_run().info.status) == ([6], "RUNNING")


def test_a_function_that_opens_its_own_run_is_logged_there(store):
    step = tracked()

    @track_energy(name="experiment", **NO_WAIT)
    def experiment(steps):
        with mlflow.start_run():
            for _ in range(steps):
                step()

    experiment(0)
    experiment(2)
    flush()
    assert (invocations(store, "experiment"), invocations(store)) == ([1, 1], [None, 2])


def test_run_id_beats_the_active_run(store):
    chosen = store.client.create_run("0").info.run_id
    with mlflow.start_run():
        tracked(run_id=chosen)()
        flush()
    assert invocations(store) == [1, None]


def test_later_flushes_add_to_the_same_run(store):
    step = tracked()
    for _ in range(2):
        step()
        flush()
    assert invocations(store) == [2]
    assert len(store.record()["segments"]) == 2


def test_figures_are_refreshed_while_the_run_lasts(store, monkeypatch):
    step = tracked()
    with mlflow.start_run():
        for _ in range(60):
            step(), rig.sleep(1)
        so_far = wait_until(lambda: store.only_run().data.metrics.get("energy_step/invocations"))
    assert so_far < flush()["tasks"]["step"]["invocations"]


def test_only_the_exporters_thread_talks_to_the_store(store, monkeypatch):
    callers, log_batch = set(), mlflow.MlflowClient.log_batch

    def spy(*args, **kwargs):
        callers.add(threading.current_thread().name)
        return log_batch(*args, **kwargs)

    monkeypatch.setattr(mlflow.MlflowClient, "log_batch", spy)
    tracked()()
    flush()
    assert callers == {"energy-exporter"}


def test_names_that_mlflow_refuses_are_respelled_and_kept_apart(store):
    for name in ("a(b)", "a[b]", "../x/"):
        tracked(name)()
    assert list(flush()["tasks"]) == ["a(b)", "a[b]", "../x/"]
    assert [invocations(store, name) for name in ("a_b_", "a_b__2", ".._x_")] == [[1], [1], [1]]


def test_sending_a_batch_twice_stores_it_once(store):
    exporter = MlflowExporter(None, store.uri)
    for _ in range(2):
        exporter.export(Batch([Metric("key", np.float32(1.5), np.int64(7), 1000)]))
    assert store.history("key") == [(7, 1.5)]


def old_mlruns_folder():
    os.makedirs("mlruns/0")
    about = (
        f"artifact_location: {Path('mlruns/0').absolute()}\nexperiment_id: '0'\nlifecycle_stage: active\nname: Default"
    )
    Path("mlruns/0/meta.yaml").write_text(about)


@pytest.mark.skipif(not REFUSES_FOLDERS, reason="this MLflow takes a folder as its store")
def test_an_old_mlruns_folder_that_mlflow_refuses_does_not_displace_sqlite(store):
    old_mlruns_folder()
    tracked()()
    flush()
    assert invocations(store) == [1]


def test_an_mlruns_folder_that_mlflow_takes_gets_the_figures_in_the_experiment_that_was_set(monkeypatch):
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    old_mlruns_folder()
    experiment = mlflow.set_experiment("mine")
    tracked()()
    flush()
    assert Store(Path("mlruns").absolute().as_uri()).only_run().info.experiment_id == experiment.experiment_id
    assert not Path("mlflow.db").exists()


def test_a_relative_store_stays_the_same_when_the_job_changes_its_folder(tmp_path, empty_database, monkeypatch):
    name = shutil.copy(empty_database, f"{tmp_path.name}.db")  # MLflow remembers a URI until the process ends
    mlflow.set_tracking_uri(f"sqlite:///{name}?timeout=30")
    with mlflow.start_run():
        os.mkdir("outputs"), monkeypatch.chdir("outputs")
        tracked()()
        flush()
    assert (invocations(Store(f"sqlite:///{tmp_path}/{name}")), list(Path().glob("*.db*"))) == ([1], [])


def test_a_run_starts_in_the_experiment_that_a_plugin_gives(store, monkeypatch):
    experiment_id = store.client.create_experiment("notebook")
    provider = SimpleNamespace(in_context=lambda: True, get_experiment_id=lambda: experiment_id)
    monkeypatch.setattr("mlflow.tracking.default_experiment.registry._default_experiment_provider_registry", [provider])
    tracked()()
    flush()
    assert store.only_run().info.experiment_id == experiment_id


def test_jobs_that_start_together_make_one_store_and_one_experiment(tmp_path, empty_database):
    uri, together = f"sqlite:///{tmp_path}/new/mlflow.db", multiprocessing.Barrier(3)
    os.environ["MLFLOW_EXPERIMENT_NAME"] = "sweep"

    def job():
        together.wait()
        MlflowExporter(None, uri).export(Batch(tags={"job": "any"}))

    jobs = [multiprocessing.get_context("fork").Process(target=job) for _ in range(3)]
    [each.start() for each in jobs], [each.join() for each in jobs]
    assert [each.exitcode for each in jobs] == [0, 0, 0]
    assert ([run.info.experiment_id for run in Store(uri).runs()], os.listdir("new")) == (["1"] * 3, ["mlflow.db"])


def test_an_experiment_that_another_job_makes_first_is_joined(store, monkeypatch):
    create = store.client.create_experiment
    monkeypatch.setattr(store.client, "create_experiment", lambda name: create(name) and create(name))
    assert mlflow_store.experiment_named(store.client, "sweep") == "1"


def test_figures_replace_those_of_a_host_whose_clock_is_ahead(store, monkeypatch):
    run_id, now = store.client.create_run("0").info.run_id, time.time
    for ahead_s in (600, 0):
        monkeypatch.setattr(time, "time", lambda ahead_s=ahead_s: now() + ahead_s)
        tracked(run_id=run_id)()
        flush()
        session._stop()
    assert invocations(store) == [2]


def test_a_store_that_takes_no_artifacts_gets_the_figures_and_the_status_however_much_waits(store, monkeypatch):
    monkeypatch.setattr(journal, "MAX_READ_BYTES", 1000), monkeypatch.setattr(channel, "MAX_READ_BYTES", 1000)
    Path("file").touch()
    os.environ["MLFLOW_EXPERIMENT_ID"] = store.client.create_experiment("e", f"{Path.cwd()}/file/unwritable")
    for _ in range(3):
        tracked()()
        flush()
    assert (invocations(store), store.only_run().info.status, len(journal.folders())) == ([3], "FINISHED", 1)


@pytest.mark.parametrize(
    ("uri", "run_id", "said"),
    [("file:./mlruns", None, "sqlite:///mlflow.db")] * REFUSES_FOLDERS + [(None, "f" * 32, "not found")],
)
def test_a_tracker_that_refuses_gives_one_warning_and_the_record_is_still_returned(store, recwarn, uri, run_id, said):
    mlflow.set_tracking_uri(uri or store.uri)
    tracked(run_id=run_id)()
    assert flush()["tasks"]["step"]["invocations"] == 1
    (warning,) = [warning for warning in energy_warnings(recwarn) if "MLflow" in warning]
    assert said in warning


def test_a_password_in_the_uri_is_never_shown():
    assert (
        str(MlflowExporter("1", "postgresql://me:hunter2@localhost/runs"))
        == "MLflow run 1 at postgresql://localhost/runs"
    )


def test_a_count_that_is_not_known_yet_is_not_logged_as_zero(board, store):
    with mlflow.start_run(), track_energy(name="job", idle_w=67.3):
        board.run(200, 40)
    flush()
    assert not [key for key in store.only_run().data.metrics if key.endswith("/samples")]


def dies_while_the_store_is_made():
    @sqlalchemy.event.listens_for(sqlalchemy.engine.Engine, "after_cursor_execute")
    def die(connection, cursor, statement, *_):
        if statement.lstrip().startswith("CREATE TABLE _alembic_tmp"):  # half way through a migration
            os._exit(9)

    mlflow_store.connect(f"sqlite:///{Path('new/mlflow.db').absolute()}")


def test_a_job_that_dies_while_a_new_store_is_made_leaves_it_usable():
    Job(dies_while_the_store_is_made).ends_with(9)
    client = mlflow_store.connect(f"sqlite:///{Path('new/mlflow.db').absolute()}")
    assert client.create_run("0").info.artifact_uri.startswith(str(Path("mlruns").absolute()))


@pytest.mark.parametrize("typed", ["mlflow.db", Path("mlflow.db"), "~/mlflow.db"])
def test_a_stores_path_does_for_its_uri_and_a_number_for_an_experiments_id(store, monkeypatch, tmp_path, typed):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("MLFLOW_TRACKING_URI", str(typed))
    with track_energy(name="step", **NO_WAIT):
        rig.sleep(1)
    flush()
    assert store.only_run().data.metrics["energy_step/invocations"] == 1
    assert list(load_runs(0, tracking_uri=typed)["task"]) == ["step"]
    with pytest.raises(ValueError, match=r"no MLflow store at .*other\.db"):
        load_runs(0, tracking_uri="other.db")


def predict_with(name):
    with mlflow.set_active_model(name=name) as model:
        mlflow.log_metric("accuracy", 0.9)
        with track_energy(name="predict", **NO_WAIT):
            rig.sleep(1)
    return model.model_id


def test_the_active_logged_model_gets_the_runs_figures(store):
    with mlflow.start_run():
        model_id = predict_with("ranker")
        record = flush()
    model = mlflow.get_logged_model(model_id)
    figures = {metric.key: metric.value for metric in model.metrics}
    assert figures["energy/total_j"] == approx(record["total_j"], rel=1e-4)
    assert (figures["energy_predict/invocations"], model.tags["energy.source"]) == (1, "simulated")
    assert len(store.history("energy_predict/invocations")) == 1


def test_no_model_is_charged_for_a_run_that_used_several(store, recwarn):
    with mlflow.start_run():
        model_ids = [predict_with(name) for name in ("small", "large")]
        flush()
    assert {metric.key for each in model_ids for metric in mlflow.get_logged_model(each).metrics} == {"accuracy"}
    assert "several LoggedModels" in " ".join(energy_warnings(recwarn))
