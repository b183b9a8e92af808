"""The charts of a run's report."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from energy_tracking.record.sheet import typeset
from energy_tracking.record.text import number
from energy_tracking.report.drawing import Series
from energy_tracking.report.history import BINS, History
from energy_tracking.report.page import BLUE, GREY, INK, PALE, label, name_rows, new_figure

MAX_LANES = 8
MAX_BARS = 12
MAX_IDLES = 400
FEW_POINTS = 40
IDLE_COLOUR = "#d5ecdd"
TIME_UNITS = (("days", 86_400), ("hours", 3_600), ("minutes", 60), ("seconds", 1))
READINGS = {
    "temperature_c": "Temperature, °C",
    "graphics_clock_mhz": "Graphics clock, MHz",
    "memory_clock_mhz": "Memory clock, MHz",
}


def power(history: History, boards: Mapping[str, str], tasks: Sequence[str]) -> Figure | None:
    """`boards` gives a label for each UUID."""
    if not (lines := history.lines("power_w")):
        return None
    lanes = [task for task in tasks if task in history.running][:MAX_LANES]
    lanes_in = 0.1 + 0.2 * len(lanes)
    figure = new_figure(2.5 + lanes_in)
    top, bottom = figure.subplots(2, sharex=True, height_ratios=(2, lanes_in))
    unit_s = _time_axis(bottom, history)
    for uuid, (time_s, power_w) in lines.items():
        top.plot(time_s / unit_s, power_w, label=boards.get(uuid) if len(lines) > 1 else None)
    if history.idles:
        windows = np.unique(history.idles, axis=0)[:: math.ceil(len(history.idles) / MAX_IDLES)] / unit_s
        bands = PolyCollection([[(start, 0), (start, 1), (end, 1), (end, 0)] for start, end in windows])
        bands.set(color=IDLE_COLOUR, transform=top.get_xaxis_transform(), zorder=0.6, label="idle window")
        top.add_collection(bands, autolim=False)
    top.set(ylabel="Power, W", ylim=(0, 1.05 * top.get_ylim()[1]))
    top.grid(axis="y")
    top.tick_params(bottom=False)
    _legend(top)

    for lane, task in enumerate(lanes):
        edges = history.edges_s[np.flatnonzero(np.diff(np.r_[False, history.running[task], False]))] / unit_s
        path = np.column_stack([edges[::2], edges[1::2], np.full(len(edges) // 2, math.nan)]).ravel()
        bottom.plot(path, np.full(len(path), lane), color=BLUE, linewidth=8, solid_capstyle="butt")
    name_rows(bottom, lanes)
    return figure


def steps(series: Series) -> Figure | None:
    if not (series := {task: points for task, points in series.items() if points}):
        return None
    others = [str(place) for place in range(1, len(series))]  # side by side, under the largest task
    figure = new_figure(3.8 if others else 2.1)
    mosaic: Any = [["0"] * len(others), others] if others else [["0"]]
    for axes, (task, points) in zip(figure.subplot_mosaic(mosaic).values(), series.items(), strict=True):
        pools = np.array_split(np.array(points, float), min(BINS, len(points)))
        step, energy_mj = np.array([(pool[-1, 0], pool[:, 1].mean()) for pool in pools]).T
        axes.plot(step, energy_mj, marker="o" if len(step) <= FEW_POINTS else "", markersize=3.5)
        axes.set(title=label(task), xlabel="Step", ylabel="mJ with idle")
        axes.set_xlim(left=min(0, step[0]))
        axes.set_ylim(0, 1.15 * energy_mj.max() if energy_mj.max() > 0 else None)
        axes.xaxis.set_major_locator(MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10]))
        axes.xaxis.set_major_formatter("{x:,.0f}")
        axes.grid(axis="y")
    return figure


def by_task(tasks: Mapping[str, Mapping[str, Any]]) -> Figure | None:
    """Each task's joules over the whole run: above idle with their margin, and then the idle share."""
    measured = [(name, figures) for name, figures in tasks.items() if figures["energy_j"] is not None][:MAX_BARS]
    if not measured:
        return None
    figure = new_figure(0.85 + 0.3 * len(measured))
    axes = figure.subplots()
    legend = {}
    for row, (_, figures) in enumerate(measured):
        whole_j, adjusted_mj = figures["energy_j"], figures["idle_adjusted_mj_per_task"]
        if adjusted_mj is None:
            legend["with idle"] = axes.barh(row, whole_j, 0.6, color=GREY)
            end_j, text = whole_j, f"{number(whole_j)} J"
        else:
            above_j, margin_j = figures["invocations"] / 1000 * np.r_[adjusted_mj, figures["margin_mj_per_task"] or 0]
            legend["above idle"] = axes.barh(row, above_j, 0.6, color=BLUE, zorder=2)
            legend["idle share"] = axes.barh(row, whole_j, 0.6, color=PALE)
            axes.errorbar(above_j, row, xerr=margin_j, color=INK, capsize=3, linewidth=1, zorder=3)
            end_j, text = max(whole_j, above_j + margin_j), f"{number(above_j, margin_j)} J above idle"
        axes.annotate(typeset(text), (end_j, row), (6, 0), textcoords="offset points", va="center")
    axes.set(xlabel="Energy over the whole run, J", xmargin=0.35)
    axes.legend(legend.values(), legend.keys(), loc="lower right", bbox_to_anchor=(1, 1), ncols=3, borderaxespad=0)
    name_rows(axes, [name for name, _ in measured])
    return figure


def conditions(history: History, boards: Mapping[str, str]) -> Figure | None:
    if not (readings := {name: lines for name in READINGS if (lines := history.lines(name))}):
        return None
    figure = new_figure(2.1)
    for axes, (reading, lines) in zip(
        figure.subplots(1, len(readings), squeeze=False)[0], readings.items(), strict=True
    ):
        unit_s = _time_axis(axes, history)
        for uuid, (time_s, values) in lines.items():
            axes.plot(time_s / unit_s, values, marker="." if len(values) <= FEW_POINTS else "", label=boards.get(uuid))
        axes.set(title=READINGS[reading], ymargin=0.2)
        axes.grid(axis="y")
    handles, labels = figure.axes[0].get_legend_handles_labels()
    if len(handles) > 1:
        figure.legend(handles, labels, loc="outside upper right", ncols=len(handles), columnspacing=1)
    return figure


def _time_axis(axes: Axes, history: History) -> int:
    """Returns the seconds in its unit."""
    length_s = history.edges_s[-1]
    unit, unit_s = next((each for each in TIME_UNITS if length_s >= 3 * each[1]), TIME_UNITS[-1])
    axes.set(xlabel=f"Time, {unit}", xlim=(0, length_s / unit_s))
    return unit_s


def _legend(axes: Axes) -> None:
    if entries := len(axes.get_legend_handles_labels()[0]):
        axes.legend(loc="lower right", bbox_to_anchor=(1, 1), ncols=entries, borderaxespad=0, columnspacing=1)
