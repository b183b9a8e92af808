"""Scripts that the tests run as real processes, on the rig's boards, and what starts them."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import rig

HERE = Path(__file__).parent
TIMEOUT_S = 300


def note(kind, value):
    """From a job to its test."""
    with open(f"{kind}.jsonl", "a") as file:
        file.write(json.dumps(value) + "\n")


def notes(kind):
    path = Path(f"{kind}.jsonl")
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


def true_total_j(kind="worked"):
    """Of notes (board, start, end): each board's energy from its first start to its last end."""
    return sum(
        board.joules(min(start for _, start, _ in own), max(end for *_, end in own)).total
        for board in rig.boards()
        if (own := [each for each in notes(kind) if each[0] == board.index])
    )


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def wait_until(condition):
    deadline_s = time.perf_counter() + TIMEOUT_S
    while not (found := condition()):
        assert time.perf_counter() < deadline_s
        time.sleep(0.1)
    return found


class Job:
    """A process, and all that it starts."""

    def __init__(self, *arguments, **variables):
        paths = os.pathsep.join(map(str, (HERE.parents[1], HERE.parent, HERE.parent / "rig")))
        environment = os.environ | {"PYTHONPATH": paths, "GLOO_SOCKET_IFNAME": "lo"}
        environment |= {name: str(value) for name, value in variables.items()}
        self._log = Path(f"job-{time.perf_counter_ns()}.log").absolute()
        with self._log.open("w") as log:
            command = [sys.executable, *map(str, arguments)]
            self.process = subprocess.Popen(command, env=environment, stdout=log, stderr=log, start_new_session=True)

    @property
    def output(self):
        return self._log.read_text()

    def ends_with(self, code):
        try:
            assert self.process.wait(TIMEOUT_S) == code, self.output
        finally:
            self.kill()
        return self.output

    def signal_all(self, number):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, number)

    def kill(self):
        self.signal_all(signal.SIGKILL)
        self.process.wait()


def ranks(size, *arguments):
    """Started as a cluster's scheduler would start them, each with no parent among them."""
    shared = {"WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    return [Job(*arguments, RANK=rank, LOCAL_RANK=rank, **shared) for rank in range(size)]
