"""The path that every tracked call takes. A call opens a span on each of its devices, and does nothing else."""

from __future__ import annotations

import asyncio
import contextlib
import threading
import weakref
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

from energy_tracking.analysis.data import LABELS_PER_RUN
from energy_tracking.devices import cuda
from energy_tracking.devices.selection import Target
from energy_tracking.errors import surviving
from energy_tracking.recorder import ranges
from energy_tracking.recorder.timeline import Counts, OpenSpan, Timeline, Watcher
from energy_tracking.recorder.timers import Mark

# The call that began last in this thread or asyncio task. It may have ended since, and then its outer one is meant.
_latest: ContextVar[Call | None] = ContextVar("energy_call", default=None)
_running_loop = asyncio._get_running_loop


class Moment(NamedTuple):
    """A point in the job at which a call can be cut later. The host's time serves on a device that has no mark."""

    host_s: float
    marks: Mapping[Timeline, Mark]

    def on(self, timeline: Timeline) -> Mark:
        """Give its mark on that device, or the earliest time that has yet to be charged there."""
        mark = self.marks.get(timeline) or Mark.at(self.host_s)
        is_past = mark.device_s is not None and mark.device_s < timeline.settled_s
        return Mark.at(timeline.settled_s) if is_past else mark


class Calls:
    """The calls in flight in this process, and the lock that guards every timeline."""

    def __init__(self, now: Callable[[], float]) -> None:
        self.now = now
        self.lock = threading.RLock()  # re-entrant, as the garbage collector can end a tracked generator at any point
        self.timelines: list[Timeline] = []
        self.factories: dict[Hashable, CallFactory] = {}  # of the tasks that are prepared
        self.turn = 0  # a factory from an earlier one is out of date
        self.main_thread = threading.main_thread().ident
        self.on_main: Call | None = None  # the main thread's latest. Workers inherit no context, but work for it
        self.is_resolve_due = False  # a device that no call goes to any more has marks whose times are unknown
        self.is_capturing: Callable[[], bool] = self._is_capturing_once_started
        self.catch_up: Callable[[], None] | None = None  # waits before each mark for a simulated GPU that is slowed

    def expire_factories(self) -> None:
        """Have every task prepared again before its next call, as its run or its GPUs may have changed."""
        with self.lock:
            self.turn += 1
            self.factories.clear()

    def in_flight(self) -> list[Call]:
        with self.lock:
            return list({span.call: None for timeline in self.timelines for span in timeline.open})  # type: ignore[misc]

    def moment(self, timelines: Sequence[Timeline]) -> Moment:
        """Mark the present on those devices. Only the job's own threads may."""
        if self.catch_up:
            self.catch_up()
        with self.lock:
            if self.is_capturing():
                return Moment(self.now(), {})
            marks = {}
            for timeline in timelines:
                timeline.resolve_if_due()
                marks[timeline] = timeline.mark()
            return Moment(self.now(), marks)

    def resolve(self) -> None:
        """Learn the times of the marks that any device has reached. Only the job's own threads may."""
        self.is_resolve_due = False
        for timeline in self.timelines:
            with surviving("timing the GPU"), self.lock:
                timeline.resolve()

    def _is_capturing_once_started(self) -> bool:
        if torch_cuda := cuda.started():
            self.is_capturing = torch_cuda.is_current_stream_capturing  # which saves a call
        return cuda.is_capturing()


