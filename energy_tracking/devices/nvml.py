"""NVIDIA GPUs. Every NVML call is made here, and its errors become ours."""

from __future__ import annotations

import contextlib
import math
import time
from collections.abc import Callable, Mapping
from typing import Any

import pynvml

from energy_tracking.devices import nvidia
from energy_tracking.devices.base import DeviceError, DeviceInfo
from energy_tracking.devices.gpu import CHARTED, Gpu
from energy_tracking.devices.processes import Process, name_of
from energy_tracking.devices.values import Readings
from energy_tracking.errors import warn_once

_AMPERE, _HOPPER = 7, 9
_RESTING_SHARE = (
    0.85  # of the highest clock. The plateaus on record are above 90% of it, and the rest after them under 82%
)
_MODULE_SCOPE = 1
_PROCESS_SAMPLES_S = 2.0  # how far back a process's utilisation may be from
_MPS_SERVER_MAX_BYTES = 64 * 2**20  # it holds about 30 MiB, and a CUDA context holds hundreds
_REOPEN_S = 5.0  # between tries to get a working handle
_LASTING = (pynvml.NVML_ERROR_NOT_SUPPORTED, pynvml.NVML_ERROR_NO_PERMISSION)  # no new handle mends these
# What newer bindings raise, in place of an NVMLError, for a list of processes that the driver lacks.
_MISMATCH = getattr(pynvml, "NVMLLibraryMismatchError", pynvml.NVMLError)

_Calls = Mapping[str, Callable[[Any], Any]]


def _ecc(kind: int, counter: int) -> Callable[[Any], Any]:
    return lambda handle: pynvml.nvmlDeviceGetTotalEccErrors(handle, kind, counter)


def _pcie_throughput(direction: int) -> Callable[[Any], Any]:
    return lambda handle: 1024 * pynvml.nvmlDeviceGetPcieThroughput(handle, direction)  # it blocks for 20 ms


def _gpu_power_w(handle: Any) -> float:
    return float(pynvml.nvmlDeviceGetPowerUsage(handle)) / 1000


def _module_power_w(handle: Any) -> float:
    """Of a superchip such as the GH200, with its CPU and all its memory. Any other GPU refuses."""
    (field,) = pynvml.nvmlDeviceGetFieldValues(handle, [(pynvml.NVML_FI_DEV_POWER_AVERAGE, _MODULE_SCOPE)])
    if field.nvmlReturn != pynvml.NVML_SUCCESS:
        raise pynvml.NVMLError(field.nvmlReturn)
    return float(field.value.uiVal) / 1000


def _power_limit_w(handle: Any) -> float:
    """The enforced one, which a laptop's firmware or a server's controller may hold below the one that is set."""
    try:
        return float(pynvml.nvmlDeviceGetEnforcedPowerLimit(handle)) / 1000
    except pynvml.NVMLError:
        return float(pynvml.nvmlDeviceGetPowerManagementLimit(handle)) / 1000


def _current_or_older(current: str, older: str, *arguments: Any) -> int:
    """Make NVML's current call. Older bindings and drivers have only the one that CUDA 14 is to remove."""
    if hasattr(pynvml, current):
        try:
            return int(getattr(pynvml, current)(*arguments))
        except pynvml.NVMLError as error:
            if error.value != pynvml.NVML_ERROR_FUNCTION_NOT_FOUND or not hasattr(pynvml, older):
                raise
    return int(getattr(pynvml, older)(*arguments))


def _temperature_c(handle: Any) -> int:
    calls = "nvmlDeviceGetTemperatureV", "nvmlDeviceGetTemperature"
    return _current_or_older(*calls, handle, pynvml.NVML_TEMPERATURE_GPU)


def _clock_reasons(handle: Any) -> int:
    calls = "nvmlDeviceGetCurrentClocksEventReasons", "nvmlDeviceGetCurrentClocksThrottleReasons"
    return _current_or_older(*calls, handle)


def _pstate(handle: Any) -> int:
    if (pstate := int(pynvml.nvmlDeviceGetPerformanceState(handle))) == pynvml.NVML_PSTATE_UNKNOWN:
        raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)
    return pstate


