"""The tables of a run's report."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from typing import Any

from energy_tracking.record.host import HOST_KINDS
from energy_tracking.record.sheet import Table, invocation
from energy_tracking.record.text import MAX_NAME, number, task_sheet

MAX_TASKS = 50
MAX_BOARDS = 16
BOARD_FIGURES = {
    "total_j": "J in all",
    "idle_adjusted_mj_per_task": "mJ above idle",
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


def further_sheets(record: Mapping[str, Any]) -> list[Table]:
    """What only some runs have. Each becomes a section under its title."""
    boards = [_board_sheet(record)] if len(record.get("boards", ())) > 1 else []
    return boards + [_host_sheet(kind, record[kind]) for kind in HOST_KINDS if record.get(kind)]


def board_labels(record: Mapping[str, Any]) -> dict[str, str]:
    """By UUID."""
    return {
        board["uuid"]: f"{board.get('kind', 'gpu').upper()} {place}" for place, board in enumerate(record["hardware"])
    }


def notable_boards(record: Mapping[str, Any]) -> list[str]:
    """All the UUIDs, first those of the boards that stand out from the others."""
    standing_out = {board["uuid"] for board in record.get("boards", ()) if board["stands_out"]}
    return sorted(board_labels(record), key=lambda uuid: uuid not in standing_out)


def _board_sheet(record: Mapping[str, Any]) -> Table:
    labels, boards = board_labels(record), sorted(record["boards"], key=lambda board: not board["stands_out"])
    rows = [
        (
            labels.get(board["uuid"], board["uuid"]),
            ", ".join(map(str, board["ranks"])),
            *(number(board[figure]) for figure in BOARD_FIGURES),
            ", ".join(board["stands_out"]),
        )
        for board in boards[:MAX_BOARDS]
    ]
    notes = [
        f"Energy and time are for each {invocation(record['task'])}, and the readings are means.",
        "A straggler is slower than the others or has a lower clock, and a hungry board uses more energy."
        if boards[0]["stands_out"]
        else "No board stands out.",
        f"{len(boards) - len(rows):,} more are in record.json." if len(boards) > len(rows) else "",
    ]
    return Table(
        "Boards", ("Board", "Ranks", *BOARD_FIGURES.values(), "Stands out"), rows, " ".join(filter(None, notes))
    )


def _host_sheet(kind: str, section: Mapping[str, Any]) -> Table:
    note = f"In all {number(section['total_j'])} J, idle included. Quality: {section['quality']}."
    return task_sheet(section, MAX_TASKS)._replace(title=f"{kind.upper()} energy by task", note=note)


def hardware(record: Mapping[str, Any]) -> list[tuple[str, str]]:
    boards, main = record["hardware"], record["tasks"].get(record["task"], {})
    idle_w = main.get("idle_w") or main.get("paired_idle_w")
    models = Counter(board["name"] or "unnamed" for board in boards)
    facts = {
        "Devices": ", ".join(name if count == 1 else f"{count} x {name}" for name, count in models.items()),
        "UUID": boards[0]["uuid"] if len(boards) == 1 else None,
        "Driver": ", ".join(dict.fromkeys(str(board["driver"]) for board in boards if board.get("driver"))),
        "Power limit": ", ".join(
            dict.fromkeys(f"{board['power_limit_w']:g} W" for board in boards if board.get("power_limit_w"))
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