class CallFactory:
    """Starts the calls of one label on its devices, with all that is slow to decide already decided."""

    __slots__ = ("_turn", "after_first_call", "calls", "chosen", "home", "label", "name", "ranges", "timelines")

    def __init__(
        self,
        calls: Calls,
        timelines: Sequence[Timeline],
        label: int,
        name: str,
        chosen: Sequence[Target],
        home: int | None,
    ) -> None:
        """`chosen` are the devices as the task's options gave them, and `home` is its thread's current device."""
        self.chosen, self.home = chosen, home
        self.calls, self._turn, self.timelines = calls, calls.turn, timelines
        self.label, self.name = label, name
        self.ranges = ranges.current()  # None unless a profiler is attached
        self.after_first_call: Callable[[], None] | None = None

    def start(self) -> Call | None:
        """Start a call, unless this factory is out of date."""
        calls, thread, outer = self.calls, threading.get_ident(), _latest.get()
        while outer and not outer.is_open:
            outer = outer.outer
        if outer and outer.give_way and outer.thread == thread:
            return self._start_in_place_of(outer.give_way)
        call = Call(self, outer, thread)
        is_main = thread == calls.main_thread
        if outer is None and not is_main:
            outer = self._worked_for(calls.on_main)
        if calls.catch_up:
            calls.catch_up()
        with calls.lock:
            if calls.turn != self._turn:
                return None
            if is_main and _running_loop() is None:
                calls.on_main = call
            spans = call.spans
            for timeline in self.timelines:
                span = OpenSpan(timeline, self.label, timeline.mark(), call)
                if outer and (around := outer.innermost_on(timeline)):
                    span.outer, span.outer_call = around.label, around
                if spans:
                    span.is_repeated = True
                spans.append(span)
                timeline.start(span)
        _latest.set(call)
        if self.ranges:  # outside the lock, as nsys takes seconds to start or end a capture
            call.range = self.ranges.begin(self.name)
        return call

    def _start_in_place_of(self, give_way: Callable[[], Callable[[], None]]) -> Call | None:
        if self.calls.turn != self._turn:
            return None
        resume = give_way()
        if call := self.start():
            call.after_end = resume
        return call

    def _worked_for(self, call: Call | None) -> Call | None:
        """Find the main thread's call that a worker is taken to be inside.

        It works beside the main thread instead if that is in another run, or is doing the same task.
        """
        found = None
        while call:
            if call.is_open and call.label == self.label:
                return None
            if call.is_open and call.label // LABELS_PER_RUN == self.label // LABELS_PER_RUN:
                found = found or call
            call = call.outer
        return found


