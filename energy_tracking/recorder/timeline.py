"""The spans of one device, from the moment they begin until their times are known."""

from __future__ import annotations

import math
import struct
import weakref
from collections import deque
from collections.abc import Callable, Collection
from typing import NamedTuple, TypeAlias

import numpy as np

from energy_tracking.analysis.data import OUTERMOST, SPAN, Rows
from energy_tracking.analysis.finished import SpanKey
from energy_tracking.analysis.packing import packed
from energy_tracking.recorder.account import Account
from energy_tracking.recorder.timers import HostTimer, Mark

RESOLVE_EVERY_S, GIVEN_UP_S = 0.05, 3.0
RESOLVE_EVERY_SPANS = 32  # more would leave the processor's cache, and set off the garbage collector
PACK_EVERY_BYTES = 4096 * SPAN.itemsize  # on the job's thread, as a busy job would not let the collector keep up
_ROW = struct.Struct(f"{len(SPAN.names or ())}d").pack

# What a span adds to its task: invocations, samples, step and epoch. NaN is "not known".
Tally = tuple[float, float, float, float]
NOTHING: Tally = (0, 0, math.nan, math.nan)


Spans: TypeAlias = "list[tuple[Timeline, OpenSpan]]"  # one call's, on all its timelines
_Watcher: TypeAlias = "weakref.ref[Account] | None"


class OpenSpan:
    __slots__ = ("account", "call", "outer", "outer_call", "paused_from", "start", "task")

    def __init__(self, task: int, start: Mark | None, call: Spans, outer: int, outer_call: Spans | None) -> None:
        self.task, self.call = task, call
        self.outer, self.outer_call = outer, outer_call
        self.start = start  # None while the timeline is paused
        self.paused_from: Mark | None = None  # the start of the stretch that the last pause cut off
        self.account: _Watcher = None


class Drained(NamedTuple):
    spans: Rows
    running: Rows  # begun and not ended, with an infinite end
    known_until_s: float  # no span will yet turn up that starts or ends before this
    paused: set[SpanKey]


