"""Fills the templates, and turns figures into inline SVG. Whatever a user has named stays text in both."""

from __future__ import annotations

import contextlib
import io
import re
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import jinja2
import matplotlib.style
from markupsafe import Markup, escape
from matplotlib.axes import Axes
from matplotlib.backends.backend_svg import FigureCanvasSVG
from matplotlib.figure import Figure
from matplotlib.layout_engine import TightLayoutEngine
from rich.cells import cell_len, set_cell_size

from energy_tracking.record.table import typeset

T = TypeVar("T")

# In pixels, for MLflow's frame and for a phone. Each chart is drawn at both, as its text would shrink with it.
WIDE, NARROW = 860, 350
PX_PER_IN = 96
MAX_LABEL = 32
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
    "axes.titley": 1,  # or a place is sought for it at every pass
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
_templates.filters |= {"typeset": typeset, "table": lambda table: Markup(table._replace(title="").html(labelled=True))}


def _commands(text: str) -> Markup:
    """Set as code the commands that a message quotes."""
    return Markup(re.sub(r"`(energy-tracking [^`]*)`", r"<code>\1</code>", str(escape(text))))


_templates.filters["commands"] = _commands


def fill(template: str, **content: Any) -> str:
    page = _templates.get_template(template).render(content)
    return page.encode(errors="replace").decode()  # a name may hold half a surrogate pair


@contextlib.contextmanager
def _styled() -> Iterator[None]:
    """For the making of figures, whatever the user's own settings."""
    with matplotlib.style.context(STYLE, after_reset=True), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # the browser's fonts draw the text, not Matplotlib's
        yield


def new_figure(width: int, height_in: float) -> Figure:
    """The job waits for its report, and a tight layout takes half as long as a constrained one."""
    return Figure(figsize=(width / PX_PER_IN, height_in), layout=TightLayoutEngine(pad=0.4, h_pad=0.7, w_pad=1))


def chart(draw: Callable[..., Figure | None], *content: Any) -> Markup | None:
    """`draw` takes a width and the content, and gives None if there is nothing to draw."""
    with _styled():
        wide, narrow = (draw(width, *content) for width in (WIDE, NARROW))
        return _svg(wide, "wide") + _svg(narrow, "narrow") if wide and narrow else None


def _svg(figure: Figure, kind: str) -> Markup:
    output, metadata = io.StringIO(), dict.fromkeys(("Creator", "Date", "Format", "Type"))
    # `savefig` would draw it twice.
    FigureCanvasSVG(figure).print_svg(output, metadata=metadata)  # type: ignore[no-untyped-call]
    element = output.getvalue().partition("<svg")[2]
    return Markup(f'<svg class="{kind}"' + re.sub(r' xmlns(:\w+)?="[^"]*"', "", element, count=2))


def pareto_front(items: Iterable[T], costs: Callable[[T], tuple[float, float]]) -> list[T]:
    """Pick those that no other beats in both of two costs, in the order of the first."""
    front: list[T] = []
    for item in sorted(items, key=costs):
        if not front or costs(item)[1] < costs(front[-1])[1]:
            front.append(item)
    return front


def name_rows(axes: Axes, names: Sequence[str], width: int) -> None:
    """Beside the rows or, where there is no room, above each."""
    axes.set_yticks(range(len(names)), [label(name) * (width == WIDE) for name in names])
    for row, name in enumerate(names if width == NARROW else ()):
        beside: dict[str, Any] = {"xycoords": ("axes fraction", "data"), "textcoords": "offset points"}
        axes.annotate(label(name), (0, row), (0, 7), **beside).set_in_layout(False)
    axes.set_ylim(max(1, len(names)) - 0.5, -0.6 if width == WIDE else -0.8)
    axes.tick_params(left=False)
    axes.spines["left"].set_visible(False)


def row_in(width: int) -> float:
    """The height of a row that `name_rows` names."""
    return 0.26 if width == WIDE else 0.4


def label(name: str) -> str:
    """Short enough for an axis, with both ends kept, since names often differ only in one of them."""
    name = "".join(character if character.isprintable() else " " for character in name)
    if cell_len(name) <= MAX_LABEL:  # in which a Japanese character counts twice
        return name
    start, reversed_end = set_cell_size(name, MAX_LABEL // 2 - 1), set_cell_size(name[::-1], MAX_LABEL // 2)
    return f"{start.rstrip()}…{reversed_end.rstrip()[::-1]}"