class Call:
    """One tracked call, or a chain of them in which each begins where the last one ended."""

    __slots__ = ("after_end", "factory", "give_way", "handle", "home", "is_open", "outer", "range", "spans", "thread")

    range: ranges.Range  # only under a profiler

    def __init__(self, factory: CallFactory, outer: Call | None, thread: int) -> None:
        self.factory, self.home = factory, factory.home
        self.outer, self.thread = outer, thread
        self.spans: list[OpenSpan] = []
        self.is_open = True
        self.handle: Any = None  # the integration's
        # If set, it ends this call when its thread starts another, and gives what to do once that one has ended.
        self.give_way: Callable[[], Callable[[], None]] | None = None
        self.after_end = factory.after_first_call

    @property
    def label(self) -> int:
        return self.factory.label

    def innermost_on(self, timeline: Timeline) -> Call | None:
        """Give this call if it is open on that device, or else the nearest one around it that is."""
        for span in self.spans:
            if span.timeline is timeline and self.is_open:
                return self
        return self.outer and self.outer.innermost_on(timeline)

    def charge_to(self, watcher: Watcher | None) -> None:
        """Tell that watcher what the call costs, from its last lap on."""
        with self.factory.calls.lock:
            for span in self.spans:
                span.watcher = weakref.ref(watcher) if watcher else None

    def end(self, counts: Counts) -> None:
        factory = self.factory
        calls = factory.calls
        if calls.catch_up:
            calls.catch_up()
        with calls.lock:
            self.is_open, self.handle = False, None
            for span in self.spans:
                span.timeline.end(span, counts)
        if factory.ranges:
            factory.ranges.end(self.range)
        if self.after_end:
            factory.after_first_call = None
            self.after_end()
        if calls.is_resolve_due:
            calls.resolve()

    def lap(self, counts: Counts, successor: CallFactory | None = None) -> None:
        """End one invocation and begin another at the same mark, of the successor's task if there is one."""
        factory = self.factory = successor or self.factory
        calls = factory.calls
        # An event would break a graph's capture. The GPU runs nothing meanwhile, so the host's clock is right.
        is_capturing = calls.is_capturing()
        if calls.catch_up:
            calls.catch_up()
        with calls.lock:
            for span in self.spans:
                end = Mark.at(calls.now()) if is_capturing else span.timeline.mark()
                span.timeline.lap(span, counts, end, may_ask_cuda=not is_capturing)
                span.label = factory.label
        if factory.ranges:
            factory.ranges.end(self.range)
            self.range = factory.ranges.begin(factory.name)
        if calls.is_resolve_due and not is_capturing:
            calls.resolve()

    def lap_at(self, moment: Moment, counts: Counts | None) -> None:
        """End one invocation at an earlier moment, and begin another there. With no counts, it belongs to no task.

        It makes no CUDA call, so any thread may do it.
        """
        with self.factory.calls.lock:
            for span in self.spans:
                if counts:
                    span.timeline.lap(span, counts, moment.on(span.timeline), may_ask_cuda=False)
                else:
                    span.start = moment.on(span.timeline)

    def relabel(self, factory: CallFactory) -> None:
        """Give the invocation in flight to that factory's task, unless a part of it has already been charged."""
        with factory.calls.lock:
            if not any(span.is_partly_settled for span in self.spans):
                self.factory = factory
                for span in self.spans:
                    span.label = factory.label

    def cancel(self) -> None:
        with self.factory.calls.lock:
            self.is_open, self.handle = False, None
            for span in self.spans:
                span.timeline.cancel(span)
        if self.factory.ranges:
            self.factory.ranges.cancel(self.range)

    def move_to(self, timelines: Sequence[Timeline], since_s: float) -> None:
        """Go on on those devices, and on any new one from `since_s`. It makes no CUDA call, so any thread may do it."""
        with self.factory.calls.lock:
            if not self.is_open:
                return
            spans, first = {span.timeline: span for span in self.spans}, self.spans[0]
            for timeline in spans.keys() - set(timelines):
                timeline.cancel(spans.pop(timeline))
            for timeline in timelines:
                if timeline not in spans:
                    start = Mark(first.start.host_s, max(first.start.host_s, since_s, timeline.settled_s))
                    span = spans[timeline] = OpenSpan(timeline, self.label, start, self)
                    span.outer, span.outer_call, span.watcher = first.outer, first.outer_call, first.watcher
                    timeline.start(span)
            self.spans = list(spans.values())
            for span in self.spans:
                span.is_repeated = span is not self.spans[0]


def enclosing_calls() -> Iterator[Call]:
    """Yield the calls that the caller is inside, the innermost first."""
    call = _latest.get()
    while call:
        if call.is_open:
            yield call
        call = call.outer


def innermost_call() -> Call | None:
    call = _latest.get()
    while call and not call.is_open:
        call = call.outer
    return call


@contextlib.contextmanager
def inside(call: Call | None) -> Iterator[None]:
    """Put this thread's next calls inside one that another thread began, unless it is in a call of its own."""
    earlier = _latest.set(call) if call and call.is_open and not innermost_call() else None
    try:
        yield
    finally:
        if earlier:
            _latest.reset(earlier)


def own_calls() -> set[Call]:
    """Give the calls that do no work while this thread waits, as it is inside them."""
    return {call for call in enclosing_calls() if call.thread == threading.get_ident()}


def latest_label() -> int | None:
    """Give the label of the call that this thread began last."""
    call = _latest.get()
    return call.label if call and call.thread == threading.get_ident() else None


def forget_calls() -> None:
    """Leave the calls of a session that has ended, or of a parent process. They enclose nothing."""
    _latest.set(None)
