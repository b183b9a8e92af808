"""The only module that writes to a GPU. It sets power limits, and sees to it that each is put back.

Before a limit is changed, the one that was found is noted on disk, and a watchdog is started: this module, run as a
program. If the job dies with no chance to put the limit back, the watchdog does. If that dies too, `doctor` finds the
note.
"""

from __future__ import annotations

import contextlib
import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import psutil
import pynvml
from typing_extensions import override

from energy_tracking.devices import simulated
from energy_tracking.devices.base import DeviceError
from energy_tracking.errors import LimitError
from energy_tracking.runtime import process

WATCH_S = 0.05

_held: list[Limiter] = []


class Note(NamedTuple):
    """What a process leaves on disk as it changes a power limit, so that another can put the limit back."""

    uuid: str
    found_w: float
    pid: int
    started_s: float  # of that process, as its id may be given to another

    @property
    def path(self) -> Path:
        return process.state_folder() / "limits" / f"{self.uuid}.json"

    @property
    def is_orphaned(self) -> bool:
        with contextlib.suppress(psutil.NoSuchProcess):
            owner = psutil.Process(self.pid)
            return abs(owner.create_time() - self.started_s) > 2 or owner.status() == psutil.STATUS_ZOMBIE
        return True

    def write(self) -> None:
        """Store the note in one move, as the watchdog may read it at any moment."""
        self.path.parent.mkdir(parents=True, exist_ok=True)
        partial = self.path.with_suffix(".partial")
        partial.write_text(json.dumps(self._asdict()))
        partial.replace(self.path)

    def put_back(self) -> None:
        _set(self.uuid, self.found_w)
        self.path.unlink(missing_ok=True)


class Limiter:
    """One limit for some NVIDIA GPUs. It changes nothing until `set`. Whatever goes wrong is a DeviceError."""

    def __init__(self, uuids: Sequence[str]) -> None:
        put_all_back()  # what a Trainer call has left that failed, and told no callback
        earlier, us = {note.uuid: note for note in notes()}, psutil.Process()
        self._notes, self._is_noted = list[Note](), False
        self._left_w: dict[str, float] = {}  # each GPU's limit, as this process last saw it
        self.lowest_w, self.highest_w = 0.0, float("inf")
        for uuid in uuids:
            if uuid in earlier and not earlier[uuid].is_orphaned:
                raise DeviceError(f"process {earlier[uuid].pid} is already setting the GPU's limit")
            with _gpu(uuid) as handle:
                lowest_mw, highest_mw = pynvml.nvmlDeviceGetPowerManagementLimitConstraints(handle)
            found_w = self._left_w[uuid] = _get(uuid)
            self.lowest_w, self.highest_w = max(self.lowest_w, lowest_mw / 1000), min(self.highest_w, highest_mw / 1000)
            self._notes.append(
                Note(uuid, earlier[uuid].found_w if uuid in earlier else found_w, us.pid, us.create_time())
            )
        self.found_w = max(note.found_w for note in self._notes)

    def check(self, limit_w: float) -> None:
        if not self.lowest_w <= limit_w <= self.highest_w:
            raise LimitError(
                f"A power limit of {limit_w:g} W is outside the GPU's range. Give {self.lowest_w:g} to "
                f"{self.highest_w:g} W."
            )

    def try_permission(self) -> None:
        for note in self._notes:
            with _gpu(note.uuid) as handle:
                pynvml.nvmlDeviceSetPowerManagementLimit(handle, pynvml.nvmlDeviceGetPowerManagementLimit(handle))

    def set(self, limit_w: float | None, may_raise: bool = True) -> None:
        """None is the limit that each GPU had. A search must not take a GPU above that."""
        if not self._is_noted and limit_w is not None:
            self._note()
        if not self._is_noted:
            return
        self._notes = [self._revised(note) for note in self._notes]
        for note in self._notes:
            wanted_w = note.found_w if limit_w is None else limit_w
            _set(note.uuid, wanted_w if may_raise else min(wanted_w, note.found_w))
            self._left_w[note.uuid] = _get(note.uuid)

    def put_back(self) -> None:
        if self._is_noted:
            self._is_noted = False
            _held.remove(self)
            for note in self._notes:
                with contextlib.suppress(DeviceError):  # the note stays, for the watchdog and for `doctor`
                    self._revised(note).put_back()

    def _revised(self, note: Note) -> Note:
        """Take up a higher limit that another process has set since.

        What this one found was then the limit of a job that it could not see, which has now put back the GPU's own.
        """
        present_w = _get(note.uuid)
        if present_w == self._left_w[note.uuid] or present_w <= note.found_w:
            return note
        note = note._replace(found_w=present_w)
        with contextlib.suppress(OSError):  # only the watchdog would miss it
            note.write()
        return note

    def _note(self) -> None:
        try:
            for note in self._notes:
                note.write()
            subprocess.Popen(
                [sys.executable, "-m", __name__, str(os.getpid()), *self._left_w],
                cwd=Path(__file__).parents[2],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                start_new_session=True,  # so that a signal to the job's process group spares it
            )
        except OSError as error:
            raise DeviceError(f"the present limit cannot be noted ({error}). Set XDG_STATE_HOME") from error
        self._is_noted = True
        _held.append(self)


