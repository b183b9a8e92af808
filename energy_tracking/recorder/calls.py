"""The path that every tracked call takes. It marks timelines, and does nothing else."""

from __future__ import annotations

import asyncio
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any

from energy_tracking.analysis.data import OUTERMOST
from energy_tracking.recorder.account import Account
from energy_tracking.recorder.timeline import Spans, Tally, Timeline

# The call that began last in this thread or asyncio task. It may have ended since, and then its outer one is meant.
_latest: ContextVar[Call | None] = ContextVar("energy_call", default=None)
_running_loop = asyncio._get_running_loop


class Gate:
    """Guards one measurement's timelines. Moving `turn` on sends the next call of each task back to the session."""

    def __init__(self, after_first_call: Callable[[], None]) -> None:
        self.after_first_call: Callable[[], None] | None = after_first_call
        self.lock = threading.RLock()  # re-entrant, as the collector can finish a tracked generator at any point
        self.turn = 0
        self.main_thread = threading.main_thread().ident
        self.on_main: Call | None = None  # the main thread's latest. Workers inherit no context, but work for it


class Probe:
    """One task's way onto the timelines of its devices."""

    __slots__ = ("_gate", "_timelines", "_turn", "task")

    def __init__(self, gate: Gate, timelines: Sequence[Timeline], task: int) -> None:
        self._gate, self._turn, self._timelines, self.task = gate, gate.turn, timelines, task

    def begin(self) -> Call | None:
        """None if this probe is out of date."""
        gate, thread, outer = self._gate, threading.get_ident(), _latest.get()
        while outer and not outer.is_open:
            outer = outer.outer
        call = Call(gate, self.task, outer, thread)
        if thread != gate.main_thread:
            outer = outer or gate.on_main
        while outer and not (outer.is_open and outer.gate is gate):
            outer = outer.outer
        task, spans = (outer.task, outer.spans) if outer else (OUTERMOST, None)
        with gate.lock:
            if gate.turn != self._turn:
                return None
            if thread == gate.main_thread and _running_loop() is None:
                gate.on_main = call
            for timeline in self._timelines:
                timeline.begin(self.task, call.spans, task, spans)
        _latest.set(call)
        return call


class Call:
    __slots__ = ("gate", "handle", "is_open", "outer", "spans", "task", "thread")

    def __init__(self, gate: Gate, task: int, outer: Call | None, thread: int) -> None:
        self.gate, self.task = gate, task
        self.outer, self.thread = outer, thread
        self.spans: Spans = []
        self.is_open = True
        self.handle: Any = None  # the front end's

    def attach(self, handle: object, account: Account | None) -> None:
        self.handle = handle
        if account:
            self.charge_to(account)
            account.is_whole &= all(span.paused_from is None for _, span in self.spans)

    def charge_to(self, account: Account | None) -> None:
        """From its last lap on."""
        with self.gate.lock:
            for _, span in self.spans:
                span.account = weakref.ref(account) if account else None

    def end(self, tally: Tally) -> None:
        gate = self.gate
        with gate.lock:
            self.is_open, self.handle = False, None
            for timeline, span in self.spans:
                timeline.end(span, tally)
            if notify := gate.after_first_call:
                gate.after_first_call = None
                notify()

    def lap(self, tally: Tally) -> None:
        with self.gate.lock:
            for timeline, span in self.spans:
                timeline.lap(span, tally)

    def hand_over(self, tally: Tally, successor: Probe) -> None:
        """End one invocation, and begin one of another task at the same mark."""
        with self.gate.lock:
            self.task = successor.task
            for timeline, span in self.spans:
                timeline.lap(span, tally)
                span.task = successor.task

    def cancel(self) -> None:
        with self.gate.lock:
            self.is_open, self.handle = False, None
            for timeline, span in self.spans:
                timeline.cancel(span)


def enclosing_calls() -> Iterator[Call]:
    """Those that the caller is inside, the innermost first."""
    call = _latest.get()
    while call:
        if call.is_open:
            yield call
        call = call.outer


def forget_calls() -> None:
    """Those of a session that has ended, or of a parent process, enclose nothing."""
    _latest.set(None)
