"""A rank other than 0. It hands its figures to rank 0, and talks to no tracker."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from energy_tracking.distributed.link import Link
from energy_tracking.distributed.report import Report
from energy_tracking.distributed.team import CLOSED, DETAILED_RANKS, PARTING_S, Rank
from energy_tracking.engine.charts import Drawn, uuid_in_job
from energy_tracking.record.segment import Segment, updated


class Member(Rank):
    def __init__(self, rank: int, size: int) -> None:
        super().__init__(rank, size)
        self._link: Link | None = None
        self._alone = False  # rank 0 is gone
        self._phases = {CLOSED}
        self.report_s = 0.0 if rank < DETAILED_RANKS else self.report_s
        self._unsent: Report | None = None
        self._sending = False
        self._start(self._listen)
        self._start(self._send)

    def pool(self, drawn: Drawn, closing: bool) -> Drawn:
        with self._changed:
            self._report().drawn.absorb(drawn if self.rank < DETAILED_RANKS else replace(drawn, readings=[], traces={}))
        return Drawn()

    def share(self, segments: Sequence[Segment], closing: bool = False, label: str | None = None) -> list[Segment]:
        with self._changed:
            report = self._report()
            report.segments = updated(report.segments, [self._for_rank_0(segment) for segment in segments])
            report.label = label or report.label
            self.asked = None if label == self.asked else self.asked
        return list(segments)

    def leave_closed(self, failed: bool, idle_s: float) -> None:
        super().leave_closed(failed, idle_s)
        with self._changed:  # the process may end at once
            self._changed.wait_for(lambda: not (self._link and (self._unsent or self._sending)), PARTING_S)

    @property
    def _others(self) -> set[str]:
        return self._phases

    @property
    def _may_meet(self) -> bool:
        return not self._alone and (self._link is not None or self._rendezvous.is_possible)

    def _announce(self) -> None:
        self._report().phase = self._phase

    def _report(self) -> Report:
        self._unsent = self._unsent or Report(self._phase)
        self._changed.notify_all()
        return self._unsent

    def _for_rank_0(self, segment: Segment) -> Segment:
        device = segment.device and replace(segment.device, uuid=uuid_in_job(segment.device, self.rank))
        return replace(segment.brief(), device=device, attempt=None)

    def _listen(self) -> None:
        try:
            if connected := self._rendezvous.connect(self.rank):
                self._link, greeting = connected
                self._hear(greeting)
                for message in connected[0].messages():
                    self._hear(message)
        finally:
            with self._changed:
                self._link, self._alone = None, True
                self._changed.notify_all()

    def _hear(self, message: dict[str, Any]) -> None:
        with self._changed:
            self._phases, self.asked = set(message["phases"]), message["asks"] or self.asked
            self._changed.notify_all()

    def _send(self) -> None:
        while True:
            with self._changed:
                self._sending = False
                self._changed.notify_all()
                self._changed.wait_for(lambda: self._unsent and (self._link or self._alone))
                link, report, self._unsent, self._sending = self._link, self._unsent, None, True
            if link and report:
                link.send(report.to_json())
