"""NVIDIA boards. Every NVML call is made here, and its errors become ours."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

import pynvml

from energy_tracking.devices.base import DeviceError, DeviceInfo, DeviceLostError
from energy_tracking.errors import warn_once

_POWER_THROTTLES = 0x4 | 0x80  # the power cap, and the power brake
_THERMAL_THROTTLES = 0x20 | 0x40  # by software, and by hardware
_LOST = (pynvml.NVML_ERROR_GPU_IS_LOST, pynvml.NVML_ERROR_RESET_REQUIRED)
_AMPERE = 7

_READINGS: dict[str, Callable[[Any], float]] = {
    "power_w": lambda handle: pynvml.nvmlDeviceGetPowerUsage(handle) / 1000,
    "temperature_c": lambda handle: pynvml.nvmlDeviceGetTemperature(handle, pynvml.NVML_TEMPERATURE_GPU),
    "graphics_clock_mhz": lambda handle: pynvml.nvmlDeviceGetClockInfo(handle, pynvml.NVML_CLOCK_GRAPHICS),
    "memory_clock_mhz": lambda handle: pynvml.nvmlDeviceGetClockInfo(handle, pynvml.NVML_CLOCK_MEM),
    "utilization_pct": lambda handle: pynvml.nvmlDeviceGetUtilizationRates(handle).gpu,
    "memory_used_bytes": lambda handle: pynvml.nvmlDeviceGetMemoryInfo(handle).used,
    "contexts": lambda handle: len(pynvml.nvmlDeviceGetComputeRunningProcesses(handle)),
    "power_throttled": lambda handle: bool(_throttles(handle) & _POWER_THROTTLES),
    "thermal_throttled": lambda handle: bool(_throttles(handle) & _THERMAL_THROTTLES),
}
_UNCHARTED = ("contexts", "power_throttled", "thermal_throttled")


class NvmlDevice:
    def __init__(self, handle: Any) -> None:
        self._handle = handle
        self.info = DeviceInfo(
            uuid=pynvml.nvmlDeviceGetUUID(handle),
            source="counter",
            name=_optional(lambda: pynvml.nvmlDeviceGetName(handle)),
            pci_address=_optional(lambda: pynvml.nvmlDeviceGetPciInfo(handle).busId),
            driver=_optional(pynvml.nvmlSystemGetDriverVersion),
            power_limit_w=_optional(lambda: pynvml.nvmlDeviceGetPowerManagementLimit(handle) / 1000),
            memory_bytes=_optional(lambda: pynvml.nvmlDeviceGetMemoryInfo(handle).total),
            mig=bool(_optional(lambda: pynvml.nvmlDeviceGetMigMode(handle)[0])),
            power_window_s=_optional(lambda: _power_window_s(handle)),
        )

    def energy_mj(self) -> float:
        try:
            return float(pynvml.nvmlDeviceGetTotalEnergyConsumption(self._handle))
        except pynvml.NVMLError as error:
            raise self._failure("energy counter", error) from error

    def power_w(self) -> float:
        try:
            return float(pynvml.nvmlDeviceGetPowerUsage(self._handle)) / 1000
        except pynvml.NVMLError as error:
            raise self._failure("power reading", error) from error

    def telemetry(self) -> dict[str, float]:
        readings, unsupported = {}, []
        for name, read in _READINGS.items():
            try:
                readings[name] = float(read(self._handle))
            except pynvml.NVMLError as error:
                if error.value == pynvml.NVML_ERROR_NOT_SUPPORTED and name not in _UNCHARTED:
                    unsupported.append(name)
        if unsupported:
            warn_once(
                f"{self.info.name} does not support reading {', '.join(unsupported)}, so the telemetry leaves that "
                "out. Energy comes from its counter and is not affected."
            )
        return readings

    def _failure(self, sensor: str, error: Any) -> DeviceError:
        kind = DeviceLostError if error.value in _LOST else DeviceError
        return kind(f"the {sensor} of {self.info.name} cannot be read ({error})")


def open_boards() -> list[NvmlDevice | None]:
    """Every board, in NVML's order. None stands for one that does not answer, so that it hides no other."""
    try:
        pynvml.nvmlInit()
        count = pynvml.nvmlDeviceGetCount()
    except pynvml.NVMLError as error:
        raise DeviceError(f"NVIDIA's driver is missing or did not start ({error})") from error
    return [_optional(lambda at=at: NvmlDevice(pynvml.nvmlDeviceGetHandleByIndex(at))) for at in range(count)]


def _throttles(handle: Any) -> int:
    return int(pynvml.nvmlDeviceGetCurrentClocksThrottleReasons(handle))


def _power_window_s(handle: Any) -> float | None:
    """NVIDIA documents a mean over a second from Ampere on, except for the A100's chip, whose capability is 8.0."""
    averages = pynvml.nvmlDeviceGetArchitecture(handle) > _AMPERE or (
        pynvml.nvmlDeviceGetCudaComputeCapability(handle) > (8, 0)
    )
    return 1.0 if averages else None


def _optional(read: Callable[..., Any]) -> Any:
    with contextlib.suppress(pynvml.NVMLError):
        return read()
    return None
