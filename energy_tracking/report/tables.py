"""The tables of a run's report."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from energy_tracking.record.gpus import gpu_names
from energy_tracking.record.host import HOST_KINDS
from energy_tracking.record.table import Table, invocation
from energy_tracking.record.text import MAX_NAME, MISSING, digits, models_text, number, task_table, total_text

MAX_TASKS = 50
MAX_GPUS = 16
GPU_READINGS = {"temperature_c": "°C", "graphics_clock_mhz": "MHz", "utilization_pct": "Busy, %"}
STANDING_OUT = {
    "straggler": "A straggler is slower than the others, or has a lower clock.",
    "hot": "A hot GPU is warmer than the others.",
    "hungry": "A hungry GPU uses more energy than the others.",
    "unused": "An unused GPU was never seen at work.",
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


def notable_gpus(record: Mapping[str, Any]) -> list[str]:
    """All the UUIDs, first those of the GPUs that stand out from the others."""
    standing_out = {gpu["uuid"] for gpu in record.get("boards", ()) if gpu["stands_out"]}
    return sorted(gpu_names(record["hardware"]), key=lambda uuid: uuid not in standing_out)


def _shown_gpus(record: Mapping[str, Any]) -> dict[str, str]:
    """Name as many GPUs as a page has room for, by their UUIDs."""
    shown = notable_gpus(record)[:MAX_GPUS]
    return {uuid: name for uuid, name in gpu_names(record["hardware"]).items() if uuid in shown}


def _gpu_table(record: Mapping[str, Any]) -> Table:
    names, gpus = _shown_gpus(record), record["boards"]
    by_uuid = {gpu["uuid"]: gpu for gpu in gpus}
    margin_mj = record["tasks"].get(record["task"], {}).get("margin_mj_per_task")
    rows = [
        (
            names[gpu["uuid"]],
            ", ".join(map(str, gpu["ranks"])),
            number(gpu["total_j"]),
            digits(gpu["idle_adjusted_mj_per_task"], margin_mj),
            number(gpu["ms_per_task"]),
            *(MISSING if gpu[reading] is None else f"{gpu[reading]:,.0f}" for reading in GPU_READINGS),
            ", ".join(gpu["stands_out"]),
        )
        for gpu in filter(None, map(by_uuid.get, names))
    ]
    meanings = [meaning for why, meaning in STANDING_OUT.items() if any(why in gpu["stands_out"] for gpu in gpus)]
    notes = [
        f"The mJ and ms are for each {invocation(record['task'] or 'a task')}, and the readings are means.",
        *(meanings or ["No GPU stands out."]),
        f"{len(gpus) - len(rows):,} more are in record.json." if len(gpus) > len(rows) else "",
    ]
    headings = ("GPU", "Ranks", "J in all\nwith idle", "mJ\nabove idle", "ms", *GPU_READINGS.values(), "Stands out")
    return Table("GPUs", headings, rows, " ".join(filter(None, notes)), list(record["tasks"]))


def _host_table(kind: str, section: Mapping[str, Any]) -> Table:
    note = f"Total {total_text(section)}. Quality: {section['quality']}."
    return task_table(section, MAX_TASKS)._replace(title=f"{kind.upper()} energy by task", note=note)


def hardware(record: Mapping[str, Any]) -> list[tuple[str, str]]:
    gpus, main = record["hardware"], record["tasks"].get(record["task"], {})
    idle_w = main.get("idle_w") or main.get("paired_idle_w")
    has_uuids = record["source"] != "simulated" and all(gpu.get("kind", "gpu") == "gpu" for gpu in gpus)
    facts = {
        "Devices": models_text(gpus),
        **{name: uuid for uuid, name in _shown_gpus(record).items() if has_uuids},
        "Driver": ", ".join(dict.fromkeys(str(gpu["driver"]) for gpu in gpus if gpu.get("driver"))),
        "Power limit": ", ".join(
            dict.fromkeys(f"{gpu['power_limit_w']:g} W" for gpu in gpus if gpu.get("power_limit_w"))
        ),
        "Source of energy": SOURCES[record["source"]],
        "Idle power": idle_w and f"{idle_w:.1f} W{' in all' if gpus[1:] else ''}, {record['idle_source']}",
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