_READINGS: _Calls = {
    "temperature_c": _temperature_c,
    "graphics_clock_mhz": lambda handle: pynvml.nvmlDeviceGetClockInfo(handle, pynvml.NVML_CLOCK_GRAPHICS),
    "memory_clock_mhz": lambda handle: pynvml.nvmlDeviceGetClockInfo(handle, pynvml.NVML_CLOCK_MEM),
    "utilization_pct": lambda handle: pynvml.nvmlDeviceGetUtilizationRates(handle).gpu,
    "memory_used_bytes": lambda handle: _memory(handle).used,
    "pstate": _pstate,
    "power_limit_w": _power_limit_w,
    "throttle_reasons": lambda handle: nvidia.throttle_reasons(_clock_reasons(handle)),
}
_STATUS: _Calls = {
    **_READINGS,
    "memory_controller_pct": lambda handle: pynvml.nvmlDeviceGetUtilizationRates(handle).memory,
    "memory_free_bytes": lambda handle: _memory(handle).free,
    "fan_pct": lambda handle: pynvml.nvmlDeviceGetFanSpeed(handle),
    "sm_clock_mhz": lambda handle: pynvml.nvmlDeviceGetClockInfo(handle, pynvml.NVML_CLOCK_SM),
    "pcie_generation": lambda handle: pynvml.nvmlDeviceGetCurrPcieLinkGeneration(handle),
    "pcie_max_generation": lambda handle: pynvml.nvmlDeviceGetMaxPcieLinkGeneration(handle),
    "pcie_width": lambda handle: pynvml.nvmlDeviceGetCurrPcieLinkWidth(handle),
    "pcie_max_width": lambda handle: pynvml.nvmlDeviceGetMaxPcieLinkWidth(handle),
    "pcie_sent_bytes_per_s": _pcie_throughput(pynvml.NVML_PCIE_UTIL_TX_BYTES),
    "pcie_received_bytes_per_s": _pcie_throughput(pynvml.NVML_PCIE_UTIL_RX_BYTES),
    "ecc_volatile_corrected": _ecc(pynvml.NVML_MEMORY_ERROR_TYPE_CORRECTED, pynvml.NVML_VOLATILE_ECC),
    "ecc_volatile_uncorrected": _ecc(pynvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED, pynvml.NVML_VOLATILE_ECC),
    "ecc_aggregate_corrected": _ecc(pynvml.NVML_MEMORY_ERROR_TYPE_CORRECTED, pynvml.NVML_AGGREGATE_ECC),
    "ecc_aggregate_uncorrected": _ecc(pynvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED, pynvml.NVML_AGGREGATE_ECC),
    "mig": lambda handle: bool(pynvml.nvmlDeviceGetMigMode(handle)[0]),
}


class NvmlDevice(Gpu):
    """One NVIDIA GPU, read through NVML."""

    vendor, backend = "NVIDIA", "nvml"

    def __init__(self, handle: Any) -> None:
        self._handle, self._reopen_s = handle, 0.0
        is_on_module = bool(_optional(lambda: _module_power_w(handle)))
        # A GH200 has its module to itself. Its counter covers all that, so the power reading that checks it must too.
        covers_module = is_on_module and _optional(lambda: pynvml.nvmlDeviceGetArchitecture(handle)) == _HOPPER
        # A GB200's module has two GPUs, and either's counter may hold both. Only its power reading is surely its own.
        self._has_own_counter = covers_module or not is_on_module
        self._power_w = _module_power_w if covers_module else _gpu_power_w
        self.info = DeviceInfo(
            uuid=pynvml.nvmlDeviceGetUUID(handle),
            source="counter",
            name=_optional(lambda: pynvml.nvmlDeviceGetName(handle)),
            pci_address=_optional(lambda: pynvml.nvmlDeviceGetPciInfo(handle).busId),
            driver=_optional(pynvml.nvmlSystemGetDriverVersion),
            power_limit_w=_optional(lambda: _power_limit_w(handle)),
            memory_bytes=_optional(lambda: _memory(handle).total),
            mig=bool(_optional(lambda: pynvml.nvmlDeviceGetMigMode(handle)[0])),
            power_window_s=_optional(lambda: _power_window_s(handle)),
            caveat="includes_module" if covers_module else None,
        )
        self.resting_mhz = _optional(lambda: _resting_mhz(handle)) or 0.0

    def energy_mj(self) -> float:
        if not self._has_own_counter:
            raise DeviceError(f"the energy counter of {self.info} may cover another GPU on its module")
        return self._sense("energy counter", pynvml.nvmlDeviceGetTotalEnergyConsumption)

    def power_w(self) -> float:
        return self._sense("power reading", self._power_w)

    def readings(self) -> Readings:
        readings, unsupported = self._read(_READINGS)
        if missed := [name for name in unsupported if name in CHARTED]:
            warn_once(
                f"{self.info.shown_name} does not support reading {', '.join(missed)}, "
                "so the telemetry leaves that out."
            )
        return readings

    def status(self) -> Readings:
        return self._read(_STATUS)[0]

    def processes(self) -> list[Process] | None:
        if (compute := _optional(lambda: pynvml.nvmlDeviceGetComputeRunningProcesses(self._handle))) is None:
            return None
        clients = _optional(lambda: pynvml.nvmlDeviceGetMPSComputeRunningProcesses(self._handle)) or []
        client_pids = {each.pid for each in clients}
        if clients:  # the server only carries their work, and is no program beside them
            compute = [*clients, *(each for each in compute if not (each.pid in client_pids or _is_mps_server(each)))]
        graphics = _optional(lambda: pynvml.nvmlDeviceGetGraphicsRunningProcesses(self._handle)) or []
        compute_pids, graphics_pids = {each.pid for each in compute}, {each.pid for each in graphics}
        # Not a dict by id: in some containers every process has the same one.
        listed = [*compute, *(each for each in graphics if each.pid not in compute_pids)]
        samples = self._process_samples() if listed else {}
        return [
            Process(
                each.pid,
                type=nvidia.process_type(each.pid in compute_pids, each.pid in graphics_pids),
                memory_bytes=each.usedGpuMemory,
                sm_pct=samples[each.pid].smUtil if each.pid in samples else None,
                memory_controller_pct=samples[each.pid].memUtil if each.pid in samples else None,
                is_mps_client=each.pid in client_pids,
            )
            for each in listed
        ]

    def _process_samples(self) -> dict[int, Any]:
        """Each one's latest. A process that has been idle has none."""
        since_us = int(1e6 * (time.time() - _PROCESS_SAMPLES_S))
        samples = _optional(lambda: pynvml.nvmlDeviceGetProcessUtilization(self._handle, since_us)) or []
        return {sample.pid: sample for sample in sorted(samples, key=lambda sample: sample.timeStamp)}

    def _read(self, calls: _Calls) -> tuple[Readings, list[str]]:
        readings, unsupported = {}, []
        for name, read in {"power_w": self._power_w, **calls}.items():
            try:
                readings[name] = read(self._handle)
            except pynvml.NVMLError as error:
                if error.value == pynvml.NVML_ERROR_NOT_SUPPORTED:
                    unsupported.append(name)
        return readings, unsupported

    def _sense(self, sensor: str, read: Callable[[Any], float]) -> float:
        try:
            return float(read(self._handle))
        except pynvml.NVMLError as error:
            if error.value not in _LASTING and time.monotonic() >= self._reopen_s:
                self._reopen()
            raise DeviceError(f"the {sensor} of {self.info} cannot be read ({error})") from error

    def _reopen(self) -> None:
        """For the next read: the GPU may have been reset, or another library may have shut NVML down."""
        with contextlib.suppress(pynvml.NVMLError):
            pynvml.nvmlInit()  # with no shutdown first, which would take the other GPUs' handles with it
            self._handle = pynvml.nvmlDeviceGetHandleByUUID(self.info.uuid)
        self._reopen_s = time.monotonic() + _REOPEN_S


