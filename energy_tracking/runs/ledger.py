"""One run's tasks and sums in this process, and what they give its trackers."""

from __future__ import annotations

import functools
import math
import os
import uuid
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from energy_tracking.analysis.data import LABELS_PER_RUN, Rows
from energy_tracking.analysis.flags import Flags, flag
from energy_tracking.analysis.settling import SettledWindow
from energy_tracking.analysis.sums import RunSums
from energy_tracking.devices import cuda
from energy_tracking.devices.selection import Target
from energy_tracking.options import IdlePlan
from energy_tracking.record.chart_data import ChartData
from energy_tracking.record.provenance import environment
from energy_tracking.record.segment import WITHIN, Process, Segment
from energy_tracking.recorder import ranges
from energy_tracking.recorder.recorder import Recorder
from energy_tracking.recorder.recorders import Windows
from energy_tracking.runs.builder import SegmentBuilder
from energy_tracking.runs.charts import steps_on_all
from energy_tracking.runs.progress import Progress
from energy_tracking.runs.ranks.coordinator import Coordinator
from energy_tracking.runs.run import Run
from energy_tracking.runs.task import Task, Tasks

LEAST_OVERLAP_S = 0.001  # less may only be the error with which two threads' marks are timed
WORKED_WITHIN_S = 2.0  # for which a rank counts as still at work after a call
REFRESH_S = 15.0  # between a tracker's whole-run figures, at first
MAX_REFRESH_S = 30.0
REFRESH_SHARE = 0.01  # of the ledger's age


