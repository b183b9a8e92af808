import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest
from click.testing import CliRunner

from energy_tracking.cli import main


class Unavailable(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.paths.append(self.path)
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.send_error(503)

    do_POST = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def failing_server(monkeypatch):
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_BACKOFF_FACTOR", "0")
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_BACKOFF_JITTER", "0")
    with HTTPServer(("127.0.0.1", 0), Unavailable) as server:
        server.paths = []
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize("command", ["audit a", "report a", "compare a b", "profile --import kernels.csv --run a"])
def test_a_failing_server_is_asked_three_times_and_then_named(failing_server, command):
    Path("kernels.csv").write_text("Total Time (ns),Instances,Name\n3000,2,gemm\n")
    uri = f"http://127.0.0.1:{failing_server.server_port}"
    done = CliRunner().invoke(main, [*command.split(), "--tracking-uri", uri], catch_exceptions=False)
    assert done.exit_code == 2
    assert uri in done.stderr
    assert failing_server.paths.count(failing_server.paths[-1]) == 3
