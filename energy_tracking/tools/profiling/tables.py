"""Finds the tables in a profiler's CSV or JSON, also after a spreadsheet has saved it or among other output."""

from __future__ import annotations

import contextlib
import csv
import functools
import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from decimal import Decimal

from energy_tracking import console
from energy_tracking.errors import InputError
from energy_tracking.tools.profiling.numbers import POINT, marks_shown, readings

DELIMITERS = ",;\t|"
# A line with two of these is a header. Tables of kinds that are not read must be known too, as they end the one before.
NAMES = {"name", "kernel name", "range", "operation"}
LANDMARKS = NAMES | {"time", "total time", "duration", "count", "id", "metric name"}
TOTALS = ("total", "sum", "grand total")  # rows that people add
TIMES, COUNTS = ("total time", "duration", "gpu__time_duration.sum"), ("instances", "num calls")
ROUNDING = Decimal("0.002")
NS_PER_UNIT = {
    **dict.fromkeys(("ns", "nsec", "nsecond"), 1),
    **dict.fromkeys(("us", "\N{GREEK SMALL LETTER MU}s", "usec", "usecond"), 10**3),
    **dict.fromkeys(("ms", "msec", "msecond"), 10**6),
    **dict.fromkeys(("s", "sec", "second", "seconds"), 10**9),
}
_HEADING = re.compile(r"(.*?) ?(?:[(\[]([^()\[\]]*)[)\]])?", re.DOTALL)
_FIGURES = re.compile(r"instances|num calls|metric value|minimum|maximum|average|.*__.*")
_AGAIN = "Export the table again with the profiler."


@dataclass(frozen=True)
class Line:
    """One line of a profiler's table."""

    number: int
    cells: dict[str, str]  # by heading, in lower case and without its unit

    def __call__(self, column: str) -> str:
        return self.cells.get(column, "")


@dataclass
class Table:
    """A table that a profiler printed or saved, with the unit of each column."""

    origin: str
    units: dict[str, str]  # by heading
    lines: list[Line]
    given_mark: str | None = None
    likely_mark: str | None = None  # where none of its numbers shows one
    place: str = "line"

    def has(self, *columns: str) -> bool:
        return self.units.keys() >= set(columns)

    def error(self, line: Line, problem: str, remedy: str = _AGAIN) -> InputError:
        return InputError(f"{self.origin}, {self.place} {line.number}: {problem}. {remedy}")

    def number(self, line: Line, column: str, whole: bool = False) -> Decimal:
        text = line(column)
        if not (found := readings(text)):
            raise self.error(line, f"{column!r} holds {text[:40]!r}, which is no amount")
        if len(set(found.values())) == 1:
            return next(iter(found.values()))
        if self.given_mark:
            return found[self.given_mark]
        shown = self._marks.get(column) or set().union(*self._marks.values())
        mark = next(iter(shown)) if len(shown) == 1 else None if shown or whole else self.likely_mark
        if mark and not (whole and found[mark] % 1):
            return found[mark]
        if whole:
            return max(found.values())
        raise self.error(
            line,
            f"{text!r} is ambiguous: it is {' or '.join(map(str, sorted(found.values())))}, and the table's other "
            "numbers do not show which is the decimal mark",
            "Give --decimal-mark with . or , to say.",
        )

    def count(self, line: Line, column: str) -> int:
        if (value := self.number(line, column, whole=True)) != int(value):
            raise self.error(line, f"{column!r} holds {line(column)!r}, which is no count")
        return int(value)

    def ns(self, line: Line, column: str, unit: str, whole: bool = True) -> Decimal:
        """`whole` is for a time that the profiler gives in whole nanoseconds, as it does all but means."""
        if (scale := NS_PER_UNIT.get(unit.casefold())) is None:
            raise self.error(
                line, f"{column!r} has {f'the unit {unit!r}' if unit else 'no unit'}, and not ns, us, ms or s"
            )
        return scale * self.number(line, column, whole and scale == 1)

    @functools.cached_property
    def _marks(self) -> dict[str, set[str]]:
        # Not from text, such as a host's address or the compute capability.
        columns = [column for column, unit in self.units.items() if unit or _FIGURES.fullmatch(column)]
        return {column: marks_shown(line(column) for line in self.lines) for column in columns}


def csv_tables(text: str, origin: str, mark: str | None = None) -> list[Table]:
    # ncu starts its own lines with two equals signs.
    lines = ["" if line.startswith("==") else line for line in re.split(r"\r\n?|\n", text)]
    starts = [(index, delimiter) for index, line in enumerate(lines) if (delimiter := _header_delimiter(line))]
    ends = [*(start for start, _ in starts), len(lines)][1:]
    tables = []
    for (start, delimiter), end in zip(starts, ends, strict=True):
        (_, header), *rows = _rows(lines[start:end], start, delimiter, origin)
        tables.append(table := _table(origin, header, rows))
        table.given_mark, table.likely_mark = mark, POINT if delimiter == "," else None
        _drop_total(table)
    return tables


