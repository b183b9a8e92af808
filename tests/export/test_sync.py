"""A job, a real `mlflow server` that fails it, and `energy-tracking sync`."""

import os
import shutil
import uuid
from pathlib import Path

import mlflow
import pytest
from click.testing import CliRunner

from energy_tracking import flush, track_energy
from energy_tracking.cli import main
from energy_tracking.export import journal, queue
from energy_tracking.export.base import Address, Batch, Metric
from energy_tracking.export.keys import SERIES, is_reading
from energy_tracking.export.uris import without_secrets
from jobs import HERE, Job, free_port, notes, wait_until
from jobs.servers import MlflowServer, postgresql
from support import NO_WAIT, energy_warnings


@pytest.fixture(scope="module")
def server(tmp_path_factory, empty_database):
    folder = tmp_path_factory.mktemp("server")
    server = MlflowServer(f"sqlite:///{shutil.copy(empty_database, folder)}", folder / "artifacts")
    yield server
    server.stop()


class Steps(Job):
    def __init__(self, server, **variables):
        self.server, self.experiment = server, uuid.uuid4().hex
        where = {"MLFLOW_TRACKING_URI": server.uri, "MLFLOW_EXPERIMENT_NAME": self.experiment}
        super().__init__(HERE / "steps.py", "flush", **where, **variables)

    def go_on(self, steps=40):
        count = len(notes("steps")) + steps
        wait_until(lambda: len(notes("steps")) >= count or self.process.poll() is not None)

    def end(self):
        Path("stop").touch()
        return self.ends_with(0)

    def runs(self):
        client = mlflow.MlflowClient(self.server.uri)
        experiment = client.get_experiment_by_name(self.experiment)
        return client.search_runs([experiment.experiment_id]) if experiment else []

    def check_whole(self):
        """Returns every point that the run holds."""
        client, (run,), (record,) = mlflow.MlflowClient(self.server.uri), self.runs(), notes("record")
        history = [each for key in run.data.metrics for each in client.get_metric_history(run.info.run_id, key)]
        stored = sorted([each.key, each.value, each.step, each.timestamp] for each in history)
        assert [each for each in stored if SERIES.fullmatch(each[0]) or is_reading(each[0])] == sorted(notes("points"))
        assert len(notes("points")) > 10
        assert (run.info.status, run.data.tags["energy.quality"]) == ("FINISHED", "ok")
        assert run.data.metrics["energy_step/invocations"] == len(notes("steps"))
        assert (
            mlflow.artifacts.load_dict(client.download_artifacts(run.info.run_id, "energy/record.json", ".")) == record
        )
        assert journal.folders() == []
        return stored


@pytest.fixture
def steps():
    started = []
    yield lambda *args, **kwargs: started.append(Steps(*args, **kwargs)) or started[-1]
    for job in started:
        job.kill()


