"""A rank other than 0. It hands its figures to rank 0, and talks to no tracker."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from energy_tracking.record.chart_data import ChartData, uuid_in_job
from energy_tracking.record.segment import Segment, updated
from energy_tracking.runs.ranks.link import Link
from energy_tracking.runs.ranks.rank import CLOSED, DETAILED_RANKS, REPLY_S, Rank
from energy_tracking.runs.ranks.report import Report


class Follower(Rank):
    """Any rank but the first. It sends its sums to rank 0, and waits when that says so."""

    def __init__(self, rank: int, size: int) -> None:
        super().__init__(rank, size)
        self._link: Link | None = None
        self._leader_gone = False
        self._phases = {CLOSED}
        self.progress_every_s = 0.0 if rank < DETAILED_RANKS else self.progress_every_s
        self._unsent: Report | None = None
        self._sending = False
        self._start_thread(self._listen)
        self._start_thread(self._send)

    def reduce_charts(self, data: ChartData, closing: bool) -> ChartData:
        with self._changed:
            self._report().charts.extend(data if self.rank < DETAILED_RANKS else replace(data, readings=[], traces={}))
        return ChartData()

    def gather(self, segments: Sequence[Segment], closing: bool = False, label: str | None = None) -> list[Segment]:
        segments = self._ranked(segments)
        with self._changed:
            report = self._report()
            report.segments = updated(report.segments, [self._for_rank_0(segment) for segment in segments])
            report.label = label or report.label
            self.snapshot_request = None if label == self.snapshot_request else self.snapshot_request
        return segments

    def close(self, failed: bool, idle_s: float) -> None:
        super().close(failed, idle_s)
        with self._changed:  # the process may end at once
            self._changed.wait_for(lambda: not (self._link and (self._unsent or self._sending)), REPLY_S)

    @property
    def _others(self) -> set[str]:
        return self._phases

    @property
    def _can_connect(self) -> bool:
        return not self._leader_gone and (self._link is not None or self._rendezvous.is_possible)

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
                self._receive(greeting)
                for message in connected[0].messages():
                    self._receive(message)
        finally:
            with self._changed:
                self._link, self._leader_gone = None, True
                self._changed.notify_all()

    def _receive(self, message: dict[str, Any]) -> None:
        with self._changed:
            self._phases, self.snapshot_request = set(message["phases"]), message["request"] or self.snapshot_request
            self._changed.notify_all()

    def _send(self) -> None:
        while True:
            with self._changed:
                self._sending = False
                self._changed.notify_all()
                self._changed.wait_for(lambda: self._unsent and (self._link or self._leader_gone))
                link, report, self._unsent, self._sending = self._link, self._unsent, None, True
            if link and report:
                link.send(report.to_json())
