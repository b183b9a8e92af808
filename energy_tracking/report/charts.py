"""The charts of a run's report."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from energy_tracking.record.table import call
from energy_tracking.record.totals import task_tree, untracked_name
from energy_tracking.report.drawing import Series
from energy_tracking.report.history import BINS, History
from energy_tracking.report.page import BLUE, GREEN, GREY, WIDE, label, name_rows, new_figure, pareto_front, row_in

MAX_LANES = 8
MAX_BARS = 12
MIN_SHARE = 0.0005
MAX_IDLES = 400
FEW_POINTS = 40
KEY_PX, LETTER_PX, AXIS_PX, LEGEND_ROW_IN = 45, 7, 50, 0.19  # what a legend needs, and the axis beside it
IDLE_COLOUR = "#d5ecdd"
INNER_COLOUR = "#92b8de"
TIME_UNITS = (("days", 86_400), ("hours", 3_600), ("minutes", 60), ("seconds", 1))
READINGS = {
    "temperature_c": "Temperature, °C",
    "graphics_clock_mhz": "Graphics clock, MHz",
    "memory_clock_mhz": "Memory clock, MHz",
}


def power(width: int, history: History, gpus: Mapping[str, str], tasks: Sequence[str]) -> Figure | None:
    """`gpus` gives a name for each UUID."""
    if not (lines := history.lines("power_w")):
        return None
    lanes = [task for task in tasks if task in history.running][:MAX_LANES]
    lanes_in = 0.1 + row_in(width) * len(lanes)
    figure = new_figure(width, 2.5 + lanes_in + _legend_in(width, gpus, lines))
    top, bottom = figure.subplots(2, sharex=True, height_ratios=(2, lanes_in))
    unit_s = _time_axis(bottom, history)
    for uuid in filter(lines.__contains__, gpus):
        time_s, power_w = lines[uuid]
        top.plot(time_s / unit_s, power_w, label=label(gpus[uuid]) if len(lines) > 1 else None)
    if history.idles:
        windows = np.unique(history.idles, axis=0)[:: math.ceil(len(history.idles) / MAX_IDLES)] / unit_s
        bands = PolyCollection([[(start, 0), (start, 1), (end, 1), (end, 0)] for start, end in windows])
        bands.set(color=IDLE_COLOUR, transform=top.get_xaxis_transform(), zorder=0.6, label="idle window")
        top.add_collection(bands, autolim=False)
    top.set(ylabel="Power, W", ylim=(0, 1.05 * top.get_ylim()[1]))
    top.grid(axis="y")
    top.tick_params(bottom=False)
    _legend(top, width)

    for lane, task in enumerate(lanes):
        edges = history.edges_s[np.flatnonzero(np.diff(np.r_[False, history.running[task], False]))] / unit_s
        path = np.column_stack([edges[::2], edges[1::2], np.full(len(edges) // 2, math.nan)]).ravel()
        bottom.plot(path, np.full(len(path), lane), color=BLUE, linewidth=8, solid_capstyle="butt")
    name_rows(bottom, lanes, width)
    return figure


def steps(width: int, series: Series) -> Figure | None:
    if not series:
        return None
    others = [str(place) for place in range(1, len(series))]  # under the largest task, side by side if there is room
    mosaic: Any = [["0"] * len(others), others] if others and width == WIDE else [[each] for each in ("0", *others)]
    figure = new_figure(width, 0.4 + 1.7 * len(mosaic))
    for axes, (task, points) in zip(figure.subplot_mosaic(mosaic).values(), series.items(), strict=True):
        pools = np.array_split(np.array(points, float), min(BINS, len(points)))
        step, energy_mj = np.array([(pool[-1, 0], pool[:, 1].mean()) for pool in pools]).T
        step += 1  # logged from 0, and shown as the count so far
        axes.plot(step, energy_mj, marker="o" if len(step) <= FEW_POINTS else "", markersize=3.5)
        axes.set(title=label(task), xlabel=call(task).capitalize(), ylabel="mJ with idle")
        axes.set_xlim(left=min(0, step[0]))
        axes.set_ylim(0, 1.15 * energy_mj.max() if energy_mj.max() > 0 else None)
        axes.xaxis.set_major_locator(MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10]))
        axes.xaxis.set_major_formatter("{x:,.0f}")
        axes.yaxis.set_major_formatter("{x:,.10g}")
        axes.grid(axis="y")
    return figure


def by_task(width: int, record: Mapping[str, Any]) -> Figure | None:
    """Draw the largest shares of the total, with paler bars under a task for those inside it. One alone is no chart."""
    tree = task_tree(record)
    if not any(share.task is None for share in tree):  # the shares do not add up
        return None
    notable = [share for share in tree if (share.whole_j or 0) > MIN_SHARE * record["total_j"]]
    largest = sorted(notable, key=lambda share: -(share.whole_j or 0))[:MAX_BARS]
    if len(parts := [share for share in notable if share in largest]) < 2:
        return None
    figure = new_figure(width, 0.6 + row_in(width) * len(parts))
    axes = figure.subplots()
    energy_j = [share.whole_j or 0 for share in parts]
    colours = [GREY if share.task is None else INNER_COLOUR if share.depth else BLUE for share in parts]
    bars = axes.barh(range(len(parts)), energy_j, 0.6 if width == WIDE else 0.35, color=colours)
    axes.bar_label(bars, [f"{each / record['total_j']:.1%}" for each in energy_j], padding=4)
    axes.set(xlabel="Energy over the whole run, idle included, J", xmargin=0.2)
    name_rows(axes, [share.task or untracked_name(record["tasks"]) for share in parts], width)
    return figure


def candidates(width: int, tuning: Mapping[str, Any]) -> Figure | None:
    """Draw the energy of all that a search tried against its time. One alone is no chart."""
    tried = [row for row in tuning["candidates"] if row["status"] != "failed"]
    if len(tried) < 2:
        return None

    def point(row: Mapping[str, Any]) -> tuple[float, float]:
        return row["ms_per_sample"], row["mj_per_sample"]

    figure = new_figure(width, 3.2)
    axes, unit = figure.subplots(), label(tuning.get("unit", "sample"))
    axes.plot(*zip(*map(point, tried), strict=True), "o", color=GREY, label="tried")
    axes.plot(*zip(*pareto_front(map(point, tried), lambda each: each), strict=True), "o-", label="Pareto front")
    for row in tried:
        if row["status"] in ("best", "baseline"):
            axes.plot(*point(row), "o", markersize=11, fillstyle="none", color=GREEN)
            axes.annotate(row["status"], point(row), (0, -16), textcoords="offset points", ha="center")
    axes.set(xlabel=f"ms per {unit}", ylabel=f"mJ per {unit}, idle included", xmargin=0.15, ymargin=0.2)
    axes.yaxis.set_major_formatter("{x:,.10g}")
    axes.locator_params(axis="x", nbins=8 if width == WIDE else 4)
    _legend(axes, width)
    return figure


def conditions(width: int, history: History, gpus: Mapping[str, str]) -> Figure | None:
    if not (readings := {name: lines for name in READINGS if (lines := history.lines(name))}):
        return None
    rows = 1 if width == WIDE else len(readings)
    figure = new_figure(width, 0.8 + 1.3 * rows + _legend_in(width, gpus, history.lines("power_w")))
    grid = figure.subplots(rows, len(readings) // rows, squeeze=False)
    for axes, (reading, lines) in zip(grid.flat, readings.items(), strict=True):
        unit_s = _time_axis(axes, history)
        for uuid in filter(lines.__contains__, gpus):
            time_s, values = lines[uuid]
            axes.plot(time_s / unit_s, values, marker="." if len(values) <= FEW_POINTS else "", label=label(gpus[uuid]))
        axes.set(title=READINGS[reading], ymargin=0.2)
        axes.locator_params(nbins=4)
        axes.grid(axis="y")
        if axes not in grid[-1]:
            axes.xaxis.set_visible(False)
    handles, labels = figure.axes[0].get_legend_handles_labels()
    if len(handles) > 1:
        figure.set_layout_engine("constrained")  # which alone makes room for it
        figure.legend(handles, labels, loc="outside upper right", ncols=_columns(width, labels), columnspacing=1)
    return figure


def _time_axis(axes: Axes, history: History) -> int:
    """Returns the seconds in its unit."""
    length_s = history.edges_s[-1]
    unit, unit_s = next((each for each in TIME_UNITS if length_s >= 3 * each[1]), TIME_UNITS[-1])
    axes.set(xlabel=f"Time, {unit}", xlim=(0, length_s / unit_s))
    return unit_s


def _columns(width: int, labels: Iterable[str]) -> int:
    """Count the columns of a legend that fit across the chart."""
    return max(1, (width - AXIS_PX) // (KEY_PX + LETTER_PX * max(map(len, labels))))


def _legend_in(width: int, gpus: Mapping[str, str], drawn: Iterable[str]) -> float:
    """Give the height that a legend of those GPUs needs beyond its first row."""
    labels = [label(gpus[uuid]) for uuid in drawn]
    return LEGEND_ROW_IN * (len(labels) // _columns(width, labels)) if labels[1:] else 0.0


def _legend(axes: Axes, width: int) -> None:
    if labels := axes.get_legend_handles_labels()[1]:
        columns = _columns(width, labels)
        axes.legend(loc="lower right", bbox_to_anchor=(1, 1), ncols=columns, borderaxespad=0, columnspacing=1)
