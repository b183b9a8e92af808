"""Reads nsys's SQLite export. Unlike `nsys stats`, this can keep to some invocations of a task, and needs no nsys."""

from __future__ import annotations

import bisect
import contextlib
import sqlite3
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from energy_tracking.errors import InputError
from energy_tracking.record.profile import Kernel, Profile, Range, largest_first, summed
from energy_tracking.recorder.handoff import parse_steps
from energy_tracking.recorder.ranges import CANCELLED, CAPTURE, DOMAIN
from energy_tracking.tools.profiling.nsys_tables import cuda_calls, range_name

KERNELS, CALLS, EVENTS = "CUPTI_ACTIVITY_KIND_KERNEL", "CUPTI_ACTIVITY_KIND_RUNTIME", "NVTX_EVENTS"
MARK, RANGES, NEW_DOMAIN = 34, (59, 60, 70, 71), 75  # NVTX event types
THREAD_BITS = 24  # below a process's, in a global id


class Event(NamedTuple):
    """A kernel, copy or range in an nsys database."""

    process: int
    name: str
    start_ns: int
    end_ns: int
    number: int | None  # a task's step, or what ties a call to the kernels that it launched


def read_database(path: Path, origin: object, task: str | None = None, steps: str = ":") -> Profile:
    """With a task, only what the host began during those of its invocations, whenever the GPU ran it."""
    try:
        with contextlib.closing(sqlite3.connect(f"{path.absolute().as_uri()}?mode=ro", uri=True)) as connection:
            connection.text_factory = lambda text: text.decode(errors="replace")
            return _profile(_Database(connection, origin), task, steps)
    except (sqlite3.Error, TypeError) as error:
        raise InputError(f"{origin} cannot be read ({error}). Export it again with `nsys export -t sqlite`.") from error


def _profile(database: _Database, task: str | None, steps: str) -> Profile:
    ranges, calls, kernels = database.ranges(), database.calls(), database.kernels()
    if task is None:
        ranges = _Windows(each for each in ranges if each.name == CAPTURE).clipped(ranges)
    else:
        numbers = parse_steps(steps)
        windows = _Windows(
            each for each in ranges if each.name == task and each.number is not None and each.number in numbers
        )
        ranges = windows.clipped(filter(windows.end_of, ranges))
        launches = list(filter(windows.end_of, calls))
        launched = {(call.process, call.number) for call in launches}
        calls, kernels = iter(launches), (each for each in kernels if (each.process, each.number) in launched)
    return Profile(
        "nsys",
        task,
        steps if task else None,
        summed(Kernel, _figures(kernels)),
        cuda_calls(_figures(calls)),
        _range_rows(each for each in ranges if each.name != CAPTURE),
    )


class _Windows:
    """Stretches of time in each process."""

    def __init__(self, events: Iterable[Event]) -> None:
        self._starts: dict[int, list[int]] = defaultdict(list)
        self._ends: dict[int, list[int]] = defaultdict(list)  # the latest so far, as they may overlap
        for event in sorted(events, key=lambda event: event.start_ns):
            self._starts[event.process].append(event.start_ns)
            self._ends[event.process].append(max([event.end_ns, *self._ends[event.process][-1:]]))

    def end_of(self, event: Event) -> int | None:
        """The end of the one in which the event began."""
        index = bisect.bisect_right(self._starts[event.process], event.start_ns) - 1
        return end_ns if index >= 0 and (end_ns := self._ends[event.process][index]) >= event.start_ns else None

    def clipped(self, events: Iterable[Event]) -> list[Event]:
        """nsys gives a range that is open when the capture stops an end far in the future."""
        return [event._replace(end_ns=min(event.end_ns, self.end_of(event) or event.end_ns)) for event in events]


class _Database:
    """Reads the SQLite export of an nsys report."""

    def __init__(self, connection: sqlite3.Connection, origin: object) -> None:
        self._connection = connection
        self._tables = {name for (name,) in connection.execute("SELECT name FROM sqlite_master WHERE type = 'table'")}
        if "StringIds" not in self._tables:
            raise InputError(f"{origin} is a SQLite database, but not one of nsys's. Give the file that it exported.")

    def kernels(self) -> Iterator[Event]:
        return self._cuda_events(KERNELS, "globalPid", "demangledName")

    def calls(self) -> Iterator[Event]:
        return self._cuda_events(CALLS, "globalTid", "nameId")

    def ranges(self) -> list[Event]:
        """Without those that were cancelled."""
        events = list(
            self._select(
                EVENTS,
                f"eventType, domainId, globalTid >> {THREAD_BITS}, coalesce(value, text, ''), start, end, int64Value",
                "textId",
            )
        )
        domains = {(process, domain): name for kind, domain, process, name, *_ in events if kind == NEW_DOMAIN}
        last_ns = max((end_ns or start_ns for *_, start_ns, end_ns, _ in events), default=0)
        ranges, marks = [], defaultdict(list)
        for kind, domain_id, process, name, start_ns, end_ns, payload in events:
            domain = domains.get((process, domain_id), "")
            step = payload if domain == DOMAIN else None
            if kind in RANGES:
                ranges.append(Event(process, range_name(f"{domain}:{name}"), start_ns, end_ns or last_ns, step))
            elif kind == MARK and domain == DOMAIN:
                marks[process, name.removeprefix(CANCELLED), step].append(start_ns)
        return [
            each
            for each in ranges
            if not any(
                each.start_ns <= ns <= each.end_ns for ns in marks.get((each.process, each.name, each.number), ())
            )
        ]

    def _cuda_events(self, table: str, owner: str, name: str) -> Iterator[Event]:
        columns = f"{owner} >> {THREAD_BITS}, coalesce(value, 'unnamed'), start, end, correlationId"
        return map(Event._make, self._select(table, columns, name))

    def _select(self, table: str, columns: str, string_id: str) -> Iterable[Any]:
        if table not in self._tables:  # nsys leaves empty ones out
            return ()
        return self._connection.execute(f"SELECT {columns} FROM {table} LEFT JOIN StringIds ON id = {string_id}")


def _figures(events: Iterable[Event]) -> Iterator[tuple[str, int, int]]:
    return ((event.name, event.end_ns - event.start_ns, 1) for event in events)


def _range_rows(ranges: Iterable[Event]) -> list[Range]:
    by_name = defaultdict(list)
    for each in ranges:
        by_name[each.name].append(each)
    rows = []
    for name, group in by_name.items():
        steps = [each.number for each in group if each.number is not None]
        total_ns = sum(each.end_ns - each.start_ns for each in group)
        rows.append(Range(name, total_ns, len(group), min(steps, default=None), max(steps, default=None)))
    return largest_first(rows)
