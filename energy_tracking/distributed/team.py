"""What every rank does: it says which phase it is in, and waits a while for the others to get there."""

from __future__ import annotations

import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

from energy_tracking import console
from energy_tracking.distributed.link import Rendezvous
from energy_tracking.engine.charts import Drawn
from energy_tracking.errors import absorb
from energy_tracking.record.segment import Segment

# A rank goes round these. It waits for phases and counts no meetings, so one that is missed spoils no other.
CLOSED, OPENING, WORKING, CLOSING = "closed", "opening", "working", "closing"

MEETING_S = 20.0
AFTER_A_MISS_S = 1.0  # for ranks that did not come last time
PARTING_S = 5.0  # after a failure
DETAILED_RANKS = 16  # which send their telemetry and traces, and report at each collection


class Team:
    """As it is, the team of a process that has no other ranks."""

    rank, size = 0, 1
    joint_id: str | None = None
    asked: str | None = None  # the label under which rank 0 wants this rank's whole sums, if it does
    report_s = 5.0  # how often the sums so far are shared

    def follow(self, run: object) -> None:
        """A pair of this run is about to open."""

    def rename(self, run: object) -> None:
        """The run that it follows has turned out to be this one."""

    def arrive_to_open(self) -> None:
        """Wait for the others, so that all idle together."""

    def leave_to_work(self, idle_s: float) -> None:
        """A rank that went ahead would spin on its GPU in its first collective, or spoil a shared board's idle."""

    def work(self) -> None:
        """Go on with a pair that is open already."""

    def arrive_to_close(self, patient: bool) -> None:
        """`patient` is for the end of the job's work, when it waits for as long as the others go on working."""

    def gather(self, failed: bool, idle_s: float) -> None:
        """Wait for the others' last figures."""

    def leave_closed(self, failed: bool, idle_s: float) -> None:
        """Wait for this rank's last figures to be taken."""

    def pool(self, drawn: Drawn, closing: bool) -> Drawn:
        """What this rank is to log, given what it has charted."""
        return drawn

    def share(self, segments: Sequence[Segment], closing: bool = False, label: str | None = None) -> list[Segment]:
        """The segments that this rank is to log, given its own. With a label, each rank's are whole up to now."""
        return list(segments)

    def stop(self) -> None:
        pass


class Rank(Team, ABC):
    def __init__(self, rank: int, size: int) -> None:
        self.rank, self.size = rank, size
        self._phase = CLOSED
        self._rendezvous = Rendezvous(size)
        self._changed = threading.Condition()
        self._missed: set[str] = set()

    def arrive_to_open(self) -> None:
        self._enter(OPENING)
        self._meet("start", lambda: not self._others & {CLOSED, CLOSING}, MEETING_S)

    def leave_to_work(self, idle_s: float) -> None:
        self.work()
        self._wait_out(OPENING, idle_s)

    def work(self) -> None:
        self._enter(WORKING)

    def arrive_to_close(self, patient: bool) -> None:
        self._enter(CLOSING)
        self._meet("finish", lambda: not self._others & {OPENING, WORKING}, MEETING_S, patient)

    def leave_closed(self, failed: bool, idle_s: float) -> None:
        self._enter(CLOSED)
        if not failed:
            self._wait_out(CLOSING, idle_s)

    def stop(self) -> None:
        self._rendezvous.stop()

    @property
    @abstractmethod
    def _others(self) -> set[str]:
        """The phases that living ranks are in. This rank's own is never one that it waits for."""

    @abstractmethod
    def _announce(self) -> None: ...

    def _worked_s(self) -> float:
        """When another rank was last known to end a call."""
        return 0.0

    def _enter(self, phase: str) -> None:
        with self._changed:
            self._phase = phase
            self._announce()

    def _wait_out(self, phase: str, idle_s: float) -> None:
        self._meet("measure idle power", lambda: phase not in self._others, MEETING_S + idle_s)

    def _meet(self, purpose: str, met: Callable[[], bool], limit_s: float, patient: bool = False) -> None:
        """On the CPU, so that no GPU spins."""
        since_s, limit_s = time.perf_counter(), AFTER_A_MISS_S if purpose in self._missed else limit_s
        with self._changed:
            while not met() and self._may_meet:
                until_s = max(since_s + limit_s, self._worked_s() + MEETING_S if patient else 0)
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

    @property
    @abstractmethod
    def _may_meet(self) -> bool: ...

    def _start(self, work: Callable[[], None]) -> None:
        def guarded() -> None:
            try:
                work()
            except Exception as error:
                absorb(error, "talking to the job's other ranks")

        threading.Thread(target=guarded, name="energy-ranks", daemon=True).start()
