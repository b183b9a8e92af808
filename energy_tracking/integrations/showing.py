"""Prints the table of a `flush()` once, whether or not its caller prints the record too.

The table is held back for as long as the caller may yet print it: until the record is let go of, the next flush
begins or the process ends. A bare `flush()` lets go at once.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

from energy_tracking import console
from energy_tracking.record.merge import Record
from energy_tracking.runtime import process

_held: dict[int, object] = {}  # the tables that are yet to be shown, by the id of the record that was returned


class FlushedRecord(Record):
    """A record whose table need not be shown once its holder has printed it."""

    def __repr__(self) -> str:
        _held.pop(id(self), None)
        return super().__repr__()

    def __reduce__(self) -> tuple[Any, ...]:
        """Copy or pickle it as a plain record."""
        return Record, (dict(self),)


def shown_once(flush: Callable[[], Record]) -> Record:
    """Call `flush`, and show the tables of all the runs that it ends except the one whose record it returns."""
    _show_held()
    tables: list[Any] = []
    try:
        with console.showing_with(tables.append):
            record = FlushedRecord(flush())
        if own := [table for table in tables if set(table["segments"]) & set(record["segments"])]:
            tables.remove(own[-1])
            _held[id(record)] = own[-1]
            weakref.finalize(record, _show, id(record))
        return record
    finally:
        for table in tables:
            console.show(table)


def _show(record_id: int) -> None:
    if table := _held.pop(record_id, None):
        console.show(table)


def _show_held() -> None:
    for record_id in list(_held):
        _show(record_id)


process.when_main_ends(_show_held)
process.around_fork(after_in_child=_held.clear)
