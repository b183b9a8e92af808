"""Runs the vendors' programs: never through a shell, always with a timeout, and in the C locale."""

from __future__ import annotations

import os
import shutil
import subprocess
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

from energy_tracking.devices.base import DeviceError
from energy_tracking.devices.gpu import Taken

TIMEOUT_S = 10.0
SETTLED_S = 5.0  # a child that lasts so long was not refused
RESTART_PAUSE_S = 1.0

_T = TypeVar("_T")


class Output(NamedTuple):
    """What a vendor's program printed."""

    text: str
    complaint: str  # why the text may be of no use, as a clause


def run(command: Sequence[str]) -> Output:
    """The exit code decides nothing: these programs exit 0 with no driver, and otherwise with one GPU lost."""
    try:
        done = subprocess.run(command, capture_output=True, timeout=TIMEOUT_S, check=False, **_settings())
    except FileNotFoundError:
        raise DeviceError("it is not on PATH") from None
    except subprocess.TimeoutExpired:
        raise DeviceError(f"it did not answer in {TIMEOUT_S:g} s") from None
    except OSError as error:
        raise DeviceError(f"it did not start ({error})") from error
    said = " ".join((done.stderr.strip() or done.stdout).split())[:200]
    return Output(done.stdout, f"it exited with {done.returncode} and said {repr(said) if said else 'nothing'}")


class Latest(Generic[_T]):
    """A slow source's last value, which the sampler can have at once."""

    def __init__(self, source: str, stale_s: float) -> None:
        self._source, self._stale_s = source, stale_s
        self._held: tuple[Taken, _T] | None = None
        self._came = threading.Event()

    def set(self, value: _T, took_s: float) -> None:
        self._held = Taken(time.perf_counter() - took_s / 2, took_s), value
        self._came.set()

    def get(self) -> tuple[Taken, _T]:
        if self._held is None or time.perf_counter() - self._held[0].time_s > self._stale_s:
            raise DeviceError(f"{self._source} has given no reading in the last {self._stale_s:g} s")
        return self._held

    def wait(self) -> None:
        """For the first value."""
        self._came.wait(TIMEOUT_S)


class Repeater:
    """Calls a function again and again on a thread of its own, from the first `start` until `stop`."""

    def __init__(self, turn: Callable[[], None], pause_s: float) -> None:
        self._turn, self._pause_s = turn, pause_s
        self._stopped = threading.Event()
        self.started = False

    def start(self) -> None:
        if not self.started:
            self.started = True
            threading.Thread(target=self._repeat, name="energy-program", daemon=True).start()

    def stop(self) -> None:
        self._stopped.set()

    def _repeat(self) -> None:
        while not self._stopped.is_set():
            try:
                self._turn()
            except DeviceError:
                self._stopped.wait(RESTART_PAUSE_S)  # meanwhile its readings go stale, which says what there is to say
            self._stopped.wait(self._pause_s)


class Follower(Repeater):
    """Hands on each line of one long-lived child. One that ends, or falls silent, is started again."""

    def __init__(self, command: Sequence[str], take: Callable[[str], None], retries: int) -> None:
        """`retries` is how many times in a row it may end at once."""
        super().__init__(self._follow, RESTART_PAUSE_S)
        # A program holds back its output to a pipe until there are kilobytes of it.
        self._command = ["stdbuf", "-oL", *command] if shutil.which("stdbuf") else list(command)
        self._take, self._retries = take, retries
        self._child: subprocess.Popen[str] | None = None
        self._heard_s = 0.0
        self._failures = 0

    def stop(self) -> None:
        super().stop()
        if child := self._child:
            child.kill()

    def check(self) -> None:
        """The timeout. Whoever reads the values calls it, as the thread that follows the child is blocked."""
        if (child := self._child) and time.perf_counter() - self._heard_s > TIMEOUT_S:
            child.kill()

    def _follow(self) -> None:
        self._heard_s = started_s = time.perf_counter()
        try:
            child = subprocess.Popen(self._command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, **_settings())
        except OSError as error:
            raise DeviceError(str(error)) from error
        with child:
            self._child = child
            if self._stopped.is_set():
                child.kill()
            for line in child.stdout or ():
                self._heard_s = time.perf_counter()
                self._take(line)
        self._failures = 0 if time.perf_counter() - started_s > SETTLED_S else self._failures + 1
        if self._failures > self._retries:
            self.stop()


def _settings() -> dict[str, Any]:
    return {
        "env": os.environ | {"LC_ALL": "C", "LANG": "C"},
        "stdin": subprocess.DEVNULL,
        "encoding": "utf-8",
        "errors": "replace",
        "start_new_session": True,  # Ctrl-C is for the job, whose last readings are still wanted
    }
