"""The GPUs that nvidia-smi lists. It has no energy field, so their energy comes from power samples."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence

from energy_tracking.devices import files, nvidia, programs
from energy_tracking.devices.base import DeviceError, DeviceInfo
from energy_tracking.devices.gpu import CHARTED, STATE, Gpu, Taken
from energy_tracking.devices.nvidia_smi import tables
from energy_tracking.devices.nvidia_smi.processes import Listing, Monitor
from energy_tracking.devices.processes import Process
from energy_tracking.devices.values import Readings

LOOP_S = 0.1  # as often as most GPUs' power reading moves
ROW_S = 0.025  # to read one GPU, by the timestamps of eight H100s
STALE_S = 2.0
MAX_GPUS = 256
_FOLLOWED = ("index", *CHARTED, *STATE, "throttle_reasons")


class _Tool:
    """What the GPUs share. However many they are, one child reads them all, and one more their processes."""

    def __init__(self, fields: Sequence[str], indices: Iterable[int]) -> None:
        followed = [field for field in _fields(_FOLLOWED) if field in fields]
        self.follower = programs.Follower([*_query(followed), "-lms", f"{1000 * LOOP_S:.0f}"], self._take, retries=3)
        self.latest = {index: programs.Latest[Readings]("nvidia-smi", STALE_S) for index in indices}
        self.listing, self.monitor = Listing(), Monitor()
        self._table = tables.Table()

    def _take(self, line: str) -> None:
        if row := self._table.row(line):
            readings = tables.gpu(row)
            if latest := self.latest.get(readings.get("index", 0 if len(self.latest) == 1 else -1)):
                latest.set(readings, ROW_S)


class SmiDevice(Gpu):
    """An NVIDIA GPU that is read through nvidia-smi."""

    vendor, backend = "NVIDIA", "nvidia-smi"

    def __init__(self, tool: _Tool, index: int, status: Readings) -> None:
        self._tool, self._index, self._status = tool, index, status
        averages = status.get("compute_capability", 0) > nvidia.LAST_INSTANT_CAPABILITY
        self.info = DeviceInfo(
            uuid=status.get("uuid") or files.stand_in_uuid(f"NVIDIA-{index}"),
            source="power_samples" if "power_w" in status else "none",
            name=status.get("name"),
            pci_address=status.get("pci_address"),
            driver=status.get("driver"),
            power_limit_w=status.get("power_limit_w"),
            memory_bytes=status.get("memory_total_bytes"),
            mig=status.get("mig", False),
            power_window_s=nvidia.AVERAGE_S if averages else None,
        )

    def start(self) -> None:
        self._tool.follower.start()
        self._tool.monitor.follower.start()
        self._tool.latest[self._index].wait()

    def stop(self) -> None:
        self._tool.follower.stop()
        self._tool.monitor.follower.stop()

    def status(self) -> Readings:
        return self._status

    def readings(self) -> Readings:
        return self._latest()[1] if self._tool.follower.started else self._status

    def relayed_power(self) -> tuple[Taken, float]:
        taken, readings = self._latest()
        return taken, self._known(readings.get("power_w"))

    def processes(self) -> list[Process] | None:
        tool = self._tool
        return tool.monitor.on(self._index) if tool.follower.started else tool.listing.on(self._index, self.info)

    def _latest(self) -> tuple[Taken, Readings]:
        self._tool.follower.check()
        return self._tool.latest[self._index].get()


def open_gpus() -> list[SmiDevice | None]:
    """In nvidia-smi's order. None stands for a lost GPU."""
    fields = _fields(tables.FIELDS)
    while True:  # one field that this driver does not know fails the whole query
        output = programs.run(_query(fields))
        refused = re.search(r'Field "([^"]+)" is not a valid field', output.text + output.complaint)
        if not refused or refused[1] not in fields:
            break
        fields.remove(refused[1])
    listed = list(filter(None, map(tables.gpu, tables.Table().rows(output.text))))
    by_index = {index: each for at, each in enumerate(listed) if (index := each.get("index", at)) < MAX_GPUS}
    if not by_index:
        raise DeviceError(output.complaint)
    tool, count = _Tool(fields, by_index), max(max(by_index) + 1, len(by_index) + output.text.count(tables.LOST))
    return [SmiDevice(tool, index, by_index[index]) if index in by_index else None for index in range(count)]


def _fields(readings: Iterable[str]) -> list[str]:
    return [field for name in readings for field in tables.FIELDS[name][1]]


def _query(fields: Sequence[str]) -> list[str]:
    return ["nvidia-smi", f"--query-gpu={','.join(fields)}", "--format=csv"]
