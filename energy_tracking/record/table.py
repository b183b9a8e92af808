"""A table of figures with its title and note, for a terminal, a notebook or a pull request."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterable, Sequence
from html import escape
from typing import NamedTuple

from energy_tracking import console
from energy_tracking.record.names import CHECKPOINT, is_step


class Table(NamedTuple):
    """The first column holds names, and the others figures. Each line of the note is a paragraph.

    A heading may have two lines, which keeps a column narrow.
    """

    title: str
    headings: Sequence[str] = ()
    rows: Sequence[Sequence[str]] = ()
    note: str = ""

    def text(self) -> str:
        table = console.table(self.headings, self.rows) if self.rows else ""
        return "\n".join(filter(None, [self.title, table, self.note]))

    def html(self, labelled: bool = False) -> str:
        """With `labelled`, each cell holds its heading too, for a narrow page that shows a row as a card."""
        labels = [f' data-label="{_html_text(" ".join(heading.split()))}"' * labelled for heading in self.headings]
        head, body = _html_row("th", self.headings, ()), "".join(_html_row("td", row, labels) for row in self.rows)
        parts = [
            f"<p><b>{_html_text(self.title)}</b></p>" if self.title else "",
            f"<table><thead>{head}</thead><tbody>{body}</tbody></table>" if self.rows else "",
            *(f"<p>{_html_text(line)}</p>" for line in self.note.splitlines()),
        ]
        # Jupyter takes what lies between two dollar signs for mathematics, except under these classes.
        return f'<div class="sheet tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>'

    def markdown(self) -> str:
        rule = "|---" + "|--:" * (len(self.headings) - 1) + "|"
        table = "\n".join([_markdown_row(self.headings), rule, *map(_markdown_row, self.rows)]) if self.rows else ""
        title = f"**{markdown_text(self.title)}**" if self.title else ""
        return "\n\n".join(filter(None, [title, table, *map(markdown_text, self.note.splitlines())]))


def call(task: str | None) -> str:
    """What to call one of a task's invocations."""
    return "save" if task == CHECKPOINT else "step" if is_step(task or "") else "call"


def invocation(task: str) -> str:
    """Likewise, with the task's name."""
    return f"call of {task}" if call(task) == "call" else f"{task} {call(task)}"


def typeset(text: str) -> str:
    """Terminals and log files get ASCII, and pages the proper sign."""
    return text.replace(" +- ", " ± ")


def markdown_text(text: str) -> str:
    """One line, in which nothing is markup. An @ is a mention only at the start of a word."""
    return re.sub(r"[\\`*\[\]<>|~&$#]|(?<![^\W_])[_@]|_(?![^\W_])", r"\\\g<0>", typeset(" ".join(text.split())))


def _html_text(text: str) -> str:
    indent = len(text) - len(text.lstrip(" "))
    return "&ensp;" * indent + escape(typeset(text[indent:])).replace("\n", "<br>")


def _html_row(tag: str, cells: Iterable[str], labels: Iterable[str]) -> str:
    labelled = zip(cells, itertools.chain(labels, itertools.repeat("")), strict=False)
    return "<tr>" + "".join(f"<{tag}{label}>{_html_text(cell)}</{tag}>" for cell, label in labelled) + "</tr>"


def _markdown_row(cells: Iterable[str]) -> str:
    return "| " + " | ".join(map(markdown_text, cells)) + " |"
