"""A job, a real `mlflow server` that fails it, and `energy-tracking sync`."""

import json
import os
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import mlflow
import pytest
from click.testing import CliRunner

import rig
from energy_tracking import flush, track_energy
from energy_tracking.cli import main
from energy_tracking.export import journal, mlflow_store, queue
from energy_tracking.export import sync as syncing
from energy_tracking.export.base import Address, Batch, Metric
from energy_tracking.export.destination import Destination
from energy_tracking.export.keys import SERIES, is_reading
from energy_tracking.export.uris import public_uri, without_secrets
from energy_tracking.runs import session
from jobs import wait_until
from jobs.servers import PAGE, Gateway, postgresql
from support import NO_WAIT, Store, energy_warnings


class Job:
    """Tracks steps, and notes every point that it makes."""

    def __init__(self, monkeypatch):
        self.steps, self.points, self._patch = 0, [], monkeypatch
        self._of_other_tests = set(threading.enumerate())
        monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", "outage")
        monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
        monkeypatch.setattr(queue, "RETRY_S", 0.05)
        submit = Destination.submit
        monkeypatch.setattr(Destination, "submit", lambda *both: self.points.extend(both[1].metrics) or submit(*both))

    def go_on(self, seconds=3):
        for _ in range(10 * seconds):
            with track_energy(name="step", **NO_WAIT):
                rig.sleep(0.1)
            self.steps += 1

    def end(self, hung=None):
        """Gives up on its tracker soon, and leaves no thread that could go on sending."""
        with self._patch.context() as patch:
            patch.setattr(queue, "PATIENCE_S", 0), patch.setattr(queue, "LAST_CHANCE_S", 0.2 if hung else 30)
            self.record = flush()
            session._stop()
        if hung:
            hung.mode("dropping")
        for thread in set(threading.enumerate()) - self._of_other_tests:
            if thread.name == "energy-exporter":
                thread.join(30)

    def check_whole(self, store):
        """Returns every point that the run holds."""
        run = store.only_run()
        history = [each for key in run.data.metrics for each in store.client.get_metric_history(run.info.run_id, key)]
        stored = sorted((each.key, each.value, each.step, each.timestamp) for each in history)
        assert [each for each in stored if SERIES.fullmatch(each[0]) or is_reading(each[0])] == sorted(self.points)
        assert len(self.points) > 10
        assert (run.info.status, run.data.tags["energy.quality"]) == ("FINISHED", "ok")
        assert run.data.metrics["energy_step/invocations"] == self.steps
        assert (store.record(), journal.folders()) == (self.record, [])
        return stored


@pytest.fixture
def job(monkeypatch):
    return Job(monkeypatch)


@pytest.fixture
def gateway(request):
    with Gateway(request.getfixturevalue("server").uri if "server" in request.fixturenames else "") as gateway:
        mlflow.set_tracking_uri(gateway.uri)
        yield gateway


