"""Servers on loopback that a test can stop, hang and start again."""

import contextlib
import glob
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import urllib.request

import pytest

from jobs import Job, free_port, wait_until


class MlflowServer:
    def __init__(self, backend_uri, artifacts):
        self.uri = f"http://127.0.0.1:{(port := free_port())}"
        self._arguments = ["-m", "mlflow", "server", "--backend-store-uri", backend_uri, "--workers", 1]
        self._arguments += ["--artifacts-destination", artifacts, "--host", "127.0.0.1", "--port", port]
        self._job = None

    def start(self):
        if self._job is None:
            path = os.path.dirname(sys.executable)  # with no docker on it, which the server would contact
            quiet = {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false", "MLFLOW_MODEL_CATALOG_URI": ""}
            self._job = Job(*self._arguments, PATH=path, **quiet)
        self._job.signal_all(signal.SIGCONT)
        wait_until(self._answers)

    def hang(self):
        self._job.signal_all(signal.SIGSTOP)

    def stop(self):
        if self._job:
            self._job.kill()
        self._job = None

    def _answers(self):
        assert self._job.process.poll() is None, self._job.output
        with contextlib.suppress(OSError), urllib.request.urlopen(f"{self.uri}/health", timeout=1):
            return True


@contextlib.contextmanager
def postgresql():
    """Gives the URI of an empty database."""
    initdb = shutil.which("initdb") or max(glob.glob("/usr/lib/postgresql/*/bin/initdb"), default=None)
    if initdb is None:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)("PostgreSQL needs .ci/install-postgresql")
    user = "nobody" if os.geteuid() == 0 else None  # it refuses to run as root
    with tempfile.TemporaryDirectory() as folder:
        if user:
            shutil.chown(folder, user)

        def run(program, *arguments):
            command = [os.path.join(os.path.dirname(initdb), program), "--pgdata", f"{folder}/data", *arguments]
            subprocess.run(command, user=user, cwd=folder, check=True, stdout=subprocess.DEVNULL)

        run("initdb", "--auth=trust", "--username=tester", "--encoding=UTF8", "--no-locale", "--no-sync")
        options = f"-h 127.0.0.1 -p {(port := free_port())} -k {folder} -F"
        run("pg_ctl", "start", "--wait", "--log", f"{folder}/log", "--options", options)
        try:
            yield f"postgresql+psycopg2://tester@127.0.0.1:{port}/postgres"
        finally:
            run("pg_ctl", "stop", "--mode=immediate")
