"""Servers on loopback that a test can make fail."""

import contextlib
import glob
import http.client
import http.server
import os
import shutil
import subprocess
import sys
import tempfile
import threading
import urllib.request
from types import SimpleNamespace

import pytest

from jobs import Job, free_port, wait_until

PAGE = b"<html>\n<head><title>Sorry</title></head>\n" + b"<p>Try again later.</p>\n" * 200


@contextlib.contextmanager
def mlflow_server(backend_uri, artifacts):
    """Gives its URI."""
    arguments = ["-m", "mlflow", "server", "--backend-store-uri", backend_uri, "--artifacts-destination", artifacts]
    arguments += ["--workers", 1, "--host", "127.0.0.1", "--port", port := free_port()]
    path = os.path.dirname(sys.executable)  # with no docker on it, which the server would contact
    job = Job(*arguments, PATH=path, MLFLOW_SERVER_ENABLE_JOB_EXECUTION="false", MLFLOW_MODEL_CATALOG_URI="")

    def answers():
        assert job.process.poll() is None, job.output
        with contextlib.suppress(OSError), urllib.request.urlopen(f"http://127.0.0.1:{port}/health", timeout=1):
            return True

    try:
        wait_until(answers)
        yield f"http://127.0.0.1:{port}"
    finally:
        job.kill()


class Gateway(http.server.ThreadingHTTPServer):
    """Stands before a server, which would take seconds to restart. Until its first `mode`, it refuses connections."""

    def __init__(self, upstream=""):
        super().__init__(("127.0.0.1", 0), _Relay, bind_and_activate=False)
        self.server_bind()
        self.uri, self.upstream = f"http://127.0.0.1:{self.server_port}", upstream.removeprefix("http://")
        self.state, self.changed = None, threading.Condition()

    def mode(self, state):
        """One of "up", "hung" and "dropping", or the status of an error page."""
        if self.state is None:
            self.server_activate()
            threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()
        with self.changed:
            self.state = state
            self.changed.notify_all()

    def __exit__(self, *_):
        self.mode("dropping")
        self.shutdown()
        self.server_close()


class _Relay(http.server.BaseHTTPRequestHandler):
    def relay(self):
        gateway, body = self.server, self.rfile.read(int(self.headers.get("Content-Length", 0)))
        with gateway.changed:
            gateway.changed.wait_for(lambda: gateway.state != "hung")
        if (status := gateway.state) == "dropping":
            return
        content = PAGE
        if status == "up":
            with contextlib.closing(http.client.HTTPConnection(gateway.upstream)) as upstream:
                upstream.request(self.command, self.path, body, self.headers)
                status, content = (answer := upstream.getresponse()).status, answer.read()
        self.send_response_only(status)
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)

    do_GET = do_POST = do_PUT = relay


@contextlib.contextmanager
def postgresql():
    """Gives an empty database, with its `uri`, that can `stop` and `start`."""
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
        database = SimpleNamespace(
            uri=f"postgresql+psycopg2://tester@127.0.0.1:{port}/postgres",
            start=lambda: run("pg_ctl", "start", "--wait", "--log", f"{folder}/log", "--options", options),
            stop=lambda: run("pg_ctl", "stop", "--mode=fast"),
        )
        database.start()
        try:
            yield database
        finally:
            with contextlib.suppress(subprocess.CalledProcessError):  # it was stopped
                database.stop()
