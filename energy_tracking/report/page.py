"""Fills the templates, and turns figures into inline SVG. Whatever a user has named stays text in both."""

from __future__ import annotations

import contextlib
import io
import re
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import jinja2
import matplotlib.style
from markupsafe import Markup
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from energy_tracking.record.sheet import typeset

WIDTH_IN = 8.6  # 860 px, which MLflow's frame shows without scaling
MAX_LABEL = 26
BLUE, ORANGE, GREEN, GREY, PALE, INK = "#2166ac", "#d9730d", "#1b7f4b", "#8a939e", "#dde2e8", "#1f2933"
STYLE = {
    "svg.fonttype": "none",
    "svg.hashsalt": "energy",
    "text.parse_math": False,
    "font.family": "sans-serif",
    "font.sans-serif": ["Arial", "Helvetica", "Liberation Sans", "DejaVu Sans"],
    "font.size": 9,
    "text.color": INK,
    "axes.labelcolor": INK,
    "axes.titlesize": 9,
    "axes.titlelocation": "left",
    "axes.edgecolor": GREY,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "axes.formatter.useoffset": False,
    "axes.formatter.limits": (-5, 9),
    "axes.prop_cycle": matplotlib.rcsetup.cycler(
        color=[BLUE, ORANGE, GREEN, "#b2182b", "#762a83", "#0e9aa7", "#8c510a", "#4d4d4d"]
    ),
    "grid.color": "#eceff3",
    "legend.frameon": False,
    "lines.linewidth": 1.3,
    "xtick.color": GREY,
    "ytick.color": GREY,
    "xtick.labelcolor": INK,
    "ytick.labelcolor": INK,
}

_templates = jinja2.Environment(
    loader=jinja2.PackageLoader("energy_tracking.report"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_templates.filters |= {"typeset": typeset, "sheet": lambda sheet: Markup(sheet._replace(title="").html())}


def fill(template: str, **content: Any) -> str:
    page = _templates.get_template(template).render(content)
    return page.encode(errors="replace").decode()  # a name may hold half a surrogate pair


@contextlib.contextmanager
def styled() -> Iterator[None]:
    """For the making of figures, whatever the user's own settings."""
    with matplotlib.style.context(STYLE, after_reset=True), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # the browser's fonts draw the text, not Matplotlib's
        yield


def new_figure(height_in: float) -> Figure:
    return Figure(figsize=(WIDTH_IN, height_in), layout="constrained")


def svg(figure: Figure) -> Markup:
    output = io.StringIO()
    figure.savefig(output, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    element = output.getvalue().partition("<svg")[2]
    return Markup("<svg" + re.sub(r' xmlns(:\w+)?="[^"]*"', "", element, count=2))


def name_rows(axes: Axes, names: Sequence[str]) -> None:
    axes.set_yticks(range(len(names)), list(map(label, names)))
    axes.set_ylim(max(1, len(names)) - 0.4, -0.6)
    axes.tick_params(left=False)
    axes.spines["left"].set_visible(False)


def label(name: str) -> str:
    """Short enough for an axis, with both ends kept, since names often differ only in one of them."""
    name = "".join(character if character.isprintable() else " " for character in name)
    half = MAX_LABEL // 2
    return name if len(name) <= MAX_LABEL else f"{name[: half - 1]}…{name[-half:]}"
