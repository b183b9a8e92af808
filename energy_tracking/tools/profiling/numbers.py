"""Numbers as the profilers and spreadsheets write them, with either decimal mark and any thousands separator."""

from __future__ import annotations

import re
from collections.abc import Iterable
from decimal import Decimal

POINT, COMMA = ".", ","
_OTHER_SEPARATORS = r"\s'\u2019"


def _pattern(mark: str, separator: str) -> re.Pattern[str]:
    between = f"[{separator}{_OTHER_SEPARATORS}]"
    whole = rf"[0-9]{{0,30}}|[1-9][0-9]{{0,2}}(?:{between}[0-9]{{2,3}}){{0,9}}{between}[0-9]{{3}}"
    return re.compile(rf"\+?(?=[{mark}]?[0-9])({whole})(?:[{mark}]([0-9]*))?([eE][+-]?[0-9]{{1,2}})?\s*%?")


_PATTERNS = {POINT: _pattern(POINT, COMMA), COMMA: _pattern(COMMA, POINT)}


def readings(text: str) -> dict[str, Decimal]:
    """Its value under each decimal mark that fits it. 1,234 has two that differ, and "n/a" has none."""
    matches = {mark: pattern.fullmatch(text) for mark, pattern in _PATTERNS.items()}
    return {
        mark: Decimal(f"0{re.sub('[^0-9]', '', match[1])}.{match[2] or ''}{match[3] or ''}")
        for mark, match in matches.items()
        if match
    }


def marks_shown(cells: Iterable[str]) -> set[str]:
    """The decimal marks that some cell leaves no doubt of."""
    return {mark for found in map(readings, set(cells)) if len(found) == 1 for mark in found}
