"""Rank 0. It holds the other ranks' latest figures, and tells them all which phases they are in."""

from __future__ import annotations

import functools
import time
import uuid
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from energy_tracking.record.chart_data import ChartData
from energy_tracking.record.segment import Segment, updated
from energy_tracking.runs.ranks.link import Link
from energy_tracking.runs.ranks.points import PointSums
from energy_tracking.runs.ranks.rank import CLOSED, CLOSING, REPLY_S, Rank
from energy_tracking.runs.ranks.report import Report


@dataclass
class _Peer:
    """What rank 0 knows of another rank."""

    link: Link
    phase: str = CLOSED
    label: str | None = None
    settled: bool = True  # all its segments are finished
    segments: dict[str, Segment] = field(default_factory=dict)  # that have come since rank 0 last closed a pair
    charts: ChartData = field(default_factory=ChartData)
    gpus: set[str] = field(default_factory=set)
    tasks: set[str] = field(default_factory=set)


class Leader(Rank):
    """Rank 0, which gathers the other ranks' sums and tells them when to go on."""

    def __init__(self, size: int) -> None:
        super().__init__(0, size)
        self._peers: dict[int, _Peer] = {}  # the living
        self._phase_counts = Counter({CLOSED: size - 1})  # a rank that has not come yet is closed
        self._dead: dict[int, _Peer] = {}
        self._announced: set[str] = set()
        self._joint_id: str | None = None  # which all the ranks' segments of one pair share
        self._joints: dict[str, str | None] = {}  # of each segment; None for one that began in an earlier run
        self._gpus: set[str] = set()
        self._points = PointSums()
        self._start_thread(self._accept)

    def change_run(self) -> None:
        with self._changed:
            self._joints, self._joint_id = dict.fromkeys(self._joints), uuid.uuid4().hex
            self._forget_segments()

    def new_pair(self) -> None:
        with self._changed:  # ranks that worked on through this one's close are still in the same steps
            if self._joint_id is None or all(peer.settled for peer in self._peers.values()):
                self._joint_id = uuid.uuid4().hex

    def reduce_charts(self, data: ChartData, closing: bool) -> ChartData:
        reduced, charted, adding = replace(data, points=[]), set(self._gpus), {}
        with self._changed:
            self._points.add(0, data.points)
            for rank, peer in self._everyone():
                theirs, peer.charts = peer.charts, ChartData()
                reduced.extend(
                    ChartData([], [each for each in theirs.readings if each.gpu in peer.gpus - charted], theirs.traces)
                )
                if peer.gpus - charted:  # the lowest rank on a GPU speaks for it
                    adding[rank] = peer.tasks
                charted |= peer.gpus
            reduced.points = self._points.take(adding, closing)
        return reduced

    def gather(self, segments: Sequence[Segment], closing: bool = False, label: str | None = None) -> list[Segment]:
        if label:
            self._barrier("save a checkpoint", lambda: self._have_answered(label), REPLY_S)
        with self._changed:
            self._gpus = _gpus(segments) or self._gpus
            theirs = [
                segment.cut_off() if rank in self._dead else segment
                for rank, peer in self._everyone()
                for segment in peer.segments.values()
            ]
            if closing:
                self._forget_segments()
        return [*(replace(each, joint_id=self._joint_id) for each in self._ranked(segments)), *theirs]

    def wait_for_segments(self, failed: bool, idle_s: float) -> None:
        if not failed:
            self._wait_out(CLOSING, idle_s)
        with self._changed:
            if not self._have_answered(label := uuid.uuid4().hex):
                self._broadcast(request=label)
                self._changed.wait_for(lambda: self._have_answered(label), REPLY_S)

    @property
    def _others(self) -> set[str]:
        return set(+self._phase_counts)

    @property
    def _can_connect(self) -> bool:
        return bool(self._peers) or self._rendezvous.is_possible

    def _have_answered(self, label: str) -> bool:
        return all(peer.settled or peer.label == label for peer in self._peers.values())

    def _everyone(self) -> list[tuple[int, _Peer]]:
        return sorted((self._dead | self._peers).items())

    def _forget_segments(self) -> None:
        for _, peer in self._everyone():
            peer.segments = {}

    def _announce(self) -> None:
        self._changed.notify_all()
        if self._others | {self._phase} != self._announced:
            self._broadcast()

    def _broadcast(self, request: str | None = None) -> None:
        self._announced = self._others | {self._phase}
        for peer in self._peers.values():
            peer.link.send({"phases": sorted(self._announced), "request": request})

    def _accept(self) -> None:
        for link in self._rendezvous.arrivals():
            self._start_thread(functools.partial(self._serve, link))

    def _serve(self, link: Link) -> None:
        rank = self._rendezvous.rank_of(link)
        with self._changed:
            # A child process of a rank has that rank's variables.
            if rank is None or not 0 < rank < self.size or rank in self._peers or rank in self._dead:
                link.close()
                return
            peer = self._peers[rank] = _Peer(link)
            link.send({"phases": sorted(self._others | {self._phase}), "request": None})
        try:
            for message in link.messages():
                report = Report.from_json(message)
                with self._changed:
                    self._receive(rank, peer, report)
                    self._announce()
        finally:
            with self._changed:
                self._dead[rank] = self._peers.pop(rank)
                self._phase_counts[peer.phase] -= 1
                self._announce()
            link.close()

    def _receive(self, rank: int, peer: _Peer, report: Report) -> None:
        self._phase_counts[peer.phase] -= 1
        self._phase_counts[report.phase] += 1
        peer.phase, peer.label = report.phase, report.label or peer.label
        self._last_worked_s = time.perf_counter() if report.charts.worked else self._last_worked_s
        self._points.add(rank, report.charts.points)
        peer.charts.extend(replace(report.charts, points=[]))
        if report.segments:
            peer.settled, peer.gpus = all(each.finished for each in report.segments), _gpus(report.segments)
            peer.tasks.update(*(segment.tasks for segment in report.segments))
            ours = [
                replace(segment, joint_id=joint_id)
                for segment in report.segments
                if self._joint_id and (joint_id := self._joints.setdefault(segment.id, self._joint_id))
            ]
            peer.segments = {segment.id: segment for segment in updated(peer.segments.values(), ours)}


def _gpus(segments: Sequence[Segment]) -> set[str]:
    return {segment.device.uuid for segment in segments if segment.device and segment.device.kind == "gpu"}