def open_gpus() -> list[NvmlDevice | None]:
    """Every GPU, in NVML's order. None stands for one that does not answer, so that it hides no other."""
    try:
        pynvml.nvmlInit()
        count = pynvml.nvmlDeviceGetCount()
    except pynvml.NVMLError as error:
        raise DeviceError(f"NVIDIA's driver is missing or did not start ({error})") from error
    return [_optional(lambda at=at: NvmlDevice(pynvml.nvmlDeviceGetHandleByIndex(at))) for at in range(count)]


def _is_mps_server(process: Any) -> bool:
    """Tell it by its name, or else by its size, since a container shows no other process's name."""
    if (name_of(process.pid) or "").startswith("nvidia-cuda-mps"):
        return True
    return process.usedGpuMemory is not None and process.usedGpuMemory < _MPS_SERVER_MAX_BYTES


def _memory(handle: Any) -> Any:
    """The second version does not count what the driver reserves as used, and so agrees with nvidia-smi."""
    try:
        return pynvml.nvmlDeviceGetMemoryInfo(handle, version=pynvml.nvmlMemory_v2)
    except pynvml.NVMLError:
        return pynvml.nvmlDeviceGetMemoryInfo(handle)


def _power_window_s(handle: Any) -> float | None:
    major, minor = pynvml.nvmlDeviceGetCudaComputeCapability(handle)
    averages = major + minor / 10 > nvidia.LAST_INSTANT_CAPABILITY or pynvml.nvmlDeviceGetArchitecture(handle) > _AMPERE
    return nvidia.AVERAGE_S if averages else None


def _resting_mhz(handle: Any) -> float:
    if pynvml.nvmlDeviceGetArchitecture(handle) == _HOPPER:  # it rests at its highest clock, and has no plateau
        return math.inf
    return _RESTING_SHARE * float(pynvml.nvmlDeviceGetMaxClockInfo(handle, pynvml.NVML_CLOCK_GRAPHICS))


def _optional(read: Callable[..., Any]) -> Any:
    with contextlib.suppress(pynvml.NVMLError, _MISMATCH, UnicodeDecodeError):  # some drivers under WSL garble the name
        return read()
    return None
