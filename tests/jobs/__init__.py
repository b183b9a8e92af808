"""Jobs that the tests run as real processes, on the rig's boards, and what starts them."""

import contextlib
import importlib
import json
import multiprocessing
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path

import rig
from energy_tracking import cli
from energy_tracking.runs import session
from energy_tracking.runtime.clock import Clock
from virtual_clock import VirtualClock

HERE = Path(__file__).parent
TIMEOUT_S = 120

_for_life = contextlib.ExitStack()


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


def use_virtual_clock():
    """For the rest of this process, before it tracks anything. Each process has its own, so give each its own board."""
    session.clock = clock = VirtualClock()
    clock.time.value = max([clock.time.value, *(board.free_at() + 60 for board in rig.boards())])
    _for_life.enter_context(rig.on_clock(clock))


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def wait_until(condition):
    deadline_s = time.perf_counter() + TIMEOUT_S
    while not (found := condition()):
        assert time.perf_counter() < deadline_s
        time.sleep(0.02)
    return found


class Job:
    """A process, and all that it starts. A function is forked, which saves seconds of imports. Else it is Python's."""

    def __init__(self, *arguments, **variables):
        folders = (HERE.parents[1], HERE.parent, HERE.parent / "rig", os.environ.get("PYTHONPATH"))
        paths = os.pathsep.join(map(str, filter(None, folders)))
        environment = os.environ | {"PYTHONPATH": paths, "GLOO_SOCKET_IFNAME": "lo"}
        environment |= {name: str(value) for name, value in variables.items()}
        self._log = Path(f"job-{time.perf_counter_ns()}.log").absolute()
        with self._log.open("w") as log:
            if callable(arguments[0]):
                self.process = _Fork(arguments[0], arguments[1:], environment, log)
            else:
                command = [sys.executable, *map(str, arguments)]
                self.process = subprocess.Popen(
                    command, env=environment, stdout=log, stderr=log, start_new_session=True
                )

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
        self.process.kill()
        self.signal_all(signal.SIGKILL)
        self.process.wait()


class _Fork(multiprocessing.get_context("fork").Process):
    """With the methods of a Popen. It starts on the real clock, and with none of pytest's capturing."""

    def __init__(self, function, arguments, environment, log):
        super().__init__()
        self._job = function, arguments, environment, log
        self.start()

    def run(self):
        function, arguments, environment, log = self._job
        os.setsid()
        os.environ.update(environment)
        os.dup2(log.fileno(), 1), os.dup2(log.fileno(), 2)
        sys.stdout = sys.stderr = open(2, "w", buffering=1, closefd=False)  # noqa: SIM115
        importlib.reload(warnings).resetwarnings()
        rig.now, rig.sleep, session.clock = time.perf_counter, time.sleep, Clock()
        rig._library().rig_use_clock(None, None)
        function(*arguments)

    def poll(self):
        return self.exitcode

    def wait(self, timeout=TIMEOUT_S):
        deadline_s = time.perf_counter() + timeout
        while self.exitcode is None and time.perf_counter() < deadline_s:  # `join` would wait for its children too
            time.sleep(0.01)
        return self.exitcode

    def send_signal(self, number):
        os.kill(self.pid, number)


def command_line(*arguments, stdin=""):
    """Runs `energy-tracking` in a forked process, as `subprocess.run` would in a new one."""

    def run():
        for number, file in enumerate((given, printed)):
            os.dup2(file.fileno(), number)
        sys.stdout = open(1, "w", buffering=1, closefd=False)  # noqa: SIM115
        cli.main([str(argument) for argument in arguments], "energy-tracking")

    with tempfile.TemporaryFile("w+") as given, tempfile.TemporaryFile("w+") as printed:
        given.write(stdin), given.seek(0)
        job = Job(run)
        if (code := job.process.wait()) is None:
            job.kill()
        printed.seek(0)
        return subprocess.CompletedProcess(arguments, code, printed.read(), job.output)


def ranks(size, *arguments):
    """Started as Lightning's ddp starts them, which does not say that they share a node."""
    shared = {"WORLD_SIZE": size, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    return [Job(*arguments, RANK=rank, LOCAL_RANK=rank, **shared) for rank in range(size)]