class Timeline:
    """Not thread-safe: the caller holds a lock. Only `drain` may be called off the job's own threads."""

    def __init__(
        self,
        now: Callable[[], float],
        find_timer: Callable[[], HostTimer | None],
        load: Callable[[int], None] | None = None,
    ) -> None:
        """Until `find_timer` gives one, the host's clock serves. `load` hears of each span's start and end."""
        self._now = now
        self.timer = HostTimer(now)
        self._mark = self._mark_once_adopted  # the timer's own method takes its place, which saves a call
        self.has_marked = False
        self.open: dict[OpenSpan, None] = {}  # oldest first
        self.overlap: tuple[int, int] | None = None  # two tasks that ran together with neither inside the other
        self._find_timer: Callable[[], HostTimer | None] | None = find_timer
        self._load = load
        self._ended: deque[tuple[int, Mark, Mark, Tally, int, _Watcher]] = deque()
        self._watched: deque[tuple[weakref.ref[Account], int, float, float]] = deque()
        self.accounted_s = -math.inf  # watched spans that ended by then have been given their cost
        self._given_up: deque[SpanKey] = deque(maxlen=1000)
        self._rows = bytearray()
        self._packed: list[Rows] = []
        self._resolve_due_s = 0.0
        self._latest = Mark(-math.inf, -math.inf)

    @property
    def busy_until_s(self) -> float:
        """When the latest span ended, or now if the device may not have got there."""
        return self._now() if self._latest.device_s is None else self._latest.device_s

    def begin(self, task: int, call: Spans, outer: int = OUTERMOST, outer_call: Spans | None = None) -> OpenSpan:
        span = OpenSpan(task, self._mark(), call, outer, outer_call)
        call.append((self, span))
        self.open[span] = None
        if self._load:
            self._load(+1)
        return span

    def end(self, span: OpenSpan, tally: Tally) -> None:
        if len(self.open) > 1:
            self._part_from(span)
        del self.open[span], span.call  # or the call and its spans would be a cycle, left to the collector
        if self._load and span.start:
            self._load(-1)
        self.lap(span, tally)

    def lap(self, span: OpenSpan, tally: Tally) -> None:
        """End one invocation and begin the next at the same mark."""
        if span.start is None:  # it ended during a wait, which is charged to no task
            end = HostTimer(self._now).mark()
            self._ended.append((span.task, end, end, tally, span.outer, None))
            return
        end = self._mark()
        self._ended.append((span.task, span.start, end, tally, span.outer, span.account))
        if span.account and (account := span.account()):
            account.ends[self] = end
        span.start = self._latest = end
        if end.host_s > self._resolve_due_s or not len(self._ended) % RESOLVE_EVERY_SPANS:
            self.resolve()

    def cancel(self, span: OpenSpan) -> None:
        """It is no invocation. If it is old enough to have been charged for, it stays an unfinished one."""
        if span.start and span.start.device_s is not None and span.start.device_s < self._now() - GIVEN_UP_S:
            self._given_up.append((float(span.task), span.start.device_s))
        del self.open[span], span.call
        if self._load and span.start:
            self._load(-1)

    def pause(self) -> None:
        """Stop charging the open spans, until `resume`."""
        for span in self.open:
            if span.start:
                try:
                    span.paused_from = span.start
                    self.lap(span, NOTHING)
                finally:
                    span.start = None
                    if self._load:
                        self._load(-1)

    def resume(self) -> None:
        self.adopt_timer()
        for span in self.open:
            if span.start is None:
                span.start = self._mark()
                if self._load:
                    self._load(+1)

    def resolve(self) -> None:
        self.timer.resolve()
        self._resolve_due_s = self._now() + RESOLVE_EVERY_S
        self._flatten()
        if len(self._rows) > PACK_EVERY_BYTES:
            self._pack()

    def abandon(self) -> None:
        """Forget the spans that the device never finished."""
        self.timer.abandon()
        for _, _, end, _, _, watcher in self._ended:
            if end.device_s is None and watcher and (account := watcher()):
                account.is_whole = False
        self._ended = deque(ended for ended in self._ended if ended[2].device_s is not None)
        self._flatten()

    def drain(self) -> Drained:
        self._flatten()
        self._pack()
        spans, self._packed = np.concatenate(self._packed), []
        starts = [(span.task, span.start, span.outer) for span in self.open]
        starts += [(task, start, outer) for task, start, _, _, outer, _ in self._ended]
        running = [
            (task, start.device_s, math.inf, start.host_s, math.inf, *NOTHING, outer)
            for task, start, outer in starts
            if start and start.device_s is not None
        ]
        known_until_s = min(self._now(), self.timer.unresolved_since_s)
        paused = {(float(span.task), span.paused_from.device_s or 0.0) for span in self.open if span.paused_from}
        return Drained(spans, np.array(running, SPAN), known_until_s, paused.union(self._given_up))

    def take_watched(self, until_s: float) -> list[tuple[Account, int, float, float]]:
        """The task, start and end of each span that has ended by then, and whose account is still kept."""
        watched = [self._watched.popleft() for _ in range(len(self._watched))]
        self._watched.extendleft(each for each in reversed(watched) if each[3] > until_s and each[0]())
        return [
            (account, task, start_s, end_s)
            for ref, task, start_s, end_s in watched
            if end_s <= until_s and (account := ref())
        ]

    def has_accounted(self, end: Mark) -> bool:
        return self.accounted_s == math.inf or (end.device_s is not None and end.device_s <= self.accounted_s)

    def copy_from(self, other: Timeline, tasks: Collection[int], since_s: float) -> None:
        """For a device that has joined late: those tasks' spans since then, which the other has yet to hand over."""

        def cut(start: Mark) -> Mark:
            return Mark(start.host_s, since_s) if start.device_s is not None and start.device_s < since_s else start

        other._flatten()
        other._pack()
        spans = np.concatenate(other._packed)
        spans = spans[np.isin(spans["task"], list(tasks)) & (spans["end_s"] > since_s)]
        spans["start_s"] = spans["start_s"].clip(since_s)
        self._packed.append(spans)
        self._ended += [(each[0], cut(each[1]), *each[2:]) for each in other._ended if each[0] in tasks]
        for span in other.open:
            if span.task in tasks:
                twin = OpenSpan(span.task, span.start and cut(span.start), span.call, span.outer, span.outer_call)
                span.call.append((self, twin))
                self.open[twin], twin.account = None, span.account
        self._latest, self.has_marked = other._latest, True

    def retire(self) -> None:
        """Leave the calls that are running."""
        for span in self.open:
            span.call.remove((self, span))
        self.accounted_s = math.inf

    def adopt_timer(self) -> None:
        if self._find_timer and (timer := self._find_timer()):
            self.timer, self._mark, self._find_timer = timer, timer.mark, None

    def _part_from(self, span: OpenSpan) -> None:
        """A call that outlives the one in which it began ran beside it, and not inside."""
        for other in self.open:
            if other.outer_call is span.call:
                other.outer, other.outer_call = OUTERMOST, None
            if other.task != span.task and other.outer == span.outer and not self.overlap:
                self.overlap = (span.task, other.task)

    def _mark_once_adopted(self) -> Mark:
        self.adopt_timer()
        self.has_marked = True
        return self.timer.mark()

    def _pack(self) -> None:
        self._packed.append(packed(np.frombuffer(self._rows, SPAN)))
        self._rows = bytearray()

    def _flatten(self) -> None:
        ended, rows = self._ended, self._rows
        while ended:
            task, start, end, tally, outer, watcher = ended[0]
            start_s, end_s = start.device_s, end.device_s
            if start_s is None or end_s is None:
                break
            ended.popleft()
            # An end can precede its start if the job changed streams in between.
            end_s = end_s if end_s > start_s else start_s
            rows += _ROW(task, start_s, end_s, start.host_s, end.host_s, *tally, outer)
            if watcher and watcher():
                self._watched.append((watcher, task, start_s, end_s))
