"""A run's report."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from energy_tracking.analysis.flags import doubts, notes
from energy_tracking.record.folder import read_segments
from energy_tracking.record.footprint import footprint_text
from energy_tracking.record.gpus import gpu_names
from energy_tracking.record.host import headline
from energy_tracking.record.profile_tables import stored_tables
from energy_tracking.record.table import call, invocation
from energy_tracking.record.text import (
    MAX_NAME,
    MISSING,
    digits,
    finding_lines,
    heading,
    names_in,
    number,
    per_sample_text,
    task_table,
    token_count_text,
    token_figure_texts,
    tuning_table,
)
from energy_tracking.record.totals import total_margin_j, untracked_name
from energy_tracking.record.tuning import is_search
from energy_tracking.report import charts, tables
from energy_tracking.report.drawing import Series
from energy_tracking.report.history import read_history
from energy_tracking.report.page import chart, fill


def run_report(name: str, record: Mapping[str, Any], folder: Path | None, series: Series) -> str:
    """`folder` holds the run's energy/ artifacts. Without it there are no charts over time."""
    segments = headline(read_segments(folder)) if folder else []
    history = read_history(folder, segments, tables.notable_gpus(record)) if folder else None
    gpus = gpu_names(record["hardware"])
    tasks = tables.largest_tasks(record)
    tuning, of_tune = record.get("tuning"), is_search(record)
    # A lone call has no course, and nor have a search's trials.
    series = {task: points for task, points in series.items() if len(points) > 1 and not of_tune}
    drawn = {
        "candidates": tuning and chart(charts.candidates, tuning),
        "power": history and chart(charts.power, history, gpus, list(tasks)),
        "steps": chart(charts.steps, series),
        "by_task": chart(charts.by_task, record),
        "conditions": history and chart(charts.conditions, history, gpus),
    }
    return fill(
        "run.html",
        name=name,
        record=record,
        heading=heading(record["source"], record["hardware"]),
        names=names_in(record),
        headlines=_search_headlines(record) if of_tune else _headlines(record),
        candidates=tuning and tuning_table(tuning, record["source"]),
        findings=finding_lines(record),
        token_counts=record.get("tokens") and token_count_text(record["tokens"]),
        checked=_checked(record),
        call=call(next(iter(series), record["task"])),
        history=history,
        footprint=footprint_text(record.get("footprint")),
        doubts=doubts(record["flags"]),
        notes=notes(record["flags"]).values(),
        charts=drawn,
        boards_left_out=len(gpus) - len(history.lines("power_w")) if history else 0,
        is_search=of_tune,
        tasks=task_table(record, tables.MAX_TASKS),
        untracked=untracked_name(record["tasks"]),
        further=tables.further_tables(record) + stored_tables(folder),
        hardware=tables.hardware(record),
        software=tables.software(record),
        hashes=tables.hashes(record),
    )


def _checked(record: Mapping[str, Any]) -> list[str]:
    """What a run with no doubt has been checked for, as far as that applies to it."""
    real, idle = record["source"] != "simulated", record["idle_source"] == "measured"
    checks = {
        "the sensor answered throughout the work": True,
        "idle power was steady before and after it": idle,
        "the main task rose clearly above idle": record["idle_source"] != "none",
        "no two tasks overlapped": len(record["tasks"]) > 1 and "tasks_overlap" not in record["flags"],
        "no other job, profiler or overheating was seen": real,
    }
    return [check for check, applies in checks.items() if applies and record["total_j"] is not None]


def _search_headlines(record: Mapping[str, Any]) -> list[tuple[str, str]]:
    """Give the saving that `tune` proved, and the two figures that it lies between."""
    tuning, tiles = record["tuning"], []
    if tuning["verdict"] == "lower":
        tiles.append((f"{tuning['saving_pct']:.1f} +- {tuning['margin_pct']:.1f}%", "saved by the best"))
    for row in tuning["candidates"]:
        if row["status"] in ("best", "baseline"):
            tiles.append((f"{digits(row['mj_per_sample'])} mJ", f"with idle, each {tuning['unit']}: {row['status']}"))
    return [*tiles, (f"{number(record['total_j'], total_margin_j(record))} J", "for the whole search, idle included")]


def _headlines(record: Mapping[str, Any]) -> list[tuple[str, str]]:
    """Figures with their units, and what each one is."""
    main = record["tasks"].get(record["task"], {})
    task, margin_mj = invocation(str(record["task"])[:MAX_NAME]), main.get("margin_mj_per_task")
    figures = [
        (digits(main.get("unadjusted_mj_per_task"), margin_mj), "mJ", f"with idle, each {task}"),
        (per_sample_text(main, margin_mj), "mJ", f"with idle, each {main.get('unit') or 'sample'}"),
        (number(record["total_j"], total_margin_j(record)), "J", "in all, idle included"),
        (number(main.get("idle_adjusted_mj_per_task"), margin_mj), "mJ", f"above idle, each {task}"),
    ]
    if record.get("tokens") and main.get("invocations") == 1:
        del figures[0]  # a watched server's one call is its total again
    tiles = [(f"{text} {unit}", what) for text, unit, what in figures if text != MISSING]
    return [
        (text, f"with idle, each {what}") for what, text in token_figure_texts(record.get("tokens")).items()
    ] + tiles
