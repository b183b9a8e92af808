"""What the package prints. All of it goes to stderr, which leaves stdout to the job."""

from __future__ import annotations

import contextlib
import io
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextvars import ContextVar

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

WIDTH = 120
# Control codes, the marks that reorder a line, and the surrogates that stand for bytes which could not be decoded.
_UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")

_display: ContextVar[Callable[[object], object] | None] = ContextVar("display", default=None)


def printable(name: str) -> str:
    """Spell out, as Python would, each character that could steer a terminal or cannot be written as UTF-8."""
    return _UNPRINTABLE.sub(lambda found: found[0].encode("unicode_escape").decode(), name)


def say(text: str) -> None:
    with contextlib.suppress(OSError, ValueError):  # a closed pipe is no reason to fail a job
        print(text, file=sys.stderr, flush=True)


def show(table: object) -> None:
    """A run's closing table."""
    if display := _display.get():
        display(table)
    else:
        say(str(table))


@contextlib.contextmanager
def showing_with(display: Callable[[object], object]) -> Iterator[None]:
    """Hand this thread's tables to that function meanwhile, as for a notebook to draw."""
    token = _display.set(display)
    try:
        yield
    finally:
        _display.reset(token)


@contextlib.contextmanager
def stdout_to_stderr() -> Iterator[int | None]:
    """Holds for child processes too. Yields the real stdout's descriptor."""
    if sys.stdout is None or sys.stderr is None:  # our caller has closed it
        yield None
        return
    stdout = os.dup(1)
    os.dup2(2, 1)
    try:
        yield stdout
    finally:
        sys.stdout.flush()
        os.dup2(stdout, 1)
        os.close(stdout)


def table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Plain ASCII rules, for log files. The first column holds names and the others figures."""
    grid = Table(box=box.MARKDOWN, show_edge=False, pad_edge=False)
    for index, heading in enumerate(headings):
        grid.add_column(Text(_printable_lines(heading)), justify="right" if index else "left", overflow="fold")
    for row in rows:
        # As Text, so that a task named "[bold]" is not markup.
        grid.add_row(*(Text(_printable_lines(cell)) for cell in row))
    output = io.StringIO()
    Console(file=output, width=WIDTH, color_system=None, force_jupyter=False).print(grid)
    return "\n".join(line.rstrip() for line in output.getvalue().splitlines())


def _printable_lines(text: str) -> str:
    return "\n".join(printable(line) for line in text.split("\n"))
