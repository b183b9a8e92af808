"""AMD GPUs through amd-smi or rocm-smi, the last resort. Neither can be followed as JSON, so they are run anew.

Their energy counters are not used: read so seldom, they could not be checked against power, and many are wrong.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Generic, TypeVar

from energy_tracking.devices import programs
from energy_tracking.devices.amd import documents
from energy_tracking.devices.amd.gpu import AmdGpu, Identity, arranged
from energy_tracking.devices.base import DeviceError
from energy_tracking.devices.gpu import Taken
from energy_tracking.devices.processes import Process
from energy_tracking.devices.values import Readings, warn_unparsed

READINGS_PAUSE_S, PROCESSES_PAUSE_S = 0.25, 2.0  # a run takes a few tenths of a second more
STALE_S = 5.0

AMD_SMI_READINGS = ("amd-smi", "metric", "--power", "--usage", "--temperature", "--clock", "--mem-usage", "--json")
ROCM_SMI_READINGS = ("rocm-smi", "--showpower", "--showtemp", "--showuse", "--showclocks", "--showmeminfo", "vram")
ROCM_SMI_STATUS = (
    *ROCM_SMI_READINGS,
    *("--showproductname", "--showid", "--showuniqueid", "--showbus", "--showdriverversion"),
    *("--showmaxpower", "--showmemuse", "--showfan"),
)

_NOTHING_TO_SHOW = ("WARNING", "ERROR")
_T = TypeVar("_T")


class _Polled(Generic[_T]):
    """Something for each GPU. It is read when asked for until `start`, and from then on in the background."""

    def __init__(self, tool: str, read: Callable[[], Mapping[int, _T]], pause_s: float) -> None:
        self.latest = programs.Latest[Mapping[int, _T]](tool, STALE_S + pause_s)
        self.repeater = programs.Repeater(self._poll, pause_s)
        self._read = read

    def get(self, index: int) -> _T | None:
        return (self.latest.get()[1] if self.repeater.started else self._read()).get(index)

    def _poll(self) -> None:
        started_s = time.perf_counter()
        self.latest.set(self._read(), time.perf_counter() - started_s)


class ToolDevice(AmdGpu):
    """An AMD GPU that is read through one of AMD's programs."""

    def __init__(
        self,
        tool: str,
        index: int,
        who: Identity,
        status: Readings,
        readings: _Polled[Readings],
        processes: _Polled[list[Process] | None],
    ) -> None:
        self.backend, self._index, self._found = tool, index, status
        self._polled_readings, self._polled_processes = readings, processes
        super().__init__(who, status, has_counter=False, place=index)

    def start(self) -> None:
        self._polled_readings.repeater.start()
        self._polled_processes.repeater.start()
        self._polled_readings.latest.wait()

    def stop(self) -> None:
        self._polled_readings.repeater.stop()
        self._polled_processes.repeater.stop()

    def relayed_power(self) -> tuple[Taken, float]:
        taken, readings = self._polled_readings.latest.get()
        return taken, self._known(readings.get(self._index, {}).get("power_w") or None)

    def processes(self) -> list[Process] | None:
        try:
            return self._polled_processes.get(self._index)
        except DeviceError:
            return None

    def _status(self) -> Readings:
        return self._found

    def _readings(self) -> Readings:
        polled = self._polled_readings
        return polled.get(self._index) or {} if polled.repeater.started else self._found


def open_amd_smi() -> list[AmdGpu]:
    def each(parse: Callable[[Any], _T], *command: str) -> dict[int, _T]:
        return {index: parse(gpu) for index, gpu in documents.amd_smi_gpus(_run(command)).items()}

    metrics = each(documents.amd_smi_readings, "amd-smi", "metric", "--json")
    try:
        statics = each(lambda gpu: gpu, "amd-smi", "static", "--json")
    except DeviceError:
        statics = {}  # which costs the names, and no readings
    readings = _Polled("amd-smi", lambda: each(documents.amd_smi_readings, *AMD_SMI_READINGS), READINGS_PAUSE_S)
    processes = _Polled(
        "amd-smi", lambda: each(documents.amd_smi_processes, "amd-smi", "process", "--json"), PROCESSES_PAUSE_S
    )
    gpus = []
    for index, metric in metrics.items():
        who, limits = documents.amd_smi_identity(statics.get(index)), documents.amd_smi_limits(statics.get(index))
        gpus.append(ToolDevice("amd-smi", index, who, limits | metric, readings, processes))
    return arranged(gpus)


def open_rocm_smi() -> list[AmdGpu]:
    def each(parse: Callable[[Any], _T], *command: str) -> dict[int, _T]:
        return {index: parse(card) for index, card in documents.rocm_smi_cards(_run([*command, "--json"])).items()}

    def on_the_only_gpu() -> Mapping[int, list[Process] | None]:
        return each(documents.rocm_smi_processes, "rocm-smi", "--showuse", "--showpids") if len(cards) == 1 else {}

    cards = each(lambda card: card, *ROCM_SMI_STATUS)
    readings = _Polled("rocm-smi", lambda: each(documents.rocm_smi_readings, *ROCM_SMI_READINGS), READINGS_PAUSE_S)
    processes = _Polled("rocm-smi", on_the_only_gpu, PROCESSES_PAUSE_S)
    gpus = []
    for index, card in cards.items():
        who, status = documents.rocm_smi_identity(card), documents.rocm_smi_readings(card)
        gpus.append(ToolDevice("rocm-smi", index, who, status, readings, processes))
    return arranged(gpus)


def _run(command: Sequence[str]) -> Any:
    output = programs.run(command)
    if (parsed := documents.document(output.text)) is None:
        if output.text.strip() and not output.text.lstrip().startswith(_NOTHING_TO_SHOW):
            warn_unparsed(command[0], output.text)
        raise DeviceError(output.complaint)
    return parsed