def sync(*arguments, code=0):
    result = CliRunner().invoke(main, ["sync", *arguments], catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result.output


def sync_twice(job, store, said):
    """The second time from a copy of the journal, as if the first had died just before removing it."""
    (folder,) = journal.folders()
    assert f"They are in {folder}. Run `energy-tracking sync`" in said
    shutil.copytree(folder, "copy")
    assert f"Sent {folder.name} to MLflow run" in sync()
    stored = job.check_whole(store)
    shutil.move("copy", folder)
    sync()
    assert job.check_whole(store) == stored
    assert "Nothing to send" in sync()


def test_a_server_that_is_absent_from_the_start(server, gateway, job, recwarn, capsys):
    job.go_on()
    job.end()
    assert ["(Connection refused)" in warning for warning in energy_warnings(recwarn)] == [True]
    assert "is kept" in sync(code=1)
    gateway.mode("up")
    sync_twice(job, server, capsys.readouterr().err)


def test_a_server_that_hangs(server, gateway, job, capsys):
    gateway.mode("up")
    job.go_on()
    wait_until(server.runs)
    gateway.mode("hung")
    job.go_on()
    job.end(hung=gateway)
    gateway.mode("up")
    said = capsys.readouterr().err
    assert "(no answer). They are" in said
    sync_twice(job, server, said)


def test_a_server_that_is_restarted_in_mid_run_gets_everything_by_itself(server, gateway, job, recwarn):
    gateway.mode("up")
    job.go_on()
    wait_until(server.runs)
    gateway.mode("dropping")
    job.go_on(60)
    wait_until(lambda: energy_warnings(recwarn))
    assert "still running" in sync()
    gateway.mode("up")
    wait_until(lambda: server.only_run().data.metrics.get("energy_step/invocations"))
    job.record = flush()
    job.check_whole(server)


def test_postgresql_that_is_stopped_in_mid_run(job, capsys):
    with postgresql() as database:
        mlflow.set_tracking_uri(database.uri)
        store = Store(database.uri)
        job.go_on()
        wait_until(store.runs)
        database.stop()
        job.go_on()
        job.end()
        database.start()
        sync_twice(job, store, capsys.readouterr().err)


@pytest.mark.parametrize("status", [429, 500, 503])
def test_the_cause_of_an_outage_is_one_line_and_never_the_page(gateway, job, recwarn, capsys, status):
    gateway.mode(status)
    job.go_on(1)
    job.end()
    last_line = capsys.readouterr().err.splitlines()[-1]
    for said in (*energy_warnings(recwarn), last_line, sync(code=1).strip()):
        assert (f"(HTTP {status})" in said, "\n" in said, "<" in said) == (True, False, False)


@pytest.mark.parametrize(("status", "cause"), [(401, "HTTP 401"), (404, "HTTP 404"), (200, "not in a valid JSON")])
def test_nor_is_a_login_page_shown(gateway, status, cause):
    gateway.mode(status)
    with pytest.raises(mlflow.MlflowException, match=PAGE[:6].decode()) as raised:
        mlflow.get_run("1")
    said = mlflow_store.cause(raised.value, gateway.uri)
    assert (cause in said, "<" in said) == (True, False)


def test_two_syncs_at_once_make_one_run(store, gateway, job, monkeypatch):
    job.go_on()
    job.end()
    (folder,), together, create_run = journal.folders(), threading.Barrier(2), mlflow.MlflowClient.create_run

    def slowly(*arguments):
        with pytest.raises(threading.BrokenBarrierError):  # the other must not have come this far too
            together.wait(0.5)
        return create_run(*arguments)

    monkeypatch.setattr(mlflow.MlflowClient, "create_run", slowly)
    with ThreadPoolExecutor(2) as pool:
        said = list(pool.map(syncing.sync, [folder] * 2, [store.uri] * 2))
    assert sorted("was sent meanwhile" in each for each in said) == [False, True]
    mlflow.set_tracking_uri(store.uri)  # where MLflow 3.1 looks for the files that the check reads
    job.check_whole(store)


@pytest.mark.parametrize(
    "uri", ["http://me:hunter2@{}", "http://me:Zk3/hunter2@{}", "postgresql+psycopg2://me:Zk3/ hunter2@{}/db"]
)
def test_a_journal_holds_no_credentials_and_sync_finds_them_again(gateway, job, monkeypatch, recwarn, capsys, uri):
    mlflow.set_tracking_uri(uri := uri.format(gateway.uri.removeprefix("http://")))
    monkeypatch.setenv("MLFLOW_TRACKING_TOKEN", "hunter2")
    used = []

    def fail(given):
        used.append(given)
        raise ValueError(f"{given} is wrong")

    monkeypatch.setattr(mlflow_store, "check_server", fail)
    job.go_on(1)
    job.end()
    (folder,) = journal.folders()
    said = capsys.readouterr().err + " ".join(energy_warnings(recwarn))
    assert [path for path in folder.iterdir() if b"hunter2" in path.read_bytes()] == []
    assert json.loads((folder / journal.HEADER).read_text())["address"]["uri"] == public_uri(uri)
    used.clear()
    assert "hunter2" not in said + sync(code=1)
    assert (folder.stat().st_mode & 0o077, set(used)) == (0, {uri})


@pytest.mark.parametrize(
    ("uri", "public"),
    [
        ("postgresql://me:p@ss@db/runs?password=x&sslmode=require", "postgresql://db/runs?sslmode=require"),
        ("postgresql+psycopg2://me:a/b?c#d@db:5432/runs", "postgresql+psycopg2://db:5432/runs"),
        ("mysql+pymysql://me:123/b@[::1]:3306/runs", "mysql+pymysql://[::1]:3306/runs"),
        ("postgresql://me:p@s/s@db/runs", "postgresql://..."),
        ("mssql+pyodbc:///?odbc_connect=PWD%3Dx", "mssql+pyodbc:///"),
        ("https://me:a/b@mlflow.example/x", "https://..."),
        ("https://me:secret@mlflow.example/me@team", "https://mlflow.example/me@team"),
        ("https://mlflow.example/?a=1&access_token=x", "https://mlflow.example/?a=1"),
        ("https://mlflow.example/?api-key=x&a=1&auth.token=y", "https://mlflow.example/?a=1"),
        ("sqlite:////data/R&D/me@lab/mlflow.db", "sqlite:////data/R&D/me@lab/mlflow.db"),
        ("databricks", "databricks"),
    ],
)
def test_secrets_are_left_out_of_a_uri(uri, public):
    assert public_uri(uri) == public
    assert without_secrets(f"Not found ({uri}).") == f"Not found ({public})."


def test_a_refused_store_keeps_its_journal_for_another_and_one_bad_journal_stops_no_other(store):
    mlflow.set_tracking_uri("no-such-store://runs")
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


def test_with_no_home_folder_the_journal_is_in_a_private_temporary_one(monkeypatch, tmp_path):
    def unknown_user(uid):
        raise KeyError(uid)

    monkeypatch.delenv("XDG_STATE_HOME")
    monkeypatch.delenv("HOME")
    monkeypatch.setattr("pwd.getpwuid", unknown_user)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    with pytest.warns(UserWarning, match="no home folder.*XDG_STATE_HOME"):
        folder = journal.home().parent
    assert (folder.parent, folder.stat().st_mode & 0o777) == (tmp_path, 0o700)
