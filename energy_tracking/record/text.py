"""Records and results as short tables."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from energy_tracking.analysis.flags import spoiling
from energy_tracking.record.footprint import footprint_text
from energy_tracking.record.host import HOST_KINDS
from energy_tracking.record.sheet import Sheet

MAX_ROWS = 12
MISSING = "-"
STOPPED = {
    "precision": "The margin is within the precision asked for.",
    "max_seconds": "max_seconds ran out before the margin was within the precision asked for.",
}


def number(value: float | None, margin: float | None = None) -> str:
    """The value and its margin, if it has one."""
    return f"{digits(value, margin)} +- {digits(margin, margin)}" if value is not None and margin else digits(value)


def digits(value: float | None, margin: float | None = None) -> str:
    """As far as the first two digits of the margin reach. With none, four significant digits."""
    if value is None:
        return MISSING
    count, scale = (2, margin) if margin else (4, abs(value) or 1)
    decimals = count - 1 - math.floor(math.log10(float(f"{scale:.{count}g}")))
    return f"{round(value, decimals) + 0.0:,.{max(0, decimals)}f}"


def heading(source: str, gpus: list[str | None], kind: str = "gpu") -> str:
    if source == "simulated":
        return "Simulated energy: no GPU was measured"
    if source == "none":
        return "No energy sensor: times only"
    how = ", from power readings" if source == "power_samples" else ""
    return f"{kind.upper()} energy on {', '.join(map(str, gpus))}{how}"


def quality_note(record: Mapping[str, Any]) -> str:
    spoiled = spoiling(record["flags"])
    return f"Quality: {record['quality']}." + (f" SPOILED by {', '.join(spoiled)}." if spoiled else "")


def record_sheet(record: Mapping[str, Any]) -> Sheet:
    tasks, devices = record["tasks"], record["hardware"]
    if not tasks:
        return Sheet("", note="No task was tracked.")
    names = sorted(tasks, key=lambda name: (name != record["task"], -(tasks[name]["energy_j"] or 0)))
    rows = [(name, *_task_cells(tasks[name])) for name in names[:MAX_ROWS]]
    notes = [
        f"{len(names) - MAX_ROWS} more tasks are in the record." if len(names) > MAX_ROWS else "",
        f"Total {number(record['total_j'])} J, idle included." if record["total_j"] is not None else "",
        "Idle power was given, not measured." if record["idle_source"] == "given" else "",
        quality_note(record),
        footprint_text(record.get("footprint")),
    ]
    first = devices[0] if devices else {}
    return Sheet(
        heading(record["source"], [device["name"] for device in devices], _kind(first)),
        ("task", "invocations", "mJ above idle", "mJ/sample", "mJ with idle", "ms"),
        rows,
        _note(notes, _host_lines(record, record["task"], first)),
    )


def result_sheet(result: Mapping[str, Any]) -> Sheet:
    summary, board = result["summary"], result["hardware"]
    adjusted, unadjusted, wall = "idle_adjusted_mj_per_task", "unadjusted_mj_per_task", "wall_ms_per_task"
    margin_mj = summary[adjusted]["margin"]
    rows = [
        (
            str(trial["trial"]),
            f"{trial['invocations']:,}",
            *(digits(trial[column], margin_mj) for column in (adjusted, unadjusted)),
            digits(trial[wall]),
        )
        for trial in result["trials"]
    ]
    means = {column: summary[column]["mean"] for column in summary}
    rows.append(
        ("mean", "", number(means[adjusted], margin_mj), digits(means[unadjusted], margin_mj), digits(means[wall]))
    )
    notes = [STOPPED.get(result["stopped_by"], ""), quality_note(result), footprint_text(result["footprint"])]
    return Sheet(
        heading(result["source"], [board["gpu"]], _kind(board)),
        ("trial", "invocations", "mJ above idle", "mJ with idle", "ms"),
        rows,
        _note(notes, _host_lines(result, None, board)),
    )


def _note(sentences: Iterable[str], lines: Iterable[str]) -> str:
    return "\n".join([" ".join(filter(None, sentences)), *lines])


def _task_cells(figures: Mapping[str, Any]) -> tuple[str, ...]:
    margin_mj, samples = figures["margin_mj_per_task"], figures["samples"]
    sample_margin_mj = margin_mj * figures["invocations"] / samples if margin_mj and samples else None
    return (
        f"{figures['invocations']:,}",
        number(figures["idle_adjusted_mj_per_task"], margin_mj),
        digits(figures["idle_adjusted_mj_per_sample"], sample_margin_mj),
        digits(figures["unadjusted_mj_per_task"], margin_mj),
        digits(figures["cuda_ms_per_task"] or figures["wall_ms_per_task"]),
    )


def _kind(device: Mapping[str, Any]) -> str:
    return str(device.get("kind", "gpu"))


def _host_lines(record: Mapping[str, Any], task: str | None, first_device: Mapping[str, Any]) -> Iterator[str]:
    relation = "apart" if _kind(first_device) == "gpu" else "of that"
    for kind in HOST_KINDS:
        if (section := record.get(kind)) and (tasks := section["tasks"]):
            name = task if task in tasks else next(iter(tasks))
            figure = number(tasks[name]["idle_adjusted_mj_per_task"], tasks[name]["margin_mj_per_task"])
            total = digits(section["total_j"])
            yield f"{kind.upper()}, {relation}: {name} {figure} mJ above idle, total {total} J. {quality_note(section)}"
