"""The spans of one device, from the moment they begin until their times are known."""

from __future__ import annotations

import math
import struct
from collections import deque
from collections.abc import Callable, Collection
from typing import NamedTuple

import numpy as np

from energy_tracking.analysis.data import SPAN, Rows
from energy_tracking.analysis.packing import packed
from energy_tracking.capture.timers import HostTimer, Mark

RESOLVE_EVERY_S = 0.05
PACK_EVERY_BYTES = 4096 * SPAN.itemsize  # on the job's thread, which a busy job would not let the analyst keep up with
_ROW = struct.Struct(f"{len(SPAN.names or ())}d").pack

# What a span adds to its task: invocations, samples, step and epoch. NaN is "not known".
Tally = tuple[float, float, float, float]
NOTHING: Tally = (0, 0, math.nan, math.nan)


class OpenSpan:
    __slots__ = ("call", "start", "task")

    def __init__(self, task: int, start: Mark | None, call: list[tuple[Timeline, OpenSpan]]) -> None:
        self.task = task
        self.call = call  # its spans on all timelines, this one among them
        self.start = start  # None while the timeline is paused


class Drained(NamedTuple):
    spans: Rows
    running: Rows  # begun and not ended, with an infinite end
    known_until_s: float  # no span will yet turn up that starts or ends before this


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
        self._ended: deque[tuple[int, Mark, Mark, Tally]] = deque()
        self._rows = bytearray()
        self._packed: list[Rows] = []
        self._resolve_due_s = 0.0
        self._latest = Mark(-math.inf, -math.inf)

    @property
    def busy_until_s(self) -> float:
        """When the latest span ended, or now if the device may not have got there."""
        return self._now() if self._latest.device_s is None else self._latest.device_s

    def begin(self, task: int, call: list[tuple[Timeline, OpenSpan]]) -> OpenSpan:
        span = OpenSpan(task, self._mark(), call)
        call.append((self, span))
        self.open[span] = None
        if self._load:
            self._load(+1)
        return span

    def end(self, span: OpenSpan, tally: Tally) -> None:
        if len(self.open) > 1 and (newest := next(reversed(self.open))).task != span.task:
            self.overlap = (span.task, newest.task)
        self.cancel(span)
        self.lap(span, tally)

    def lap(self, span: OpenSpan, tally: Tally) -> None:
        """End one invocation and begin the next at the same mark."""
        if span.start is None:  # it ended during a wait, which is charged to no task
            end = HostTimer(self._now).mark()
            self._ended.append((span.task, end, end, tally))
            return
        end = self._mark()
        self._ended.append((span.task, span.start, end, tally))
        span.start = self._latest = end
        if end.host_s > self._resolve_due_s:
            self.resolve()

    def cancel(self, span: OpenSpan) -> None:
        del self.open[span]
        del span.call  # or the two would be a cycle, left to the collector
        if self._load and span.start:
            self._load(-1)

    def pause(self) -> None:
        """Stop charging the open spans, until `resume`."""
        for span in self.open:
            if span.start:
                try:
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
        self._ended = deque(ended for ended in self._ended if ended[2].device_s is not None)
        self._flatten()

    def drain(self) -> Drained:
        self._flatten()
        self._pack()
        spans, self._packed = np.concatenate(self._packed), []
        starts = [(span.task, span.start) for span in self.open] + [ended[:2] for ended in self._ended]
        running = [
            (task, start.device_s, math.inf, start.host_s, math.inf, *NOTHING)
            for task, start in starts
            if start and start.device_s is not None
        ]
        known_until_s = min(self._now(), self.timer.unresolved_since_s)
        return Drained(spans, np.array(running, SPAN), known_until_s)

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
        self._ended += [(task, cut(start), end, tally) for task, start, end, tally in other._ended if task in tasks]
        for span in other.open:
            if span.task in tasks:
                span.call.append((self, twin := OpenSpan(span.task, span.start and cut(span.start), span.call)))
                self.open[twin] = None
        self._latest, self.has_marked = other._latest, True

    def retire(self) -> None:
        """Leave the calls that are running."""
        for span in self.open:
            span.call.remove((self, span))

    def adopt_timer(self) -> None:
        if self._find_timer and (timer := self._find_timer()):
            self.timer, self._mark, self._find_timer = timer, timer.mark, None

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
            task, start, end, tally = ended[0]
            start_s, end_s = start.device_s, end.device_s
            if start_s is None or end_s is None:
                break
            ended.popleft()
            # An end can precede its start if the job changed streams in between.
            rows += _ROW(task, start_s, end_s if end_s > start_s else start_s, start.host_s, end.host_s, *tally)
