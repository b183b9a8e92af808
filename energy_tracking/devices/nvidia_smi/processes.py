"""The processes on every GPU, from nvidia-smi."""

from __future__ import annotations

import threading
import time
from dataclasses import replace

from energy_tracking.devices import programs
from energy_tracking.devices.base import DeviceError, DeviceInfo
from energy_tracking.devices.cuda import same_pci_address
from energy_tracking.devices.nvidia_smi import tables
from energy_tracking.devices.processes import Process
from energy_tracking.devices.values import first, warn_unparsed, whole

PMON = ("nvidia-smi", "pmon", "-s", "um")
COMPUTE_APPS = (
    "nvidia-smi",
    "--query-compute-apps=gpu_uuid,gpu_bus_id,pid,used_gpu_memory,process_name",
    "--format=csv",
)
CYCLE_GAP_S = 0.4  # pmon prints its rows together, once a second
STALE_S = 4.0


class Listing:
    """One look, which all the GPUs share, as it takes a second."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._outputs: tuple[str, str] | None = None

    def on(self, index: int, gpu: DeviceInfo) -> list[Process] | None:
        with self._lock:
            pmon, apps = self._outputs = self._outputs or (_output(*PMON, "-c", "1"), _output(*COMPUTE_APPS))
        if "pid" not in pmon + apps:  # neither gave a header
            return None
        found = _monitored(tables.Pmon().rows(pmon), index)
        # pmon cuts names short, and some GPUs do not support it.
        for row in tables.Table().rows(apps):
            if _is_on(row, gpu) and (app := tables.compute_process(row)):
                known = found.get(app.pid, app)
                memory_bytes = first(app.memory_bytes, known.memory_bytes)
                found[app.pid] = replace(known, name=app.name or known.name, memory_bytes=memory_bytes)
        return list(found.values())


class Monitor:
    """A long-lived pmon."""

    def __init__(self) -> None:
        self.follower = programs.Follower(PMON, self._take, retries=0)  # some GPUs do not support it
        self._table = tables.Pmon()
        self._cycle: dict[tuple[str | None, ...], tables.Row] = {}
        self._heard_s = -STALE_S

    def on(self, index: int) -> list[Process] | None:
        self.follower.check()
        fresh = time.perf_counter() - self._heard_s < STALE_S
        return list(_monitored(list(self._cycle.values()), index).values()) if fresh else None

    def _take(self, line: str) -> None:
        if row := self._table.row(line):
            now_s = time.perf_counter()
            earlier = self._cycle if now_s - self._heard_s < CYCLE_GAP_S else {}
            self._cycle, self._heard_s = earlier | {(row.get("gpu"), row.get("pid")): row}, now_s


def _monitored(rows: list[tables.Row], index: int) -> dict[int, Process]:
    found = (tables.monitored_process(row) for row in rows if whole(row.get("gpu")) == index)
    return {process.pid: process for process in found if process}


def _is_on(row: tables.Row, gpu: DeviceInfo) -> bool:
    # By address where there is one, since a process in a MIG slice may be listed under the slice's UUID.
    if "gpu_bus_id" in row and gpu.pci_address:
        return same_pci_address(row["gpu_bus_id"], gpu.pci_address)
    return row.get("gpu_uuid") == gpu.uuid


def _output(*command: str) -> str:
    try:
        output = programs.run(command).text
    except DeviceError:
        return ""
    if output.strip() and "pid" not in output and "not supported" not in output.lower():
        warn_unparsed("nvidia-smi", output)
    return output
