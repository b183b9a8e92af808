"""Records and results as short tables."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from energy_tracking.analysis.flags import spoiling
from energy_tracking.analysis.search import verdict_text
from energy_tracking.record.footprint import footprint_text
from energy_tracking.record.host import HOST_KINDS
from energy_tracking.record.table import Table, call
from energy_tracking.record.totals import UNTRACKED, task_tree

MAX_ROWS = 12
MAX_NAME = 200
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


def record_table(record: Mapping[str, Any]) -> Table:
    tasks, devices = record["tasks"], record["hardware"]
    waits_j = record.get("waits_j")
    if not tasks:
        return Table("", note="No task was tracked.")
    notes = [
        f"Total {number(record['total_j'])} J, idle included." if record["total_j"] is not None else "",
        f"Apart from that, {number(waits_j)} J went on measuring idle power." if waits_j else "",
        "Idle power was given, not measured." if record["idle_source"] == "given" else "",
        quality_note(record),
        footprint_text(record.get("footprint")),
    ]
    first = devices[0] if devices else {}
    table = task_table(record, MAX_ROWS)
    return table._replace(
        title=heading(record["source"], [device["name"] for device in devices], _kind(first)),
        note=_note([table.note, *notes], [*_host_lines(record, record["task"], first), *finding_lines(record)]),
    )


def finding_lines(record: Mapping[str, Any]) -> list[str]:
    lines = [verdict_text(record["tuning"])] if record.get("tuning") else []
    for each in record.get("findings", ()):
        saving_j, total_j = each["saving_j"], record["total_j"]
        saving = f"Save up to about {saving_j:,.0f} J ({saving_j / total_j:.0%}). " if saving_j and total_j else ""
        lines.append(f"{saving}{each['evidence']} {each['remedy']}")
    return lines


def task_table(record: Mapping[str, Any], max_rows: int) -> Table:
    """Each task's figures for one call, and its share of the total."""
    tasks, total_j, parts = record["tasks"], record["total_j"], task_tree(record)
    units = {figures.get("unit") or "sample" for figures in tasks.values() if figures["samples"]}
    unit = "sample" if len(units) != 1 else min(units)
    named = [(name, depth, own_j) for name, depth, own_j in parts if name is not None]
    rows = [
        ("  " * depth + name[:MAX_NAME], _task_cells(tasks[name], unit), own_j)
        for name, depth, own_j in named[:max_rows]
    ]
    blank = ("",) * 5
    if left_out := named[max_rows:]:
        rows.append((f"{len(left_out):,} more tasks", blank, sum(own_j or 0 for _, _, own_j in left_out)))
    counted = "steps" if all(call(name) != "call" for name in tasks) else "calls"
    headings = ("task", counted, "mJ above idle", f"mJ/{unit}", "mJ with idle", "ms")
    if len(parts) == len(named):
        return Table("", headings, [(name, *cells) for name, cells, _ in rows])
    rows.append((UNTRACKED, blank, parts[-1].own_j))
    return Table(
        "",
        (*headings, "J in all", "share"),
        [
            (name, *cells, digits(own_j, total_j / 100), MISSING if own_j is None else f"{own_j / total_j:.1%}")
            for name, cells, own_j in rows
        ],
        "A task's share leaves out the tasks indented under it." * any(depth for _, depth, _ in named),
    )


def result_table(result: Mapping[str, Any]) -> Table:
    summary, gpu = result["summary"], result["hardware"]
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
    return Table(
        heading(result["source"], [gpu["gpu"]], _kind(gpu)),
        ("trial", "calls", "mJ above idle", "mJ with idle", "ms"),
        rows,
        _note(notes, _host_lines(result, None, gpu)),
    )


def _note(sentences: Iterable[str], lines: Iterable[str]) -> str:
    return "\n".join([" ".join(filter(None, sentences)), *lines])


def _task_cells(figures: Mapping[str, Any], unit: str) -> tuple[str, ...]:
    """A figure per sample names its unit if that is not the column's."""
    its_unit = figures.get("unit") or unit
    margin_mj, samples = figures["margin_mj_per_task"], figures["samples"]
    sample_margin_mj = margin_mj * figures["invocations"] / samples if margin_mj and samples else None
    return (
        f"{figures['invocations']:,}",
        number(figures["idle_adjusted_mj_per_task"], margin_mj),
        digits(figures["idle_adjusted_mj_per_sample"], sample_margin_mj) + f"/{its_unit}" * (its_unit != unit),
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
