import os

os.environ |= {"MLFLOW_DISABLE_TELEMETRY": "true", "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
# glibc would give the fit's arrays back to the kernel, and fault them in again, at every iteration.
os.environ |= {"MALLOC_MMAP_THRESHOLD_": str(2**25), "MALLOC_TRIM_THRESHOLD_": str(2**27)}
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or every child process would compile the package again
os.environ["PYTHONPATH"] = f"{os.path.dirname(__file__)}/startup:{os.getenv('PYTHONPATH', '')}".rstrip(":")

import contextlib
import functools
import gc
import shutil
import signal
import sqlite3
import threading
from types import SimpleNamespace

import mlflow
import pytest
import sqlalchemy
from filelock import FileLock
from hypothesis import settings
from mlflow.store.db import utils as mlflow_database
from mlflow.store.tracking.sqlalchemy_store import SqlAlchemyStore
from mlflow.tracking._tracking_service.registry import TrackingStoreRegistry
from torch.nn.modules.module import register_module_forward_hook

import rig
from energy_tracking import autolog, errors
from energy_tracking.integrations import showing
from energy_tracking.record.provenance.environment import clock_zero_unix_s
from energy_tracking.report import drawing
from energy_tracking.runs import session
from jobs.servers import mlflow_server
from support import Store
from virtual_clock import VirtualClock

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=25)
settings.load_profile("seeded")
# To open a store, MLflow would load all its migration scripts anew.
mlflow_database._get_latest_schema_revision = functools.cache(mlflow_database._get_latest_schema_revision)


@sqlalchemy.event.listens_for(sqlalchemy.Engine, "connect")
def never_wait_for_the_disk(connection, _):
    """A store still outlives a process that is killed. Only a power cut could now harm it."""
    if isinstance(connection, sqlite3.Connection):
        connection.execute("PRAGMA synchronous = OFF")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Tests that share a server, a kernel or a browser go to one worker, so that it is started once.

    So do those that wait on the real clock. Side by side they would leave the cores idle.
    """
    for item in items:
        if shared := [name for name in ("demo", "shared_server", "ordinary", "tab") if name in item.fixturenames]:
            item.add_marker(pytest.mark.xdist_group(shared[0]))
        elif item.get_closest_marker("real_time") or "profilers_left" in item.fixturenames:
            item.add_marker(pytest.mark.xdist_group("waiting"))


@pytest.fixture
def clock(request):
    """The boards and the package run on a virtual one. `rig.sleep` and `rig.now` follow it too."""
    if request.node.get_closest_marker("real_time"):
        yield session.clock
        return
    with rig.on_clock(VirtualClock()) as virtual, pytest.MonkeyPatch.context() as patch:
        patch.setattr(session, "clock", virtual)
        yield virtual


@pytest.fixture
def loggers_on_clock(clock, monkeypatch):
    """MLflow and Lightning stamp the user's metrics by the clock that the boards run on."""

    def time_of_day_s():
        return clock_zero_unix_s() + clock.now()

    monkeypatch.setattr("mlflow.utils.time.time", SimpleNamespace(time=time_of_day_s))
    monkeypatch.setattr("lightning.pytorch.loggers.mlflow.time", time_of_day_s)


