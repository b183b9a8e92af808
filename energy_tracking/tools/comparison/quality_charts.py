"""Draws the user's metrics against energy: on the way, and where each side ended."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from markupsafe import Markup
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from energy_tracking.analysis.data import Floats
from energy_tracking.errors import InputError
from energy_tracking.export.stored import Store, StoredRun
from energy_tracking.report.page import GREY, INK, WIDE, chart, label, new_figure, pareto_front
from energy_tracking.tools.comparison.text import Row

MAX_SIDES, MAX_REPEATS = 8, 5  # that get lines. There are as many colours as sides
MAX_POINTS = 400  # of one line


class QualityCharts(NamedTuple):
    """The two charts of one metric."""

    metric: str
    curves: Markup | None
    finals: Markup | None
    undrawn: int
    has_front: bool


class _Line(NamedTuple):
    """One run's metric against its energy."""

    place: int  # of its side in the ranking
    energy_j: Floats
    value: Floats


def quality_charts(comparison: Mapping[str, Any], tracking_uri: str | None) -> list[QualityCharts]:
    """Draw each metric that the comparison shows, for the sides that it ranks."""
    by_name = {side["name"]: side for side in (comparison["baseline"], *comparison["runs"])}
    sides = [by_name[name] for name in comparison["ranking"]]
    if not (sides and comparison["metrics"]):
        return []
    store, until = Store(tracking_uri), comparison["until"]
    opened = functools.cache(lambda run_id: store.opened(store.find(run_id)))
    energy = f"{'Simulated energy' if comparison['simulated'] else 'Energy'}, J"
    charts = []
    for metric, about in comparison["metrics"].items():
        lines = []
        for place, side in enumerate(sides[:MAX_SIDES]):
            for run_id in side["run_ids"][:MAX_REPEATS]:
                with contextlib.suppress(InputError):  # it counts as not drawn
                    lines += _lines(place, opened(run_id), metric)
        goal = until["value"] if until and until["metric"] == metric else None
        curves = chart(_curves, sides, lines, metric, energy, goal) if lines else None
        finals = chart(_finals, sides, metric, energy, about["higher_is_better"])
        undrawn = sum(side["repeats"] for side in sides) - len(lines)
        charts.append(QualityCharts(metric, curves, finals, undrawn, about["higher_is_better"] is not None))
    return charts


def _lines(place: int, run: StoredRun, metric: str) -> list[_Line]:
    history, used = run.history(metric), run.cumulative()
    if used is None or not len(history.value):
        return []
    thinned = slice(None, None, -1 - len(history.value) // MAX_POINTS)  # from the end, so that the last one stays
    return [_Line(place, used.energy_at_j(history.unix_s[thinned]), history.value[thinned])]


def _curves(
    width: int, sides: Sequence[Row], lines: Sequence[_Line], metric: str, energy: str, goal: float | None
) -> Figure:
    figure = new_figure(width, 3.2)
    axes, handles = figure.subplots(), {}
    for place, energy_j, value in lines:
        (handles[place],) = axes.plot(energy_j, value, color=f"C{place}", marker="o", markevery=[0], markersize=4)
    drawn, names = list(handles.values()), [label(sides[place]["name"]) for place in handles]
    if goal is not None:
        drawn.append(axes.axhline(goal, color=INK, linewidth=0.8, linestyle="--"))
        names.append("target")
    axes.legend(drawn, names, loc="best")
    _name_axes(axes, width, f"{energy}, so far", metric)
    return figure


def _finals(width: int, sides: Sequence[Row], metric: str, energy: str, higher_is_better: bool | None) -> Figure | None:
    points = {
        place: (side["total_j"], side["metrics"][metric])
        for place, side in enumerate(sides)
        if side["total_j"] is not None and side["metrics"].get(metric) is not None
    }
    if not points:
        return None
    figure = new_figure(width, 3.2)
    axes, handles, names = figure.subplots(), [], []
    if higher_is_better is not None:
        front = pareto_front(points.values(), lambda point: (point[0], -point[1] if higher_is_better else point[1]))
        style: dict[str, Any] = {"color": INK, "linewidth": 0.8, "fillstyle": "none", "markersize": 11}
        handles, names = axes.plot(*zip(*front, strict=True), "o-", drawstyle="steps-post", **style), ["Pareto front"]
    for place, point in points.items():
        dots = axes.plot(*point, "o", color=f"C{place}" if place < MAX_SIDES else GREY)
        if place < MAX_SIDES:
            handles, names = [*handles, *dots], [*names, label(sides[place]["name"])]
    axes.legend(handles, names, loc="best")
    axes.margins(0.12)
    _name_axes(axes, width, f"{energy}, in all", f"last {metric}")
    return figure


def _name_axes(axes: Axes, width: int, energy: str, metric: str) -> None:
    axes.set(xlabel=f"{energy}, idle included", ylabel=label(metric))
    axes.set_xlim(left=0)
    axes.locator_params(axis="x", nbins=8 if width == WIDE else 4)
    axes.grid()
