"""What the package prints. All of it goes to stderr, which leaves stdout to the job."""

from __future__ import annotations

import contextlib
import io
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextvars import ContextVar

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

WIDTH = 120

_display: ContextVar[Callable[[object], object] | None] = ContextVar("display", default=None)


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
        grid.add_column(Text(heading), justify="right" if index else "left", overflow="fold")
    for row in rows:
        grid.add_row(*map(Text, row))  # as Text, so that a task named "[bold]" is not markup
    output = io.StringIO()
    Console(file=output, width=WIDTH, color_system=None, force_jupyter=False).print(grid)
    return "\n".join(line.rstrip() for line in output.getvalue().splitlines())
