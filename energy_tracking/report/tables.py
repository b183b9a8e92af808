"""The tables of a run's report."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from typing import Any

from energy_tracking.record.host import HOST_KINDS
from energy_tracking.record.table import Table, invocation
from energy_tracking.record.text import MAX_NAME, number, task_table, total_text

MAX_TASKS = 50
MAX_GPUS = 16
GPU_FIGURES = {
    "total_j": "J in all\nwith idle",
    "idle_adjusted_mj_per_task": "mJ\nabove idle",
    "ms_per_task": "ms",
    "temperature_c": "°C",
    "graphics_clock_mhz": "MHz",
    "utilization_pct": "Busy, %",
}
SOURCES = {
    "counter": "the device's energy counter",
    "power_samples": "the device's power readings",
    "simulated": "a simulation",
    "none": "none",
}
HASHES = {"state_before": "state before", "state_after": "state after", "predictions": "predictions"}
PEAKS = {
    "memory_used_bytes": ("Peak memory in use", 2**30, "GiB"),
    "utilization_pct": ("Peak utilisation", 1, "%"),
    "own_memory_bytes": ("Peak memory of this job", 2**30, "GiB"),
    "own_sm_pct": ("Peak SM use by this job", 1, "%"),
}


def largest_tasks(record: Mapping[str, Any]) -> dict[str, Mapping[str, Any]]:
    """The main task first."""
    tasks = record["tasks"]
    names = sorted(tasks, key=lambda name: (name != record.get("task"), -(tasks[name]["energy_j"] or 0)))
    return {name: tasks[name] for name in names[:MAX_TASKS]}


def further_tables(record: Mapping[str, Any]) -> list[Table]:
    """What only some runs have. Each becomes a section under its title."""
    gpus = [_gpu_table(record)] if len(record.get("boards", ())) > 1 else []
    return gpus + [_host_table(kind, record[kind]) for kind in HOST_KINDS if record.get(kind)]


def gpu_labels(record: Mapping[str, Any]) -> dict[str, str]:
    """By UUID."""
    return {gpu["uuid"]: f"{gpu.get('kind', 'gpu').upper()} {place}" for place, gpu in enumerate(record["hardware"])}


def notable_gpus(record: Mapping[str, Any]) -> list[str]:
    """All the UUIDs, first those of the GPUs that stand out from the others."""
    standing_out = {gpu["uuid"] for gpu in record.get("boards", ()) if gpu["stands_out"]}
    return sorted(gpu_labels(record), key=lambda uuid: uuid not in standing_out)


def _gpu_table(record: Mapping[str, Any]) -> Table:
    labels, gpus = gpu_labels(record), sorted(record["boards"], key=lambda gpu: not gpu["stands_out"])
    rows = [
        (
            labels.get(gpu["uuid"], gpu["uuid"]),
            ", ".join(map(str, gpu["ranks"])),
            *(number(gpu[figure]) for figure in GPU_FIGURES),
            ", ".join(gpu["stands_out"]),
        )
        for gpu in gpus[:MAX_GPUS]
    ]
    notes = [
        f"Energy and time are for each {invocation(record['task'])}, and the readings are means.",
        "A straggler is slower than the others or has a lower clock, and a hungry GPU uses more energy."
        if gpus[0]["stands_out"]
        else "No GPU stands out.",
        f"{len(gpus) - len(rows):,} more are in record.json." if len(gpus) > len(rows) else "",
    ]
    return Table("Boards", ("Board", "Ranks", *GPU_FIGURES.values(), "Stands out"), rows, " ".join(filter(None, notes)))


def _host_table(kind: str, section: Mapping[str, Any]) -> Table:
    note = f"Total {total_text(section)}. Quality: {section['quality']}."
    return task_table(section, MAX_TASKS)._replace(title=f"{kind.upper()} energy by task", note=note)


def hardware(record: Mapping[str, Any]) -> list[tuple[str, str]]:
    gpus, main = record["hardware"], record["tasks"].get(record["task"], {})
    idle_w = main.get("idle_w") or main.get("paired_idle_w")
    models = Counter(gpu["name"] or "unnamed" for gpu in gpus)
    facts = {
        "Devices": ", ".join(name if count == 1 else f"{count} x {name}" for name, count in models.items()),
        "UUID": gpus[0]["uuid"] if len(gpus) == 1 else None,
        "Driver": ", ".join(dict.fromkeys(str(gpu["driver"]) for gpu in gpus if gpu.get("driver"))),
        "Power limit": ", ".join(
            dict.fromkeys(f"{gpu['power_limit_w']:g} W" for gpu in gpus if gpu.get("power_limit_w"))
        ),
        "Source of energy": SOURCES[record["source"]],
        "Idle power": idle_w and f"{idle_w:.1f} W, {record['idle_source']}",
        "Platform": record.get("platform"),
    }
    for key, (name, scale, unit) in PEAKS.items():
        if (peak := record.get("peaks", {}).get(key)) is not None:
            facts[name] = f"{peak / scale:.3g} {unit}"
    return [(name, value) for name, value in facts.items() if value]


def software(record: Mapping[str, Any]) -> list[tuple[str, str]]:
    facts = record.get("software", {}) | record.get("settings", {})
    return [
        ("energy-tracking" if name == "version" else name, str(value))
        for name, value in facts.items()
        if value is not None
    ]


def hashes(record: Mapping[str, Any]) -> list[tuple[str, str]]:
    return [
        (f"{task[:MAX_NAME]}, {name}", figures[key])
        for task, figures in largest_tasks(record).items()
        for key, name in HASHES.items()
        if figures[key]
    ]