def sync(*arguments, code=0):
    result = CliRunner().invoke(main, ["sync", *arguments], catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result.output


def sync_twice(job):
    """The second time from a copy of the journal, as if the first had died just before removing it."""
    (folder,) = journal.folders()
    assert f"They are in {folder}. Run `energy-tracking sync`" in job.output
    shutil.copytree(folder, "copy")
    assert f"Sent {folder.name} to MLflow run" in sync()
    stored = job.check_whole()
    shutil.move("copy", folder)
    sync()
    assert job.check_whole() == stored
    assert "Nothing to send" in sync()


def test_a_server_that_is_absent_from_the_start(server, steps):
    job = steps(server, PATIENCE_S=1)
    job.go_on()
    assert job.end().count("EnergyWarning") == 1
    assert "is kept" in sync(code=1)
    server.start()
    sync_twice(job)


def test_a_server_that_hangs(server, steps):
    server.start()
    job = steps(server, PATIENCE_S=1)
    wait_until(job.runs)
    job.go_on()
    server.hang()
    job.go_on()
    job.end()
    server.start()
    sync_twice(job)


def test_a_server_on_postgresql_that_is_restarted_in_mid_run_and_then_stopped(steps, tmp_path):
    with postgresql() as database:
        server = MlflowServer(database, tmp_path / "artifacts")
        try:
            server.start()
            job = steps(server, PATIENCE_S=1)
            wait_until(job.runs)
            job.go_on()
            server.stop()
            job.go_on()
            missed = len(notes("steps"))
            server.start()
            wait_until(lambda: job.runs()[0].data.metrics.get("energy_step/invocations", 0) > missed)  # by itself
            assert "still running" in sync()
            server.stop()
            job.end()
            server.start()
            sync_twice(job)
        finally:
            server.stop()


def test_a_journal_holds_no_credentials_and_sync_finds_them_again(monkeypatch, recwarn, capsys):
    monkeypatch.setattr(queue, "PATIENCE_S", 0.1), monkeypatch.setattr(queue, "LAST_CHANCE_S", 1)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", uri := f"http://me:hunter2@127.0.0.1:{free_port()}")
    monkeypatch.setenv("MLFLOW_TRACKING_TOKEN", "hunter2")
    track_energy(**NO_WAIT)(lambda: None)()
    flush()
    (folder,) = wait_until(journal.folders)
    said = capsys.readouterr().err + " ".join(energy_warnings(recwarn))
    assert [path for path in folder.iterdir() if b"hunter2" in path.read_bytes()] == []
    assert "hunter2" not in said + sync(code=1)
    assert folder.stat().st_mode & 0o077 == 0

    used = []
    monkeypatch.setattr("energy_tracking.export.mlflow_store.check_server", lambda uri: used.append(uri) or 1 / 0)
    sync(code=1)
    assert used[-1] == uri


@pytest.mark.parametrize(
    ("uri", "public"),
    [
        ("postgresql://me:p@ss@db/runs?password=x&sslmode=require", "postgresql://db/runs?sslmode=require"),
        ("https://mlflow.example/?a=1&access_token=x", "https://mlflow.example/?a=1"),
        ("https://mlflow.example/?api-key=x&a=1&auth.token=y", "https://mlflow.example/?a=1"),
        ("sqlite:////data/R&D/mlflow.db", "sqlite:////data/R&D/mlflow.db"),
    ],
)
def test_secrets_are_left_out_of_a_uri(uri, public):
    assert without_secrets(uri) == public


def test_a_refused_store_keeps_its_journal_for_another_and_one_bad_journal_stops_no_other(store):
    mlflow.set_tracking_uri("file:./mlruns")
    track_energy(name="step", **NO_WAIT)(lambda: None)()
    flush()
    (newer := journal.home() / "0-newer").mkdir()
    (newer / journal.HEADER).write_text('{"format_version": 99}')
    assert "Upgrade energy-tracking" in sync("--tracking-uri", store.uri, code=1)
    assert (store.only_run().data.metrics["energy_step/invocations"], journal.folders()) == (1, [newer])


def test_a_disk_that_takes_nothing_gives_one_warning_and_the_tracker_still_gets_everything(store, recwarn):
    Path(os.environ["XDG_STATE_HOME"]).touch()  # so that no folder can be made in it, even by root
    step = track_energy(name="step", **NO_WAIT)(lambda: None)
    for _ in range(2):
        step()
        record = flush()
    assert sum("cannot be written" in warning for warning in energy_warnings(recwarn)) == 1
    assert store.record() == record


def test_with_no_disk_memory_is_bounded_and_the_newest_points_stay(monkeypatch):
    Path(os.environ["XDG_STATE_HOME"]).touch()
    monkeypatch.setattr(journal, "MAX_MEMORY_BYTES", 150)
    held = journal.Journal(lambda: Address("sqlite:///nowhere.db", "1"))
    for step in range(9):
        held.write(Batch([Metric("key", 1.0, step, 0)]))
    assert [metric.step for metric in held.points()[0].metrics] == [6, 7, 8]
