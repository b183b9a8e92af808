"""What every rank does: it says which phase it is in, and waits a while for the others to get there."""

from __future__ import annotations

import logging
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import replace

from energy_tracking import console
from energy_tracking.errors import surviving
from energy_tracking.record.segment import Segment
from energy_tracking.runs.ranks.coordinator import Coordinator
from energy_tracking.runs.ranks.link import Rendezvous

# A rank goes round these. It waits for phases and counts no barriers, so one that is missed spoils no other.
CLOSED, OPENING, WORKING, CLOSING = "closed", "opening", "working", "closing"

BARRIER_S = 20.0
AFTER_A_MISS_S = 1.0  # for ranks that did not come last time
REPLY_S = 5.0  # for segments that need no idle first
DETAILED_RANKS = 16  # which send their telemetry and traces, and their sums at each collection

log = logging.getLogger(__name__)


class Rank(Coordinator, ABC):
    """What rank 0 and the others have in common: their phase, and the way in which they meet."""

    def __init__(self, rank: int, size: int) -> None:
        self.rank, self.size = rank, size
        self._phase = CLOSED
        self._rendezvous = Rendezvous(size)
        self._changed = threading.Condition()
        self._missed: set[str] = set()
        self._last_worked_s = 0.0  # when another rank was last known to end a call

    def wait_to_open(self) -> None:
        self._enter(OPENING)
        self._barrier("start", lambda: not self._others & {CLOSED, CLOSING}, BARRIER_S)

    def wait_to_work(self, idle_s: float) -> None:
        self._enter(WORKING)
        self._wait_out(OPENING, idle_s)

    def resume_work(self) -> None:
        self._enter(WORKING)

    def wait_to_close(self, patient: bool) -> None:
        self._enter(CLOSING)
        self._barrier("finish", lambda: not self._others & {OPENING, WORKING}, BARRIER_S, patient)

    def close(self, failed: bool, idle_s: float) -> None:
        self._enter(CLOSED)
        if not failed:
            self._wait_out(CLOSING, idle_s)

    def shutdown(self) -> None:
        self._rendezvous.stop()

    @property
    @abstractmethod
    def _others(self) -> set[str]:
        """The phases that living ranks are in. This rank's own is never one that it waits for."""

    @property
    @abstractmethod
    def _can_connect(self) -> bool: ...

    @abstractmethod
    def _announce(self) -> None: ...

    def _ranked(self, segments: Sequence[Segment]) -> list[Segment]:
        return [
            replace(each, process=each.process and replace(each.process, rank=self.rank, ranks=self.size))
            for each in segments
        ]

    def _enter(self, phase: str) -> None:
        log.debug("Rank %d of %d is %s", self.rank, self.size, phase)
        with self._changed:
            self._phase = phase
            self._announce()

    def _wait_out(self, phase: str, idle_s: float) -> None:
        self._barrier("measure idle power", lambda: phase not in self._others, BARRIER_S + idle_s)

    def _barrier(self, purpose: str, reached: Callable[[], bool], limit_s: float, patient: bool = False) -> None:
        since_s, limit_s = time.perf_counter(), AFTER_A_MISS_S if purpose in self._missed else limit_s
        with self._changed:
            while not reached() and self._can_connect:
                until_s = max(since_s + limit_s, self._last_worked_s + BARRIER_S if patient else 0)
                if (left_s := until_s - time.perf_counter()) <= 0:
                    if purpose not in self._missed:
                        console.say(
                            f"energy-tracking: rank {self.rank} waited {limit_s:.0f} s for the others to {purpose}, "
                            "and goes on. Track, flush and save on every rank, or the job's figures may be partial."
                        )
                    self._missed.add(purpose)
                    return
                self._changed.wait(left_s)
            self._missed.discard(purpose)

    def _start_thread(self, work: Callable[[], None]) -> None:
        def guarded() -> None:
            with surviving("talking to the job's other ranks"):
                work()

        threading.Thread(target=guarded, name="energy-ranks", daemon=True).start()
