"""Runs MLflow's server on loopback, as a viewer and nothing more."""

from __future__ import annotations

import contextlib
import http.client
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from typing import IO

import psutil

from energy_tracking.errors import InputError
from energy_tracking.export.uris import without_secrets

HOST = "127.0.0.1"
USUAL_PORT = 5000
START_S = 180.0
STOP_S = 5.0
LOG_TAIL = 1000


class Server:
    """An `mlflow server` on loopback, with the processes that it starts."""

    def __init__(self, store_uri: str, port: int, log: IO[bytes]) -> None:
        self.address, self._port, self._log = f"http://{HOST}:{port}", port, log
        self._family: list[psutil.Process] = []
        command = [sys.executable, "-m", "mlflow", "server", "--host", HOST, "--port", str(port), "--workers", "1"]
        self._process = psutil.Popen(
            command, env=_environment(store_uri), stdin=subprocess.DEVNULL, stdout=log, stderr=log
        )

    def await_start(self) -> None:
        deadline_s = time.monotonic() + START_S
        while not self._answers():
            if self._process.poll() is not None or time.monotonic() > deadline_s:
                raise self._failure("did not start")
            time.sleep(0.2)
        self._note_family()

    def wait(self) -> None:
        if self._process.wait():
            raise self._failure("has stopped")

    def stop(self) -> None:
        self._note_family()
        for process in self._family:
            with contextlib.suppress(psutil.Error):
                process.terminate()
        for process in psutil.wait_procs(self._family, STOP_S)[1]:
            with contextlib.suppress(psutil.Error):
                process.kill()

    def _note_family(self) -> None:
        """MLflow's command starts the real server as a child, which would outlive it."""
        with contextlib.suppress(psutil.Error):
            self._family = [self._process, *self._process.children(recursive=True)]

    def _answers(self) -> bool:
        try:
            with contextlib.closing(http.client.HTTPConnection(HOST, self._port, timeout=2)) as connection:
                connection.request("GET", "/health")
                return connection.getresponse().status == http.client.OK
        except (OSError, http.client.HTTPException):
            return False

    def _failure(self, what: str) -> InputError:
        self._log.seek(0)
        tail = self._log.read()[-LOG_TAIL:].decode(errors="replace")
        return InputError(without_secrets(f"MLflow's server {what}. Its output ends:\n{tail}"))


@contextlib.contextmanager
def serving(store_uri: str, port: int | None) -> Iterator[Server]:
    """Ctrl-C, SIGTERM and a closed terminal each end it quietly, and leave no process behind."""
    for name in ("SIGTERM", "SIGHUP"):
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), signal.default_int_handler)
    with tempfile.TemporaryFile() as log:
        server = Server(store_uri, _free_port(port), log)
        try:
            server.await_start()
            yield server
        except KeyboardInterrupt:
            raise SystemExit(0) from None
        finally:
            server.stop()


def _free_port(wanted: int | None) -> int:
    for port in (wanted,) if wanted else (USUAL_PORT, 0):
        with contextlib.suppress(OSError), socket.create_server((HOST, port)) as probe:
            return int(probe.getsockname()[1])
    raise InputError(f"Port {wanted} is taken, or not yours to use. Choose another, or leave --port out.")


def _environment(store_uri: str) -> dict[str, str]:
    # Left alone, the server asks Docker to remove old containers, starts job runners, and fetches a list of models.
    no_docker = [folder for folder in os.get_exec_path() if not shutil.which("docker", path=folder)]
    return os.environ | {
        "PATH": os.pathsep.join(no_docker),
        "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
        "MLFLOW_MODEL_CATALOG_URI": "",
        "MLFLOW_BACKEND_STORE_URI": store_uri,  # on the command line, every user could read its password
    }