class SimulatedLimiter(Limiter):
    """The limit of the simulated GPU. It names no real GPU, and leaves no note, as it ends with its process."""

    def __init__(self, gpu: simulated.SimulatedDevice) -> None:
        put_all_back()
        self._gpu, self._notes = gpu, []
        self.lowest_w = simulated.LOWEST_LIMIT_W
        self.highest_w = self.found_w = simulated.HIGHEST_LIMIT_W
        _held.append(self)

    @override
    def set(self, limit_w: float | None, may_raise: bool = True) -> None:
        self._gpu.set_limit(limit_w or self.found_w)

    @override
    def put_back(self) -> None:
        if self in _held:
            _held.remove(self)
            self.set(None)


def notes() -> list[Note]:
    found = []
    for path in sorted((process.state_folder() / "limits").glob("*.json")):
        with contextlib.suppress(OSError, ValueError, TypeError):  # it may just have been put back
            found.append(Note(**json.loads(path.read_text())))
    return [note for note in found if note.started_s > psutil.boot_time()]  # a restart resets every limit


def left_by_killed_jobs() -> list[Note]:
    """Give the notes of this machine's GPUs whose jobs are gone. A cluster's nodes may all share one folder."""
    return [note for note in notes() if _is_here(note.uuid) and note.is_orphaned]


def has_default_limit(uuid: str) -> bool:
    with _gpu(uuid) as handle:
        default_mw = pynvml.nvmlDeviceGetPowerManagementDefaultLimit(handle)
        return bool(pynvml.nvmlDeviceGetPowerManagementLimit(handle) == default_mw)


def put_all_back() -> None:
    for limiter in list(_held):
        limiter.put_back()


def _is_here(uuid: str) -> bool:
    with contextlib.suppress(DeviceError), _gpu(uuid):
        return True
    return False


def _get(uuid: str) -> float:
    with _gpu(uuid) as handle:
        return float(pynvml.nvmlDeviceGetPowerManagementLimit(handle)) / 1000


def _set(uuid: str, limit_w: float) -> None:
    with _gpu(uuid) as handle:
        pynvml.nvmlDeviceSetPowerManagementLimit(handle, round(1000 * limit_w))


@contextlib.contextmanager
def _gpu(uuid: str) -> Iterator[Any]:
    try:
        pynvml.nvmlInit()
        yield pynvml.nvmlDeviceGetHandleByUUID(uuid)
    except pynvml.NVMLError as error:
        if error.value == pynvml.NVML_ERROR_NO_PERMISSION:
            raise DeviceError("that takes root, and in a container --cap-add=SYS_ADMIN too") from error
        raise DeviceError(f"the driver does not let {uuid} be limited ({error})") from error


def _watch(pid: int, uuids: Sequence[str]) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # a scheduler sends it to all of a job's processes
    while True:
        watched = [note for note in notes() if note.pid == pid and note.uuid in uuids]
        if not watched or watched[0].is_orphaned:
            break
        time.sleep(WATCH_S)
    for note in watched:
        with contextlib.suppress(DeviceError):  # one GPU that is lost must not keep the others limited
            note.put_back()


process.at_exit(put_all_back)
process.around_fork(after_in_child=_held.clear)

if __name__ == "__main__":
    _watch(int(sys.argv[1]), sys.argv[2:])
