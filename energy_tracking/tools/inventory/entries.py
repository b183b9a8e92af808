"""One plain dict for each GPU. Scripts depend on the keys, so they never change."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from concurrent import futures
from dataclasses import asdict
from typing import Any

from energy_tracking.devices import files, selection
from energy_tracking.devices.backends import in_background
from energy_tracking.devices.base import DeviceError
from energy_tracking.devices.gpu import Gpu
from energy_tracking.devices.masks import Gpus
from energy_tracking.devices.processes import Process, name_of

TIMEOUT_S = 12.0  # a little longer than a program is given

IDENTITY = ("index", "vendor", "name", "uuid", "pci_address", "driver", "cuda_ordinal", "backend", "method", "note")
READINGS = (
    *("utilization_pct", "memory_controller_pct", "memory_used_bytes", "memory_free_bytes", "memory_total_bytes"),
    *("temperature_c", "power_w", "power_limit_w", "fan_pct"),
    *("graphics_clock_mhz", "sm_clock_mhz", "memory_clock_mhz", "throttle_reasons"),
    *("pcie_generation", "pcie_max_generation", "pcie_width", "pcie_max_width"),
    *("pcie_sent_bytes_per_s", "pcie_received_bytes_per_s"),
    *("ecc_volatile_corrected", "ecc_volatile_uncorrected", "ecc_aggregate_corrected", "ecc_aggregate_uncorrected"),
    "mig",
)
_NOTES = {
    "includes_cpu": "It is an APU, and its power includes the CPU.",
    "includes_module": "It is part of a superchip, and its power includes the CPU and its memory.",
    "includes_other_die": "It is one of an MI250's two dies, and the first one's power includes both.",
}
_LOST = "It does not answer, and may have fallen off the bus."


def describe(gpus: Gpus) -> list[dict[str, Any]]:
    """The GPUs are read side by side, as some readings take a while and any may hang."""
    read = {gpu: in_background(_readings, gpu) for gpu in gpus if gpu}
    futures.wait(read.values(), TIMEOUT_S)
    ordinals, listed = selection.ordinals(gpus), []
    for index, gpu in enumerate(gpus):
        known: dict[str, Any] = {"index": index, "vendor": "NVIDIA", "method": "none", "note": _LOST}
        if gpu:
            known |= _identity(gpu) | {"cuda_ordinal": ordinals.get(gpu)}
            known |= _outcome(read[gpu])
        listed.append({key: known.get(key) for key in (*IDENTITY, *READINGS, "processes")})
    return listed


def _outcome(read: futures.Future[dict[str, Any]]) -> dict[str, Any]:
    if not read.done():
        return {}
    return {"note": f"It could not be read ({error!r})."} if (error := read.exception()) else read.result()


def _identity(gpu: Gpu) -> dict[str, Any]:
    info = gpu.info
    return {
        "vendor": gpu.vendor,
        "name": info.name,
        "uuid": None if info.uuid.startswith(files.STAND_IN) else info.uuid,
        "pci_address": info.pci_address,
        "driver": info.driver,
        "backend": gpu.backend,
        "power_limit_w": info.power_limit_w,
        "memory_total_bytes": info.memory_bytes,
    }


def _readings(gpu: Gpu) -> dict[str, Any]:
    status, processes = gpu.status(), gpu.processes()
    return {
        **{name: status[name] for name in READINGS if name in status},
        "method": _method(gpu.stand_in or gpu),
        "note": _NOTES.get(gpu.info.caveat or ""),
        "processes": None if processes is None else _described(processes, status.get("power_w")),
    }


def _method(gpu: Gpu) -> str:
    """Where its energy would come from. Only trying tells."""
    for method, read in (("counter", gpu.energy_mj), ("power_samples", gpu.power_w)):
        with contextlib.suppress(DeviceError):
            read()
            return method
    return "none"


def _described(processes: Sequence[Process], power_w: float | None) -> list[dict[str, Any]]:
    # No sensor sees a process. This shares the GPU's power, idle and all, by use of the cores.
    busy_pct = sum(process.sm_pct or 0 for process in processes)
    return [
        {key: value for key, value in asdict(process).items() if key != "is_mps_client"}
        | {
            "name": process.name or name_of(process.pid),
            "estimated_power_w": round(power_w * process.sm_pct / busy_pct, 1) if power_w and process.sm_pct else None,
        }
        for process in processes
    ]
