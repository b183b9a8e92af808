"""Reads the JSON of amd-smi and rocm-smi, by key: its layout differs from one release of ROCm to the next."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from typing import Any

from energy_tracking.devices.amd.gpu import Identity, pcie_generation
from energy_tracking.devices.processes import Process
from energy_tracking.devices.values import (
    BYTES,
    CELSIUS,
    COUNT,
    MEBIBYTES,
    MEGAHERTZ,
    PERCENT,
    WATTS,
    Readings,
    Units,
    field,
    first,
    number,
    present,
    text,
    whole,
)


def document(output: str) -> Any:
    """None if there is none. Warnings may come before it, and some builds print it twice."""
    for start in re.finditer(r"^[\[{]", output, re.MULTILINE):
        try:
            return json.JSONDecoder().raw_decode(output, start.start())[0]
        except (ValueError, RecursionError):
            continue
    return None


def amd_smi_gpus(parsed: Any) -> dict[int, Any]:
    listed = parsed.get("gpu_data", [parsed]) if isinstance(parsed, Mapping) else parsed
    numbered = ((whole(_at(gpu, "gpu")), gpu) for gpu in (listed if isinstance(listed, list) else []))
    return {index: gpu for index, gpu in numbered if index is not None}


def amd_smi_identity(static: Any) -> Identity:
    return Identity(
        pci_address=_at(static, "bus.bdf"),
        name=_at(static, "asic.market_name"),
        device_id=_at(static, "asic.device_id"),
        serial=_at(static, "asic.asic_serial"),
        driver=_at(static, "driver.version") or _at(static, "driver.driver_version"),
    )


def amd_smi_limits(static: Any) -> Readings:
    """From `amd-smi static`."""
    return present(
        power_limit_w=_amount(
            static, WATTS, "limit.socket_power", "limit.ppt0.socket_power_limit", "limit.current_power"
        ),
        memory_total_bytes=_amount(static, MEBIBYTES, "vram.size"),
        pcie_max_generation=pcie_generation(_at(static, "bus.max_pcie_speed")),
        pcie_max_width=_amount(static, COUNT, "bus.max_pcie_width"),
    )


def amd_smi_readings(metric: Any) -> Readings:
    """From `amd-smi metric`."""
    return present(
        power_w=_amount(metric, WATTS, "power.socket_power", "power.current_power", "power.average_socket_power"),
        temperature_c=_amount(metric, CELSIUS, "temperature.edge", "temperature.hotspot"),
        graphics_clock_mhz=_amount(metric, MEGAHERTZ, "clock.gfx_0.clk", "clock.gfx.cur_clk"),
        memory_clock_mhz=_amount(metric, MEGAHERTZ, "clock.mem_0.clk", "clock.mem.cur_clk"),
        utilization_pct=_amount(metric, PERCENT, "usage.gfx_activity", "usage.gfx_usage"),
        memory_controller_pct=_amount(metric, PERCENT, "usage.umc_activity", "usage.mem_usage"),
        memory_used_bytes=_amount(metric, MEBIBYTES, "mem_usage.used_vram"),
        memory_total_bytes=_amount(metric, MEBIBYTES, "mem_usage.total_vram"),
        fan_pct=_amount(metric, PERCENT, "fan.usage"),
        pcie_generation=pcie_generation(_at(metric, "pcie.speed")),
        pcie_width=_amount(metric, COUNT, "pcie.width"),
        ecc_volatile_corrected=_amount(metric, COUNT, "ecc.total_correctable_count"),
        ecc_volatile_uncorrected=_amount(metric, COUNT, "ecc.total_uncorrectable_count"),
    )


def amd_smi_processes(gpu: Any) -> list[Process] | None:
    """From `amd-smi process`, where a sentence stands for an empty list."""
    if not isinstance(listed := _at(gpu, "process_list"), list):
        return None
    found = [
        Process(pid, text(_at(info, "name")), memory_bytes=_amount(info, BYTES, "memory_usage.vram_mem", "mem_usage"))
        for info in (_at(each, "process_info") for each in listed)
        if (pid := whole(_at(info, "pid")))
    ]
    return [process for process in found if process.memory_bytes != 0]  # each is listed on every GPU that it opened


def rocm_smi_cards(parsed: Any) -> dict[int, dict[str, Any]]:
    """Each card's keys, and the system's with them, in lower case, as their case drifts."""
    sections = (
        {name: keys for name, keys in parsed.items() if isinstance(keys, Mapping)}
        if isinstance(parsed, Mapping)
        else {}
    )
    return {
        int(name.removeprefix("card")): {
            key.lower(): value for key, value in {**sections.get("system", {}), **keys}.items()
        }
        for name, keys in sections.items()
        if re.fullmatch(r"card[0-9]{1,4}", name)
    }


def rocm_smi_identity(card: Mapping[str, Any]) -> Identity:
    return Identity(
        pci_address=card.get("pci bus"),
        name=text(card.get("card series")) or card.get("device name"),
        device_id=card.get("device id", card.get("gpu id")),
        serial=card.get("unique id"),
        driver=card.get("driver version"),
    )


def rocm_smi_readings(card: Mapping[str, Any]) -> Readings:
    def amount(units: Units, *keys: str) -> Any:
        return first(*(field(card.get(key), units) for key in keys))

    link = re.search(r"GT/s,? x([0-9]+)", level := str(card.get("pcie clock level")))
    return present(
        power_w=amount(WATTS, "average graphics package power (w)", "current socket graphics package power (w)"),
        power_limit_w=amount(WATTS, "max graphics package power (w)"),
        temperature_c=amount(CELSIUS, "temperature (sensor edge) (c)", "temperature (sensor junction) (c)"),
        graphics_clock_mhz=amount(MEGAHERTZ, "sclk clock speed:"),
        memory_clock_mhz=amount(MEGAHERTZ, "mclk clock speed:"),
        utilization_pct=amount(PERCENT, "gpu use (%)"),
        # The second key's name misleads: it is how busy the memory is, not how full.
        memory_controller_pct=amount(PERCENT, "gpu memory read/write activity (%)", "gpu memory use (%)"),
        memory_used_bytes=amount(BYTES, "vram total used memory (b)"),
        memory_total_bytes=amount(BYTES, "vram total memory (b)"),
        fan_pct=amount(PERCENT, "fan speed (%)"),
        pcie_generation=pcie_generation(level),
        pcie_width=whole(link[1]) if link else None,
    )


def rocm_smi_processes(card: Mapping[str, Any]) -> list[Process]:
    """The whole machine's: it says how many GPUs a process uses, and not which."""
    found = []
    for key, value in card.items():
        # The name, which may hold commas; the number of GPUs; VRAM; SDMA use; compute units.
        if (
            re.fullmatch(r"pid[0-9]{1,10}", key)
            and len(parts := str(value).rsplit(",", 4)) == 5
            and whole(parts[1]) != 0
        ):
            found.append(Process(int(key.removeprefix("pid")), text(parts[0]), memory_bytes=number(parts[2], BYTES)))
    return found


def _at(value: Any, path: str) -> Any:
    """Any section may be missing, or "N/A". A value with a unit comes back as one text."""
    for key in path.split("."):
        value = value.get(key) if isinstance(value, Mapping) else None
    return f"{value['value']} {value.get('unit', '')}" if isinstance(value, Mapping) and "value" in value else value


def _amount(gpu: Any, units: Units, *paths: str) -> Any:
    return first(*(field(_at(gpu, path), units) for path in paths))
