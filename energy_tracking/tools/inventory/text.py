"""The inventory as text."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from energy_tracking import console

MISSING = "-"

_Entry = Mapping[str, Any]


def brief(gpus: Sequence[_Entry]) -> str:
    """A line for each GPU, never folded, so that it can be searched."""
    rows = [("GPU", "name", "cuda", "use", "memory", "power", "temp", "energy from", "processes")] + [
        (
            str(gpu["index"]),
            _printable(gpu["name"]),
            _shown(gpu["cuda_ordinal"]),
            _shown(gpu["utilization_pct"], "%"),
            _out_of(gpu["memory_used_bytes"], gpu["memory_total_bytes"], " MiB"),
            _out_of(gpu["power_w"], gpu["power_limit_w"], " W"),
            _shown(gpu["temperature_c"], " C"),
            gpu["method"],
            _shown(None if gpu["processes"] is None else len(gpu["processes"])),
        )
        for gpu in gpus
    ]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    return "\n".join(lines + [f"GPU {gpu['index']}: {gpu['note']}" for gpu in gpus if gpu["note"]])


def full(gpus: Sequence[_Entry]) -> str:
    return "\n\n".join(_block(gpu) for gpu in gpus)


def nothing_found(tried: Mapping[str, str]) -> str:
    return "\n".join(["No GPU was found. Tried:", *(f"  {backend}: {cause}" for backend, cause in tried.items())])


def _block(gpu: _Entry) -> str:
    def each(unit: str = "", **labels: str) -> str:
        return ", ".join(f"{_shown(gpu[key], unit)} {label}".strip() for key, label in labels.items())

    reasons = gpu["throttle_reasons"]
    lines = {
        "vendor": gpu["vendor"],
        "UUID": _printable(gpu["uuid"]),
        "PCI address": _printable(gpu["pci_address"]),
        "driver": _printable(gpu["driver"]),
        "CUDA ordinal": _shown(gpu["cuda_ordinal"]),
        "energy from": gpu["method"] + (f", through {gpu['backend']}" if gpu["backend"] else ""),
        "utilisation": each("%", utilization_pct="cores", memory_controller_pct="memory controller"),
        "memory": each(" MiB", memory_used_bytes="used", memory_free_bytes="free", memory_total_bytes="total"),
        "temperature": each(" C", temperature_c=""),
        "power": each(" W", power_w="", power_limit_w="limit"),
        "fan": each("%", fan_pct=""),
        "clocks": each(" MHz", graphics_clock_mhz="graphics", sm_clock_mhz="SM", memory_clock_mhz="memory"),
        "throttled by": MISSING if reasons is None else ", ".join(reasons) or "nothing",
        "PCIe generation": each(pcie_generation="now", pcie_max_generation="at most"),
        "PCIe width": each(pcie_width="now", pcie_max_width="at most"),
        "PCIe throughput": each(" MiB/s", pcie_sent_bytes_per_s="sent", pcie_received_bytes_per_s="received"),
        "ECC, volatile": each(ecc_volatile_corrected="corrected", ecc_volatile_uncorrected="uncorrected"),
        "ECC, aggregate": each(ecc_aggregate_corrected="corrected", ecc_aggregate_uncorrected="uncorrected"),
        "MIG": {True: "enabled", False: "disabled", None: MISSING}[gpu["mig"]],
        "note": gpu["note"],
        "processes": "unknown" if gpu["processes"] is None else str(len(gpu["processes"])),
    }
    shown = [f"  {label:<17}{value}" for label, value in lines.items() if value]
    listed = [f"    {line}" for line in _processes(gpu["processes"]).splitlines()] if gpu["processes"] else []
    return "\n".join([f"GPU {gpu['index']}: {_printable(gpu['name'])}", *shown, *listed])


def _processes(processes: Sequence[_Entry]) -> str:
    rows = [
        (
            _printable(process["name"]),
            str(process["pid"]),
            process["type"] or MISSING,
            _shown(process["memory_bytes"], " MiB"),
            _shown(process["sm_pct"], "%"),
            _shown(process["memory_controller_pct"], "%"),
            _shown(process["estimated_power_w"], " W"),
        )
        for process in processes
    ]
    return console.table(("name", "pid", "type", "memory", "SM", "memory controller", "power (estimate)"), rows)


def _shown(value: float | None, unit: str = "") -> str:
    """A value that is shown in MiB is given in bytes."""
    return MISSING if value is None else f"{value / 2**20 if 'MiB' in unit else value:,.0f}{unit}"


def _out_of(part: float | None, whole: float | None, unit: str) -> str:
    return f"{_shown(part, unit).removesuffix(unit)} / {_shown(whole, unit)}"


def _printable(name: str | None) -> str:
    """Anyone on the machine can name a process, and must not thereby steer this terminal."""
    return "".join(character if character.isprintable() else "?" for character in name or MISSING)