@pytest.fixture(autouse=True)
def fresh_process(tmp_path, monkeypatch, clock):
    """Each test starts as a new process would: no boards, no session, no run, and a folder of its own."""
    # Walking all that torch and MLflow hold would stop every thread for up to a second, in the midst of a tracked call.
    gc.collect()
    gc.freeze()
    gc.enable()
    rig.remove_boards()
    environment = dict(os.environ)
    for name in list(os.environ):
        if name.startswith(("ENERGY_TRACKING_", "CUDA_", "MLFLOW_TRACKING_", "MLFLOW_EXPERIMENT_", "MLFLOW_RUN_")):
            del os.environ[name]
    # This machine's own sensors stay out, and no test shares a journal.
    os.environ |= {"ENERGY_TRACKING_SYSFS": str(tmp_path / "no-sysfs"), "XDG_STATE_HOME": str(tmp_path / "state")}
    os.environ["ENERGY_TRACKING_REPORT"] = "0"  # it takes seconds to draw, so only its own tests do
    # A shell's background job ignores SIGINT, and so would the processes that a test interrupts.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(errors, "_warned", set())
    yield
    autolog(disable=True)
    session._stop()
    showing._held.clear()
    for thread in [] if isinstance(clock, VirtualClock) else threading.enumerate():
        if thread.name == "energy-sampler":
            thread.join(0.3)
    while drawing._ready:
        with drawing._ready.popitem()[1] as process:
            process.kill()
    while mlflow.active_run():
        mlflow.end_run()
    mlflow.set_tracking_uri(None)
    mlflow.tracking.fluent._active_experiment_id = None
    monkeypatch.undo()
    os.environ.clear()
    os.environ.update(environment)


@pytest.fixture
def as_a_reader(fresh_process, monkeypatch):
    """Runs an example on the simulated GPU. On the virtual clock, a layer takes time only if it says so."""
    monkeypatch.setenv("ENERGY_TRACKING_DEVICES", "simulated")
    monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
    # MLflow would take sqlite:///mlflow.db for the file that an earlier test opened by that name.
    TrackingStoreRegistry._get_store_with_resolved_uri.cache_clear()
    (
        getattr(SqlAlchemyStore, "_engine_map", None) or getattr(SqlAlchemyStore, "_db_uri_sql_alchemy_engine_map", {})
    ).clear()

    def take_time(layer, *_):
        rig.sleep(0.002 + 2e-8 * sum(weights.numel() for weights in layer.parameters(recurse=False)))

    with register_module_forward_hook(take_time):
        yield


@pytest.fixture
def board():
    """An A100 whose clocks fall at once, so that tests need not wait for it to settle."""
    return rig.add_board("a100", awake_w=0, awake_s=0)


@pytest.fixture
def cuda(board, monkeypatch):
    return rig.stand_in_for_cuda(patch=monkeypatch.setattr)


@pytest.fixture(scope="session")
def empty_database(tmp_path_factory):
    """Built by the first worker that needs it."""
    folder = tmp_path_factory.getbasetemp()
    folder = folder.parent if "PYTEST_XDIST_WORKER" in os.environ else folder
    with FileLock(folder / "empty.lock"), pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)  # where its artifacts will go
        if not (folder / "empty.db").exists():
            mlflow.MlflowClient(f"sqlite:///{folder}/empty.db").search_experiments()
    return folder / "empty.db"


@pytest.fixture
def store(tmp_path, empty_database):
    """A real SQLite store, at the place where MLflow looks by default."""
    shutil.copy(empty_database, tmp_path / "mlflow.db")
    uri = f"sqlite:///{tmp_path}/mlflow.db"
    if mlflow.get_tracking_uri().startswith("file:"):  # as in old versions
        os.environ["MLFLOW_TRACKING_URI"] = uri
    return Store(uri)


@pytest.fixture(scope="session")
def shared_server(tmp_path_factory, empty_database):
    folder = tmp_path_factory.mktemp("server")
    database = shutil.copy(empty_database, folder)
    with contextlib.ExitStack() as running:
        with pytest.MonkeyPatch.context() as patch:
            patch.chdir(folder)  # where its log will go
            uri = running.enter_context(mlflow_server(f"sqlite:///{database}", folder / "artifacts"))
        yield uri, database


@pytest.fixture
def server(shared_server, empty_database):
    """A real `mlflow server` on loopback, emptied for this test."""
    uri, database = shared_server
    with (
        contextlib.closing(sqlite3.connect(empty_database)) as empty,
        contextlib.closing(sqlite3.connect(database)) as used,
    ):
        empty.backup(used)
    return Store(uri)
