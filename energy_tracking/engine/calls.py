"""The path that every tracked call takes. It marks timelines, and does nothing else."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence

from energy_tracking.capture.timeline import OpenSpan, Tally, Timeline


class Gate:
    """Guards one measurement's timelines. Moving `turn` on sends the next call of each task back to the session."""

    def __init__(self, after_first_call: Callable[[], None]) -> None:
        self.after_first_call: Callable[[], None] | None = after_first_call
        self.lock = threading.RLock()  # re-entrant, as the collector can finish a tracked generator at any point
        self.turn = 0


class Probe:
    """One task's way onto the timelines of its devices."""

    __slots__ = ("_gate", "_timelines", "_turn", "task")

    def __init__(self, gate: Gate, timelines: Sequence[Timeline], task: int) -> None:
        self._gate, self._turn, self._timelines, self.task = gate, gate.turn, timelines, task

    def begin(self) -> Call | None:
        """None if this probe is out of date."""
        gate = self._gate
        with gate.lock:
            if gate.turn != self._turn:
                return None
            spans: list[tuple[Timeline, OpenSpan]] = []
            for timeline in self._timelines:
                timeline.begin(self.task, spans)
            return Call(gate, spans)


class Call:
    __slots__ = ("_gate", "_spans")

    def __init__(self, gate: Gate, spans: list[tuple[Timeline, OpenSpan]]) -> None:
        self._gate, self._spans = gate, spans

    def end(self, tally: Tally) -> None:
        gate = self._gate
        with gate.lock:
            for timeline, span in self._spans:
                timeline.end(span, tally)
            if notify := gate.after_first_call:
                gate.after_first_call = None
                notify()

    def lap(self, tally: Tally) -> None:
        with self._gate.lock:
            for timeline, span in self._spans:
                timeline.lap(span, tally)

    def hand_over(self, tally: Tally, successor: Probe) -> None:
        """End one invocation, and begin one of another task at the same mark."""
        with self._gate.lock:
            for timeline, span in self._spans:
                timeline.lap(span, tally)
                span.task = successor.task

    def cancel(self) -> None:
        with self._gate.lock:
            for timeline, span in self._spans:
                timeline.cancel(span)
