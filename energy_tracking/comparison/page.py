"""A comparison as a self-contained page, with error bars."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from energy_tracking.comparison import text
from energy_tracking.comparison.difference import CANNOT_TELL, HIGHER, LOWER
from energy_tracking.comparison.side import FIGURES
from energy_tracking.report.page import GREEN, GREY, INK, ORANGE, fill, label, name_rows, new_figure, styled, svg

MAX_CHARTED = 40
COLOURS = {LOWER: GREEN, HIGHER: ORANGE, CANNOT_TELL: GREY}
MARKERS: dict[bool, dict[str, Any]] = {  # by whether the figure is idle-adjusted
    True: {"marker": "o"},
    False: {"marker": "D", "markersize": 5, "markerfacecolor": "white"},
}


def comparison_page(comparison: Mapping[str, Any]) -> str:
    main_rows = {
        run: {
            row["figure"]: row for row in rows if row["task"] == rows[0]["task"] and row["difference_pct"] is not None
        }
        for run, rows in text.rows_by_run(comparison).items()
    }
    charted = [(run, rows) for run, rows in main_rows.items() if rows]
    with styled():
        chart = svg(_differences(charted[:MAX_CHARTED], comparison["baseline"]["name"])) if charted else None
    return fill(
        "comparison.html",
        comparison=comparison,
        simulated=text.SIMULATED,
        chart=chart,
        uncharted=len(charted[MAX_CHARTED:]),
        details=text.details(comparison),
    )


def _differences(runs: Sequence[tuple[str, Mapping[str, text.Row]]], baseline: str) -> Figure:
    """A panel per task and one per sample, with a row for each run."""
    present = [figure for figure in FIGURES if any(figure.key in rows for _, rows in runs)]
    panels = sorted({figure.per_sample for figure in present})
    chart = new_figure(1.1 + 0.42 * len(runs))
    grid = chart.subplots(1, len(panels), sharey=True, squeeze=False, gridspec_kw={"wspace": 0.08})
    for axes, per_sample in zip(grid[0], panels, strict=True):
        axes.axvline(0, color=INK, linewidth=0.8)
        for place, (_, rows) in enumerate(runs):
            for figure in present:
                if figure.per_sample == per_sample and figure.key in rows:
                    _error_bar(axes, place, rows[figure.key], figure.adjusted)
        axes.set(title="Per sample" if per_sample else "Per task", xlabel=f"Against {label(baseline)}", xmargin=0.1)
        axes.xaxis.set_major_formatter(lambda value, _: f"{value:+,.10g}%" if abs(value) > 1e-9 else "0")
        axes.locator_params(axis="x", nbins=6)
        axes.grid(axis="x")
        name_rows(axes, [run for run, _ in runs])
    legend = {
        "above idle": Line2D([], [], color=INK, linestyle="", **MARKERS[True]),
        "with idle": Line2D([], [], color=INK, linestyle="", **MARKERS[False]),
        **{verdict.replace("_", " "): Line2D([], [], color=colour, linewidth=4) for verdict, colour in COLOURS.items()},
    }
    chart.legend(legend.values(), legend.keys(), loc="outside upper right", ncols=len(legend), handlelength=1.2)
    return chart


def _error_bar(axes: Axes, place: int, row: text.Row, adjusted: bool) -> None:
    height = place + (-0.17 if adjusted else 0.17)
    colour = COLOURS[row["verdict"]]
    axes.errorbar(row["difference_pct"], height, xerr=row["margin_pct"], color=colour, capsize=3, **MARKERS[adjusted])
