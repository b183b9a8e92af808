"""A table of figures with its title and note, for a terminal, a notebook or a pull request."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterable, Sequence
from html import escape
from typing import NamedTuple

from energy_tracking import console
from energy_tracking.record.names import CHECKPOINT, is_step

_FIGURE_WITH_MARGIN = re.compile(r"\d(?:[\d,.]*\d)? \+- \d(?:[\d,.]*\d)?")
_WORD = re.compile(r"([\w:/.@%?=+#-]*[\w:/])")
_LINK_OR_EMOJI = re.compile(r"://|www\.|@\w|:[\w+-]+:", re.IGNORECASE)
_MARKUP = re.compile(r"[\\`*\[\]<>|~&$#]|(?<![^\W_])_|_(?![^\W_])")


class Table(NamedTuple):
    """The first column holds names, and the others figures. Each line of the note is a paragraph.

    A heading may have two lines, which keeps a column narrow.
    """

    title: str
    headings: Sequence[str] = ()
    rows: Sequence[Sequence[str]] = ()
    note: str = ""
    names: Sequence[str] = ()  # what a user has named, besides the first column, that it may mention

    def typeset(self, text: str) -> str:
        """Give the margins in one of its cells or paragraphs their proper sign."""
        return typeset(text, [*self.names, *(row[0] for row in self.rows)])

    def text(self) -> str:
        table = console.table(self.headings, self.rows) if self.rows else ""
        return "\n".join(filter(None, [self.title, table, self.note]))

    def html(self, labelled: bool = False) -> str:
        """With `labelled`, each cell holds its heading too, for a narrow page that shows a row as a card."""
        labels = [f' data-label="{_html_text(" ".join(heading.split()))}"' * labelled for heading in self.headings]
        head = _html_row("th", self.headings, ())
        body = "".join(_html_row("td", map(self.typeset, row), labels) for row in self.rows)
        parts = [
            f"<p><b>{_html_text(self.title)}</b></p>" if self.title else "",
            f"<table><thead>{head}</thead><tbody>{body}</tbody></table>" if self.rows else "",
            *(f"<p>{_html_text(line)}</p>" for line in self.typeset(self.note).splitlines()),
        ]
        # Jupyter takes what lies between two dollar signs for mathematics, except under these classes.
        return f'<div class="sheet tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>'

    def markdown(self) -> str:
        rule = "|---" + "|--:" * (len(self.headings) - 1) + "|"
        rows = [_markdown_row(map(self.typeset, row)) for row in self.rows]
        table = "\n".join([_markdown_row(self.headings), rule, *rows]) if rows else ""
        title = f"**{markdown_text(self.title)}**" if self.title else ""
        return "\n\n".join(filter(None, [title, table, *map(markdown_text, self.typeset(self.note).splitlines())]))


def call(task: str | None) -> str:
    """What to call one of a task's invocations."""
    return "save" if task == CHECKPOINT else "step" if is_step(task or "") else "call"


def invocation(task: str) -> str:
    """Likewise, with the task's name."""
    if call(task) == "call":
        return f"call of {task}"
    return task if task.endswith("step") else f"{task} {call(task)}"


def typeset(text: str, names: Iterable[str] = ()) -> str:
    """Give each margin the sign of a page, where a terminal gets ASCII. What is in one of `names` is no margin."""
    if " +- " not in text:
        return text
    in_names = set(_FIGURE_WITH_MARGIN.findall("\n".join(names)))
    return _FIGURE_WITH_MARGIN.sub(
        lambda found: found[0] if found[0] in in_names else found[0].replace("+-", "±"), text
    )


def markdown_text(text: str) -> str:
    """Give one line, in which nothing is markup.

    Renderers make links, mentions and emoji even of escaped text, but not of code. So such words are set as code.
    """
    parts = _WORD.split(" ".join(text.split()))
    return "".join(f"`{part}`" if _LINK_OR_EMOJI.search(part) else _MARKUP.sub(r"\\\g<0>", part) for part in parts)


def _html_text(text: str) -> str:
    indent = len(text) - len(text.lstrip(" "))
    return "&ensp;" * indent + escape(text[indent:]).replace("\n", "<br>")


def _html_row(tag: str, cells: Iterable[str], labels: Iterable[str]) -> str:
    labelled = zip(cells, itertools.chain(labels, itertools.repeat("")), strict=False)
    return "<tr>" + "".join(f"<{tag}{label}>{_html_text(cell)}</{tag}>" for cell, label in labelled) + "</tr>"


def _markdown_row(cells: Iterable[str]) -> str:
    return "| " + " | ".join(map(markdown_text, cells)) + " |"
