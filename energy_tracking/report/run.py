"""A run's report."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from energy_tracking.analysis.flags import spoiling
from energy_tracking.record.folder import read_segments
from energy_tracking.record.footprint import footprint_text
from energy_tracking.record.host import headline
from energy_tracking.record.profile_sheets import stored_sheets
from energy_tracking.record.sheet import invocation
from energy_tracking.record.text import heading, number
from energy_tracking.report import charts, sheets
from energy_tracking.report.drawing import Series
from energy_tracking.report.history import read_history
from energy_tracking.report.page import fill, styled, svg


def run_report(name: str, record: Mapping[str, Any], folder: Path | None, series: Series) -> str:
    """`folder` holds the run's energy/ artifacts. Without it there are no charts over time."""
    segments = headline(read_segments(folder)) if folder else []
    history = read_history(folder, segments, sheets.notable_boards(record)) if folder else None
    boards = sheets.board_labels(record)
    tasks = sheets.largest_tasks(record)
    with styled():
        figures = {
            "power": charts.power(history, boards, list(tasks)) if history else None,
            "steps": charts.steps(series),
            "by_task": charts.by_task(tasks),
            "conditions": charts.conditions(history, boards) if history else None,
        }
        drawn = {key: svg(figure) if figure else None for key, figure in figures.items()}
    return fill(
        "run.html",
        name=name,
        record=record,
        heading=_heading(record),
        headlines=_headlines(record),
        footprint=footprint_text(record.get("footprint")),
        spoiling=spoiling(record["flags"]),
        charts=drawn,
        boards_left_out=len(boards) - len(history.lines("power_w")) if history else 0,
        tasks=sheets.task_sheet(record),
        further=sheets.further_sheets(record) + stored_sheets(folder),
        hardware=sheets.hardware(record),
        software=sheets.software(record),
        hashes=sheets.hashes(record),
    )


def _heading(record: Mapping[str, Any]) -> str:
    devices = record["hardware"]
    kind = devices[0].get("kind", "gpu") if devices else "gpu"
    return heading(record["source"], list(dict.fromkeys(device["name"] for device in devices)), kind)


def _headlines(record: Mapping[str, Any]) -> list[tuple[str, str]]:
    """Figures with their units, and what each one is."""
    main = record["tasks"].get(record["task"], {})
    task = invocation(str(record["task"])[: sheets.MAX_NAME])
    task_mj, sample_mj = main.get("idle_adjusted_mj_per_task"), main.get("idle_adjusted_mj_per_sample")
    figures = [
        (task_mj, main.get("margin_mj_per_task"), "mJ", f"above idle, each {task}"),
        (sample_mj, None, "mJ", "above idle, each sample"),
        (main.get("unadjusted_mj_per_task"), None, "mJ", f"with idle, each {task}"),
        (record["total_j"], None, "J", "in all, idle included"),
    ]
    return [(f"{number(value, margin)} {unit}", what) for value, margin, unit, what in figures if value is not None]