def json_tables(text: str, origin: str) -> list[Table]:
    """Each is a list of objects. nsys prints one for each report, with lines of progress between."""
    tables = []
    for start in re.finditer(r"^[ \t]*(?=\[\s*\{)", text, re.MULTILINE):
        try:
            rows, _ = json.JSONDecoder().raw_decode(text, start.end())
        except (ValueError, RecursionError) as error:
            raise InputError(f"{origin} is not valid JSON ({error}). It may be cut short. {_AGAIN}") from error
        if not all(isinstance(row, dict) for row in rows):
            raise InputError(f"{origin} holds a list that is not of rows. {_AGAIN}")
        header = list(dict.fromkeys(key for row in rows for key in row))
        cells = [["" if row.get(key) is None else str(row[key]) for key in header] for row in rows]
        tables.append(table := _table(origin, header, list(enumerate(cells, 1))))
        table.given_mark, table.place = POINT, "row"
    return tables


def _heading(cell: str) -> tuple[str, str]:
    match = _HEADING.fullmatch(" ".join(cell.casefold().split()))
    assert match
    return match[1], match[2] or ""


def _header_delimiter(line: str) -> str | None:
    if re.match(r'"?[0-9]', line):  # as nearly every row does, and splitting is slow
        return None
    for delimiter in DELIMITERS:
        if len(LANDMARKS & {_heading(cell[:80].strip(' "'))[0] for cell in line.split(delimiter)}) >= 2:
            return delimiter
    return None


def _rows(lines: Sequence[str], skipped: int, delimiter: str, origin: str) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    try:
        for cells in reader:
            yield skipped + reader.line_num, cells
    except csv.Error as error:
        raise InputError(f"{origin}, line {skipped + reader.line_num}: {error}. {_AGAIN}") from error
    if (last := next(filter(None, reversed(lines)))).count('"') % 2 and delimiter in last:
        raise InputError(f"{origin} is cut short inside a quoted cell. {_AGAIN}")


def _table(origin: str, header: Sequence[str], rows: Sequence[tuple[int, Sequence[str]]]) -> Table:
    headings = [_heading(cell) for cell in header]
    table = Table(origin, dict(headings), [])
    names = [name for name, _ in headings]
    for name in (LANDMARKS | {"instances", "num calls", "metric value"}) & set(names):
        if names.count(name) > 1:
            raise InputError(f"{origin} is ambiguous: it has {names.count(name)} columns named {name!r}. Keep one.")
    for number, raw in rows:
        cells = [cell.replace("\N{NO-BREAK SPACE}", " ").strip() for cell in raw]
        line, filled = Line(number, dict(zip(names, cells, strict=False))), list(filter(None, cells))
        if not filled or (len(filled) == 1 and not readings(filled[0]) and filled[0].casefold() not in NS_PER_UNIT):
            continue  # a title, a note or a line of progress
        if _is_total(line, filled[0]):
            continue
        if any(cells[len(names) :]):
            raise table.error(
                line, f"it has {len(cells)} cells under {len(names)} headings, so a delimiter is unquoted"
            )
        table.lines.append(line)
    return table


def _is_total(line: Line, label: str) -> bool:
    """A kernel may be named so too, but has a mean."""
    name = next(filter(None, map(line, NAMES)), None)
    if name is None:
        return label.casefold() in TOTALS
    return name.casefold() in TOTALS and "avg" in line.cells and not line("avg")


def _drop_total(table: Table) -> None:
    """Whatever it is called, a row of totals is the first or the last, and the sum of the rest."""
    time = next(filter(table.has, TIMES), TIMES[0])
    lines = [line for line in table.lines if readings(line(time))]
    for line, rest in ((lines[-1], lines[:-1]), (lines[0], lines[1:])) if len(lines) > 1 else ():
        with contextlib.suppress(InputError):  # which the table's reader raises again, if the cell matters
            if _is_sum(table, line, rest, time) and _stands_apart(table, line, rest):
                console.say(f"energy-tracking: line {line.number} of {table.origin} is a total, and is left out.")
                table.lines.remove(line)
                return


def _is_sum(table: Table, line: Line, rest: Sequence[Line], column: str) -> bool:
    whole = left = table.number(line, column)
    for each in rest:
        if (left := left - table.number(each, column)) < -ROUNDING * whole:
            return False
    return left <= ROUNDING * whole


def _stands_apart(table: Table, line: Line, rest: Sequence[Line]) -> bool:
    """From a kernel that happens to take as long as all the others together."""
    if table.units.get("time") == "%" and readings(line("time")):
        return table.number(line, "time") > 75  # such a kernel has 50
    has_gap = any(not line(column) and all(each(column) for each in rest) for column in table.units)
    counts_all = len(rest) > 1 and any(_is_sum(table, line, rest, count) for count in filter(table.has, COUNTS))
    return has_gap or counts_all or any(line(name).casefold().rstrip("s: ") in TOTALS for name in NAMES)
