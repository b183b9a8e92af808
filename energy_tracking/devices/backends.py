"""Finds the machine's GPUs, each vendor's through the best back end that works."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent import futures
from dataclasses import dataclass, field
from typing import TypeVar

from energy_tracking.devices import nvml
from energy_tracking.devices.amd import library, sysfs, tools
from energy_tracking.devices.base import DeviceError
from energy_tracking.devices.gpu import Gpu
from energy_tracking.devices.nvidia_smi import boards as nvidia_smi

DRIVER_START_S = 15.0  # without persistence mode, NVIDIA's takes a second or so a board

_BACKENDS: Mapping[str, Mapping[str, Callable[[], Sequence[Gpu | None]]]] = {
    "NVIDIA": {"nvml": nvml.open_boards, "nvidia-smi": nvidia_smi.open_boards},
    "AMD": {
        "amdsmi": library.open_boards,
        "sysfs": sysfs.open_boards,
        "amd-smi": tools.open_amd_smi,
        "rocm-smi": tools.open_rocm_smi,
    },
}

_T = TypeVar("_T")


@dataclass
class Found:
    gpus: list[Gpu | None] = field(default_factory=list)  # NVIDIA's first; None is one of them that does not answer
    tried: dict[str, str] = field(default_factory=dict)  # why each back end before those gave nothing

    @property
    def causes(self) -> str:
        return "; ".join(f"{backend}: {cause}" for backend, cause in self.tried.items())


class Search:
    """Each vendor has a thread, so that a driver which hangs holds up neither the other nor the job."""

    def __init__(self, timeout_s: float) -> None:
        self._timeout_s, self._deadline_s = timeout_s, time.perf_counter() + timeout_s
        self._vendors = {vendor: in_background(_first_working, chain) for vendor, chain in _BACKENDS.items()}

    def found(self) -> Found:
        """What is there by the deadline, or by now if that has passed."""
        futures.wait(self._vendors.values(), max(0.0, self._deadline_s - time.perf_counter()))
        found = Found()
        for vendor, future in self._vendors.items():
            late = Found(tried={vendor: f"its driver did not answer in {self._timeout_s:g} s"})
            its_own = future.result() if future.done() else late
            found.gpus += its_own.gpus
            found.tried |= its_own.tried
        return found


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
    for backend, open_boards in chain.items():
        try:
            if boards := open_boards():
                return Found(list(boards), found.tried)
            found.tried[backend] = "it lists no GPU"
        except DeviceError as error:
            found.tried[backend] = str(error)
        except Exception as error:  # one back end's fault must not hide what the others find
            found.tried[backend] = f"it failed ({type(error).__name__}: {error})"
    return found
