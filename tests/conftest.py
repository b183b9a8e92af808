import os

os.environ |= {"MLFLOW_DISABLE_TELEMETRY": "true", "OMP_NUM_THREADS": "1"}

import contextlib
import gc
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
import urllib.request

import mlflow
import pytest
from hypothesis import settings

import rig
from energy_tracking import errors, session
from support import Store
from virtual_clock import VirtualClock

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=25)
settings.load_profile("seeded")


@pytest.fixture
def clock(request):
    """The boards and the package run on a virtual one. `rig.sleep` and `rig.now` follow it too."""
    if request.node.get_closest_marker("real_time"):
        yield session.clock
        return
    with rig.on_clock(VirtualClock()) as virtual, pytest.MonkeyPatch.context() as patch:
        patch.setattr(session, "clock", virtual)
        yield virtual


@pytest.fixture(autouse=True)
def fresh_process(tmp_path, monkeypatch, clock):
    """Each test starts as a new process would: no boards, no session, no run, and a folder of its own."""
    # Walking all that torch and MLflow hold would stop every thread for up to a second, in the midst of a tracked call.
    gc.collect()
    gc.freeze()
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
    session._stop()
    for thread in [] if isinstance(clock, VirtualClock) else threading.enumerate():
        if thread.name in ("energy-sampler", "energy-analyst"):
            thread.join(0.3)
    while mlflow.active_run():
        mlflow.end_run()
    mlflow.set_tracking_uri(None)
    mlflow.tracking.fluent._active_experiment_id = None
    monkeypatch.undo()
    os.environ.clear()
    os.environ.update(environment)


@pytest.fixture
def board():
    """An A100 whose clocks fall at once, so that tests need not wait for it to settle."""
    return rig.add_board("a100", awake_w=0, awake_s=0)


@pytest.fixture
def cuda(board, monkeypatch):
    return rig.stand_in_for_cuda(patch=monkeypatch.setattr)


@pytest.fixture(scope="session")
def empty_database(tmp_path_factory):
    folder = tmp_path_factory.mktemp("store")
    home = os.getcwd()
    os.chdir(folder)  # where its artifacts will go
    mlflow.MlflowClient(f"sqlite:///{folder}/empty.db").search_experiments()
    os.chdir(home)
    return folder / "empty.db"


@pytest.fixture
def store(tmp_path, empty_database):
    """A real SQLite store, at the place where MLflow looks by default."""
    shutil.copy(empty_database, tmp_path / "mlflow.db")
    return Store(f"sqlite:///{tmp_path}/mlflow.db")


@pytest.fixture
def server(store, tmp_path):
    """A real `mlflow server` on loopback."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    environment = os.environ | {
        "PATH": os.path.dirname(sys.executable),  # with no docker on it, which the server would contact
        "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
        "MLFLOW_MODEL_CATALOG_URI": "",
    }
    command = [sys.executable, "-m", "mlflow", "server", "--backend-store-uri", store.uri, "--workers", "1"]
    command += ["--host", "127.0.0.1", "--port", str(port)]
    with open(log := tmp_path / "server.log", "w") as output:
        process = subprocess.Popen(command, env=environment, stdout=output, stderr=output, start_new_session=True)
    try:
        for _ in range(400):
            with contextlib.suppress(OSError), urllib.request.urlopen(f"http://127.0.0.1:{port}/health", timeout=1):
                break
            assert process.poll() is None, log.read_text()
            time.sleep(0.2)
        yield Store(f"http://127.0.0.1:{port}")
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
