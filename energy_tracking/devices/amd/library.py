"""AMD GPUs through the amdsmi library, which comes with ROCm. Its keys and units have changed with its releases."""

from __future__ import annotations

import contextlib
import importlib
import io
from collections.abc import Mapping
from typing import Any

from energy_tracking.devices.amd.gpu import AmdGpu, Identity, arranged, fan_pct, pcie_generation
from energy_tracking.devices.base import DeviceError
from energy_tracking.devices.counter import WrappingCounter
from energy_tracking.devices.processes import Process
from energy_tracking.devices.values import (
    BYTES,
    CELSIUS,
    MEBIBYTES,
    PERCENT,
    Readings,
    divided,
    field,
    first,
    number,
    present,
    text,
    whole,
)

MAX_LIMIT_W = 10_000  # a larger one is in microwatts


class LibraryDevice(AmdGpu):
    """An AMD GPU that is read through the amdsmi library."""

    backend = "amdsmi"

    def __init__(self, amdsmi: Any, handle: Any) -> None:
        self._amdsmi, self._handle = amdsmi, handle
        count, resolution_uj = self._count()
        self._counter = WrappingCounter(2**32, 1e-6 * (resolution_uj or 0))
        asic, listed = self._fields("gpu_asic_info"), self._fields("gpu_enumeration_info")
        hip_index = field(listed.get("hip_id"))
        who = Identity(
            pci_address=self._get("gpu_device_bdf"),
            name=asic.get("market_name"),
            device_id=f"{model:x}" if isinstance(model := asic.get("device_id"), int) else model,
            serial=(text(listed.get("hip_uuid")) or "").removeprefix("GPU-") or asic.get("asic_serial"),
            uuid=self._get("gpu_device_uuid"),
            driver=self._fields("gpu_driver_info").get("driver_version"),
            hip_index=whole(hip_index),
        )
        super().__init__(who, self._status(), has_counter=bool(count and resolution_uj))

    def processes(self) -> list[Process] | None:
        from_kernel = super().processes()
        if not isinstance(listed := self._get("gpu_process_list"), list):
            return from_kernel
        described = [each if isinstance(each, Mapping) else self._fields("gpu_process_info", each) for each in listed]
        # The library lists a process on every GPU that it has opened, which is all of them, and omits its caller.
        users = [
            Process(pid, text(each.get("name")), memory_bytes=memory_bytes)
            for each in described
            if (pid := whole(each.get("pid"))) and (memory_bytes := number(_vram(each), BYTES)) != 0
        ]
        return list({process.pid: process for process in (*(from_kernel or ()), *users)}.values())

    def _energy_mj(self) -> float | None:
        return self._counter.energy_mj(count) if (count := self._count()[0]) else None

    def _power_w(self) -> float | None:
        power = self._fields("power_info")
        found = [field(power.get(key)) for key in ("current_socket_power", "average_socket_power", "socket_power")]
        return next(filter(None, found), first(*found))  # the one that a GPU lacks may read 0

    def _readings(self) -> Readings:
        activity = self._fields("gpu_activity")
        return present(
            power_w=self._power_w(),
            temperature_c=first(self._temperature_c("EDGE"), self._temperature_c("HOTSPOT")),
            graphics_clock_mhz=self._clock_mhz("GFX"),
            memory_clock_mhz=self._clock_mhz("MEM"),
            utilization_pct=field(activity.get("gfx_activity"), PERCENT),
            memory_controller_pct=field(activity.get("umc_activity"), PERCENT),
            memory_used_bytes=self._memory_bytes("gpu_memory_usage", "vram_used"),
        )

    def _status(self) -> Readings:
        limit, ecc, pcie = (self._fields(name) for name in ("power_cap_info", "gpu_total_ecc_count", "pcie_info"))
        now, most = (_mapping(pcie.get(name)) for name in ("pcie_metric", "pcie_static"))
        limit_w = field(limit.get("power_cap"))
        return self._readings() | present(
            memory_total_bytes=self._memory_bytes("gpu_memory_total", "vram_total"),
            power_limit_w=limit_w / 1e6 if limit_w and limit_w > MAX_LIMIT_W else limit_w,
            fan_pct=fan_pct(field(self._get("gpu_fan_speed", 0)), field(self._get("gpu_fan_speed_max", 0))),
            pcie_generation=_generation(now.get("pcie_speed")),
            pcie_max_generation=_generation(most.get("max_pcie_speed")),
            pcie_width=field(now.get("pcie_width")),
            pcie_max_width=field(most.get("max_pcie_width")),
            ecc_volatile_corrected=field(ecc.get("correctable_count")),
            ecc_volatile_uncorrected=field(ecc.get("uncorrectable_count")),
        )

    def _count(self) -> tuple[int | None, float | None]:
        energy = self._fields("energy_count")
        return whole(field(energy.get("energy_accumulator", energy.get("power")))), number(
            energy.get("counter_resolution")
        )

    def _temperature_c(self, sensor: str) -> float | None:
        arguments = (
            self._constant("AmdSmiTemperatureType", sensor),
            self._constant("AmdSmiTemperatureMetric", "CURRENT"),
        )
        return field(self._get("temp_metric", *arguments), CELSIUS)

    def _clock_mhz(self, clock: str) -> float | None:
        info = self._fields("clock_info", self._constant("AmdSmiClkType", clock))
        return field(info.get("clk", info.get("cur_clk")))

    def _memory_bytes(self, function: str, key: str) -> float | None:
        exact = field(self._get(function, self._constant("AmdSmiMemoryType", "VRAM")), BYTES)
        return field(self._fields("gpu_vram_usage").get(key), MEBIBYTES) if exact is None else exact

    def _constant(self, enumeration: str, name: str) -> Any:
        return getattr(getattr(self._amdsmi, enumeration, None), name, None)

    def _fields(self, name: str, *arguments: Any) -> Mapping[str, Any]:
        return _mapping(self._get(name, *arguments))

    def _get(self, name: str, *arguments: Any) -> Any:
        """None where the GPU, or this release of the library, lacks it."""
        try:
            return getattr(self._amdsmi, f"amdsmi_get_{name}")(self._handle, *arguments)
        except Exception:  # bindings that do not match the library raise all sorts
            return None


def open_gpus() -> list[AmdGpu]:
    try:
        with contextlib.redirect_stdout(io.StringIO()):  # without ROCm it prints, and then raises KeyError
            amdsmi = importlib.import_module("amdsmi")
            amdsmi.amdsmi_init()
            handles = amdsmi.amdsmi_get_processor_handles()
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and error.name == "amdsmi":
            raise DeviceError("it is not installed") from None
        raise DeviceError(f"it did not load ({type(error).__name__}: {' '.join(str(error).split())})") from error
    return arranged([LibraryDevice(amdsmi, handle) for handle in handles])


def _mapping(value: object) -> Mapping[str, Any]:
    return value if isinstance(value, Mapping) else {}


def _vram(process: Mapping[str, Any]) -> object:
    return _mapping(process.get("memory_usage")).get("vram_mem", process.get("mem"))


def _generation(megatransfers: object) -> int | None:
    return pcie_generation(f"{divided(field(megatransfers), 1000)} GT/s")
