"""Finds the machine's GPUs, each vendor's through the best back end that works."""

from __future__ import annotations

import math
import socket
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent import futures
from dataclasses import dataclass, field, replace
from typing import TypeVar

from energy_tracking.devices import nvml
from energy_tracking.devices.amd import library, sysfs, tools
from energy_tracking.devices.base import DeviceError
from energy_tracking.devices.gpu import Gpu
from energy_tracking.devices.nvidia_smi import gpus as nvidia_smi

DRIVER_START_S = 15.0  # without persistence mode, NVIDIA's takes a second or so a GPU
RETRY_S, MAX_RETRY_S = 5.0, 300.0  # the pause between searches doubles from the one to the other
MAX_HUNG = 3  # searches of one vendor's driver, each of which keeps its thread

_BACKENDS: Mapping[str, Mapping[str, Callable[[], Sequence[Gpu | None]]]] = {
    "NVIDIA": {"nvml": nvml.open_gpus, "nvidia-smi": nvidia_smi.open_gpus},
    "AMD": {
        "amdsmi": library.open_gpus,
        "sysfs": sysfs.open_gpus,
        "amd-smi": tools.open_amd_smi,
        "rocm-smi": tools.open_rocm_smi,
    },
}

_T = TypeVar("_T")


@dataclass
class Found:
    """The GPUs that a search found, and why each other back end gave none."""

    gpus: list[Gpu | None] = field(default_factory=list)  # NVIDIA's first; None is one of them that does not answer
    tried: dict[str, str] = field(default_factory=dict)  # why each back end before those gave nothing

    @property
    def causes(self) -> str:
        return "; ".join(f"{backend}: {cause}" for backend, cause in self.tried.items())


class Search:
    """Each vendor has a thread, so that a driver which hangs holds up neither the other nor the job."""

    def __init__(self, timeout_s: float, now: Callable[[], float] = time.perf_counter) -> None:
        self._now, self._deadline_s = now, time.perf_counter() + timeout_s
        self._found = {
            vendor: Found(tried={vendor: f"its driver did not answer in {timeout_s:g} s"}) for vendor in _BACKENDS
        }
        self._pending = {in_background(_first_working, chain): vendor for vendor, chain in _BACKENDS.items()}
        self._pause_s = RETRY_S
        self._retry_s = now() + RETRY_S

    def found(self) -> Found:
        """What is there. Only the first call waits, until the deadline.

        While GPUs are missing, a call now and then starts another search, and a later call has its result. A GPU
        that has been given once stays the same object.
        """
        futures.wait(self._pending, max(0.0, self._deadline_s - time.perf_counter()))
        self._deadline_s = -math.inf
        for future in [future for future in self._pending if future.done()]:
            vendor = self._pending.pop(future)
            self._found[vendor] = _updated(self._found[vendor], future.result())
        found = Found()
        for its_own in self._found.values():
            found.gpus += its_own.gpus
            found.tried |= its_own.tried
        for index, gpu in enumerate(found.gpus):
            if gpu and gpu.info.index != index:
                gpu.info = replace(gpu.info, index=index, host=socket.gethostname().partition(".")[0])
        if self._now() >= self._retry_s:
            self._retry([vendor for vendor, its_own in self._found.items() if None in its_own.gpus or not found.gpus])
        return found

    def _retry(self, vendors: Sequence[str]) -> None:
        self._pause_s = min(2 * self._pause_s, MAX_RETRY_S)
        self._retry_s = self._now() + self._pause_s
        for vendor in vendors:
            if list(self._pending.values()).count(vendor) < MAX_HUNG:
                # Importing amdsmi again would swallow what the job prints meanwhile, and sysfs shows the same GPUs.
                chain = {backend: opener for backend, opener in _BACKENDS[vendor].items() if backend != "amdsmi"}
                self._pending[in_background(_first_working, chain)] = vendor


def discover() -> Found:
    return Search(DRIVER_START_S).found()


def in_background(function: Callable[..., _T], *arguments: object) -> futures.Future[_T]:
    """Not in a pool, for whose threads the interpreter would wait at exit if a driver hung."""
    future: futures.Future[_T] = futures.Future()

    def call() -> None:
        try:
            future.set_result(function(*arguments))
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=call, name="energy-driver", daemon=True).start()
    return future


def _first_working(chain: Mapping[str, Callable[[], Sequence[Gpu | None]]]) -> Found:
    found = Found()
    for backend, open_gpus in chain.items():
        try:
            if gpus := open_gpus():
                return Found(list(gpus), found.tried)
            found.tried[backend] = "it lists no GPU"
        except DeviceError as error:
            found.tried[backend] = str(error)
        except Exception as error:  # one back end's fault must not hide what the others find
            found.tried[backend] = f"it failed ({type(error).__name__}: {error})"
    return found


def _updated(old: Found, new: Found) -> Found:
    known = {gpu.info.uuid: gpu for gpu in old.gpus if gpu}
    if not known.keys() <= {gpu.info.uuid for gpu in new.gpus if gpu}:
        return old
    return Found([gpu and known.get(gpu.info.uuid, gpu) for gpu in new.gpus], new.tried)