class Ledger:
    """A run's sums, with a segment in the making for each of its GPUs. The caller holds the recorders' lock.

    Its number is in the label of each of its spans, and is all that a recorder knows of the run. So the run can be
    exchanged for another, as when a decorated function opens its own.
    """

    def __init__(self, number: int, run: Run, plan: IdlePlan, now: Callable[[], float]) -> None:
        self.number, self.run, self.plan, self._now = number, run, plan, now
        self.tasks = Tasks()
        self.builders: dict[Recorder, SegmentBuilder] = {}
        self.homes: set[int | None] = set()  # the current devices of the threads that have worked in it
        self.coordinator = Coordinator()  # the job's, if this is the run that its ranks measure together
        self.flags: Flags = {}
        self.trial: int | None = None
        self.left_s = math.inf  # when its thread went on to another run. It is closed once its calls are settled
        self.opened_s = self._refreshed_s = self._progress_s = now()
        self._pair_id = uuid.uuid4().hex
        self._charts = ChartData()  # which the run has yet to get
        self._growth: defaultdict[SegmentBuilder, Progress] = defaultdict(Progress)
        self._snapshot_until_s = -math.inf  # a snapshot's sums reach further than the settled ones

    @property
    def names(self) -> dict[int, str]:
        """Its tasks, by their labels."""
        return dict(enumerate(self.tasks.names, self.number * LABELS_PER_RUN))

    @property
    def ended_s(self) -> float:
        """When a call last ended on any of its GPUs."""
        return max((recorder.timeline.ended_s for recorder in self.builders), default=-math.inf)

    @property
    def is_left(self) -> bool:
        return self.left_s < math.inf

    def label(self, task: Task) -> int:
        return self.number * LABELS_PER_RUN + self.tasks.names.index(task.name)

    def task_of(self, label: int) -> Task:
        return self.tasks.by_name[self.tasks.names[label % LABELS_PER_RUN]]

    def use(self, recorder: Recorder, target: Target, is_held: bool) -> None:
        """Take that GPU's windows from now on."""
        if recorder not in self.builders:
            self.builders[recorder] = SegmentBuilder(recorder, target, self.plan, RunSums(self.number), self._now())
        builder = self.builders[recorder]
        builder.is_named |= not target.by_default
        builder.is_held |= is_held

    def counted(self) -> list[SegmentBuilder]:
        """Give the GPUs that are in the figures. One that was only watched, in case the job went there, is not."""
        watched = [each for each in self.builders.values() if each.target.by_default]
        used = (
            [each for each in watched if each.is_held]
            or [each for each in watched if each.peaks.get("own_memory_bytes")]
            or [each for each in watched if each.recorder.timeline.timer.name == "cuda"]
            or [each for each in watched if not each.target.is_spare]
        )
        for builder in self.builders.values():
            builder.is_counted = builder.is_named or builder in used
        return [each for each in self.builders.values() if each.is_counted]

    def add(self, windows: Windows) -> None:
        """Add the run's charges from settled windows."""
        self._read()  # a window's means of the telemetry need its readings
        own = {builder: windows[recorder] for recorder, builder in self.builders.items() if recorder in windows}
        for builder, window in own.items():
            builder.add(window)
            self._growth[builder].add(window, builder.sums)
        counted = self.counted()
        for label, steps in steps_on_all(own, [each for each in counted if each.is_gpu] or counted).items():
            task = self.tasks.by_name[self.names[label]]
            self._charts.points += self.run.charts.add_steps(task, steps, self.run.resumed_invocations)

    def log_charts(self, is_closing: bool = False) -> None:
        """Take in the new readings, and log all that the charts and the trace have gained."""
        self._read(is_closing)
        coordinator, charts, data = self.coordinator, self.run.charts, self._charts
        for builder in self.builders.values():
            if (part := builder.take_trace(is_closing)) and builder.is_counted and builder.target.device:
                data.traces |= charts.add_trace(part, list(self.tasks.names), coordinator.size)
        if is_closing:
            data.points += charts.close_series()
        data.worked, self._charts = self.ended_s > self._now() - WORKED_WITHIN_S, ChartData()
        self.run.log_charts(coordinator.reduce_charts(data, is_closing), self.tasks.names)

    def log_progress(self, rough_j: Callable[[SegmentBuilder], float], force: bool = False) -> None:
        """Send the sums so far to the journal when they are due, and now and then to the trackers.

        `rough_j` gives what a GPU has drawn for the run since its last settled window.
        """
        now_s = self._now()
        refresh_s = min(MAX_REFRESH_S, max(REFRESH_S, REFRESH_SHARE * (now_s - self.opened_s)))
        is_refresh = now_s >= self._refreshed_s + refresh_s
        if not (force or is_refresh or now_s >= self._progress_s + self.coordinator.progress_every_s):
            return
        if any(recorder.settled_s < self._snapshot_until_s for recorder in self.builders):
            return
        self._progress_s, self._refreshed_s = now_s, now_s if is_refresh else self._refreshed_s
        segments = self.coordinator.gather(self.rough(rough_j))
        self.run.log_progress(self.number, segments, is_refresh and not self.run.provisional)

    def rough(self, rough_j: Callable[[SegmentBuilder], float]) -> list[Segment]:
        """Give the unfinished segments as far as they are settled, with what `rough_j` adds to their totals."""
        return [replace(each, total_j=each.total_j + rough_j(builder)) for builder, each in self.so_far({}).items()]

    def so_far(self, tails: Windows) -> dict[SegmentBuilder, Segment]:
        """Give the unfinished segments, with those unsettled tails."""
        makers = self._segment_makers(tails, with_running=True, is_finished=False)
        return {builder: make() for builder, make in makers.items()}

    def snapshot(self, tails: Windows) -> list[Segment]:
        self._snapshot_until_s = max((tail.end_s for tail in tails.values()), default=self._snapshot_until_s)
        return list(self.so_far(tails).values())

    def close(self, goes_on: bool, with_running: bool) -> dict[SegmentBuilder, Callable[[], Segment]]:
        """End the segments, and return what makes each, now and again once a later idle is known.

        If the ledger `goes_on`, the calls that are still running will count in its next segments.
        """
        if goes_on and not any(builder.sums.finished for builder in self.builders.values()):
            return {}
        self.log_charts(is_closing=True)
        makers = self._segment_makers({}, with_running, is_finished=True)
        names, running = self.names, {label for each in self.builders.values() for label in each.sums.running}
        for recorder, builder in self.builders.items() if goes_on else ():
            following = SegmentBuilder(recorder, builder.target, self.plan, builder.sums.successor(), self._now())
            following.is_named, following.is_held = builder.is_named, builder.is_held
            self.builders[recorder] = following
        self._growth.clear()
        self.tasks.begin_again({names[label] for label in running})
        self.flags, self.trial, self._pair_id = {}, None, uuid.uuid4().hex
        return makers

    def outline(self, builder: SegmentBuilder, tail: SettledWindow | None) -> Segment:
        """Give one GPU's segment without its tasks, for a call's own result."""
        self._read()
        outline = builder.outline(sums := builder.sums_with(tail), tail)
        return replace(outline, flags=self._fields([sums.finished])["flags"] | outline.flags)

    def outlines(self) -> dict[SegmentBuilder, Segment]:
        """Give each GPU's settled segment with its units and total, but without its tasks, which may be hundreds."""
        units, segments = self.tasks.fields()["units"], {}
        for builder in self.counted():
            total = builder.sums.total()
            segments[builder] = replace(
                self.outline(builder, None), units=units, total_j=total.energy_j if total else 0
            )
        return segments

    def _read(self, is_closing: bool = False) -> None:
        readings = {builder: builder.read(self.left_s) for builder in self.builders.values()}
        for builder in self.counted():
            if device := builder.target.device:
                rank = self.coordinator.rank
                self._charts.readings += self.run.charts.add_readings(device.info, rank, *readings[builder], is_closing)

    def _segment_makers(
        self, tails: Windows, with_running: bool, is_finished: bool
    ) -> dict[SegmentBuilder, Callable[[], Segment]]:
        sums = {builder: builder.sums_with(tails.get(recorder)) for recorder, builder in self.builders.items()}
        costs = [each.costs(with_running=False) for each in sums.values()]
        fields = self.tasks.fields() | self._fields(costs) | {"finished": is_finished}
        if is_finished and fields["may_queue_work"]:  # only then, as asking walks all of torch's memory
            fields["has_side_streams"] = cuda.has_side_streams()
        return {
            each: functools.partial(
                each.segment,
                sums[each],
                tails.get(each.recorder),
                self.names,
                costs,
                with_running,
                fields | {"progress": self._growth[each].points},
            )
            for each in self.counted()
        }

    def _fields(self, costs: Sequence[Mapping[int, Rows]]) -> dict[str, Any]:
        ranks = max((task.ranks or environment.world_size() for task in self.tasks.by_name.values()), default=1)
        flags = self.flags | self._overlap_flags(costs)
        if ranks > 1:  # until the others' segments join it
            flags |= flag("one_rank_only", ranks=ranks)
        if tool := ranges.attached():
            flags |= flag("profiled", tool=tool)
        return {
            "pair_id": self._pair_id,
            "closed_s": min(self._now(), self.left_s),
            "flags": flags,
            "trial": self.trial,
            "within": os.environ.get(WITHIN),
            "process": Process(environment.clock_zero_unix_s()),
        }

    def _overlap_flags(self, costs: Sequence[Mapping[int, Rows]]) -> Flags:
        names = self.names
        shared = [label for on_gpu in costs for label, cost in on_gpu.items() if cost["beside_s"][0] > LEAST_OVERLAP_S]
        if not shared:
            return {}
        others = [repr(names[label]) for label in shared if label != shared[0]]
        return flag("tasks_overlap", task=names[shared[0]], other=others[-1] if others else "a task of another run")
