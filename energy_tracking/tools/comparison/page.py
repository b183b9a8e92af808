"""A comparison as a self-contained page, with error bars."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from matplotlib.figure import Figure

from energy_tracking.report.page import (
    GREEN,
    GREY,
    INK,
    ORANGE,
    WIDE,
    chart,
    fill,
    label,
    name_rows,
    new_figure,
    row_in,
)
from energy_tracking.tools.comparison import text
from energy_tracking.tools.comparison.difference import CANNOT_TELL, HIGHER, LOWER
from energy_tracking.tools.comparison.quality_charts import quality_charts

MAX_CHARTED = 40
COLOURS = {LOWER: GREEN, HIGHER: ORANGE, CANNOT_TELL: GREY}


def comparison_page(comparison: Mapping[str, Any], tracking_uri: str | None = None) -> str:
    """Make the page. The runs' metrics by time are read from the store that they were compared in."""
    headlines = {run["name"]: run["headline"] for run in comparison["runs"]}
    ranked = [(name, headlines[name]) for name in comparison["ranking"] if name in headlines]
    ranked = [(name, headline) for name, headline in ranked if headline["difference_pct"] is not None]
    return fill(
        "comparison.html",
        comparison=comparison,
        verdict=text.verdict(comparison),
        chart=ranked and chart(_differences, ranked[:MAX_CHARTED], comparison["baseline"]["name"]),
        uncharted=len(ranked[MAX_CHARTED:]),
        qualities=quality_charts(comparison, tracking_uri),
        checks=text.check(comparison),
        details=text.details(comparison),
    )


def _differences(width: int, runs: Sequence[tuple[str, text.Row]], baseline: str) -> Figure:
    figure = new_figure(width, 0.7 + row_in(width) * len(runs))
    axes = figure.subplots()
    axes.axvline(0, color=INK, linewidth=0.8)
    for row, (_, headline) in enumerate(runs):
        axes.barh(
            row,
            headline["difference_pct"],
            0.6 if width == WIDE else 0.35,
            xerr=headline["margin_pct"],
            color=COLOURS[headline["verdict"]],
            capsize=3,
        )
    axes.set(xlabel=f"Against {label(baseline)}", xmargin=0.1)
    axes.xaxis.set_major_formatter(lambda value, _: f"{value:+,.10g}%" if abs(value) > 1e-9 else "0")
    axes.locator_params(axis="x", nbins=5)
    axes.grid(axis="x")
    name_rows(axes, [name for name, _ in runs], width)
    return figure
