"""Records and results as short tables."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

from energy_tracking import console

MAX_ROWS = 12
MISSING = "-"


def number(value: float | None, margin: float | None = None) -> str:
    """Four significant digits, or as many as the first two of the margin reach."""
    if value is None:
        return MISSING
    digits, scale = (2, margin) if margin else (4, abs(value) or 1)
    decimals = max(0, digits - 1 - math.floor(math.log10(scale)))
    return f"{value:,.{decimals}f}" + (f" +- {margin:,.{decimals}f}" if margin else "")


def heading(source: str, gpus: list[str | None]) -> str:
    if source == "simulated":
        return "Simulated energy: no GPU was measured"
    return "No energy sensor: times only" if source == "none" else f"GPU energy on {', '.join(map(str, gpus))}"


def record_text(record: Mapping[str, Any]) -> str:
    tasks = record["tasks"]
    if not tasks:
        return "No task was tracked."
    names = sorted(tasks, key=lambda name: (name != record["task"], -(tasks[name]["energy_j"] or 0)))
    rows = [
        (
            name,
            f"{figures['invocations']:,}",
            number(figures["idle_adjusted_mj_per_task"], figures["margin_mj_per_task"]),
            number(figures["idle_adjusted_mj_per_sample"]),
            number(figures["unadjusted_mj_per_task"]),
            number(figures["cuda_ms_per_task"] or figures["wall_ms_per_task"]),
        )
        for name, figures in ((name, tasks[name]) for name in names[:MAX_ROWS])
    ]
    notes = [
        f"{len(names) - MAX_ROWS} more tasks are in the record." if len(names) > MAX_ROWS else "",
        f"Total {number(record['total_j'])} J, idle included." if record["total_j"] is not None else "",
        "Idle power was given, not measured." if record["idle_source"] == "given" else "",
        f"Quality: {record['quality']}.",
    ]
    return "\n".join(
        [
            heading(record["source"], [device["name"] for device in record["hardware"]]),
            console.table(("task", "invocations", "mJ above idle", "mJ/sample", "mJ with idle", "ms"), rows),
            " ".join(filter(None, notes)),
        ]
    )


def result_text(result: Mapping[str, Any]) -> str:
    summary = result["summary"]
    columns = ("idle_adjusted_mj_per_task", "unadjusted_mj_per_task", "wall_ms_per_task")
    rows = [
        (str(trial["trial"]), f"{trial['invocations']:,}", *(number(trial[column]) for column in columns))
        for trial in result["trials"]
    ]
    rows.append(("mean", "", *(number(summary[column]["mean"], summary[column].get("margin")) for column in columns)))
    return "\n".join(
        [
            heading(result["source"], [result["hardware"]["gpu"]]),
            console.table(("trial", "invocations", "mJ above idle", "mJ with idle", "ms"), rows),
            f"Quality: {result['quality']}.",
        ]
    )
