"""Builds one run's segment on one GPU, from the windows that its recorder settles and from the GPU's readings."""

from __future__ import annotations

import copy
import math
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from energy_tracking.analysis import quality
from energy_tracking.analysis.costs import with_counts_of_all
from energy_tracking.analysis.data import LABELS_PER_RUN, OUTERMOST, READING, SPAN, TELEMETRY, Rows, Window, between
from energy_tracking.analysis.fitter import CONTEXT_S
from energy_tracking.analysis.flags import Flags, flag
from energy_tracking.analysis.idle import ReadingCost
from energy_tracking.analysis.neighbours import estimate_flags
from energy_tracking.analysis.readout import COUNTER, POWER_SAMPLES, Readout
from energy_tracking.analysis.settling import SettledWindow
from energy_tracking.analysis.sums import RunSums
from energy_tracking.analysis.totals import Totals
from energy_tracking.devices.base import DeviceInfo
from energy_tracking.devices.selection import Target
from energy_tracking.errors import warn_once
from energy_tracking.options import IdlePlan
from energy_tracking.record.peaks import Peaks, raised
from energy_tracking.record.segment import Segment
from energy_tracking.record.trace import TracePart
from energy_tracking.recorder.recorder import Recorder
from energy_tracking.runs.telemetry import LimitInForce, TelemetryMeans
from energy_tracking.runs.waiting import suits

SURE_OF_GAPS = 1.7  # the margin then holds a little more than all that the gaps lack
SHARED = 1e-6  # of a run's energy. More than this is no error of rounding, but went to another run or program


class SegmentBuilder:
    """One run's part of one GPU since the last flush. The caller holds the recorders' lock."""

    def __init__(self, recorder: Recorder, target: Target, plan: IdlePlan, sums: RunSums, now_s: float) -> None:
        self.recorder, self.target, self.plan, self.sums = recorder, target, plan, sums
        self.is_named = not target.by_default  # or else it counts only if the job turns out to use the GPU
        self.is_held = False  # torch has held memory on the GPU
        self.is_counted = True
        self.waits: list[Window] = []
        self.peaks: Peaks = {}
        self.closed: Segment | None = None
        self._opened_s, self._revision, self._source = now_s, 0, recorder.source
        self._is_replayable = not sums.running
        self._flags = self._opening_flags()
        self._watch, self._means = quality.Watch(now_s, self._source or COUNTER), TelemetryMeans()
        self._limit = LimitInForce()
        self._readout, self._read_until_s = Readout(self._source or COUNTER), -math.inf
        self._trace, self._id = TracePart(segment_id := uuid.uuid4().hex), segment_id
        traced_from_s = min([now_s, *(idle.window.start.time_s for idle in recorder.idles[-1:])]) - CONTEXT_S
        self._feed = recorder.sampler.feed(traced_from_s) if recorder.sampler else None
        recorder.read_telemetry_soon()  # so that the shortest run has a point

    @property
    def is_gpu(self) -> bool:
        return self.target.device is None or self.target.device.info.kind == "gpu"

    @property
    def awaits_idle(self) -> bool:
        """Whether an idle after its work would still improve it."""
        return bool(self._source and self.plan.measures and self.sums.end and not self.sums.idle_after)

    def read(self, until_s: float) -> tuple[Rows, Rows]:
        """Take in the GPU's new readings, and return those to chart. The ones after `until_s` are other runs'."""
        readings, telemetry = self._feed.drain() if self._feed else (np.empty(0, READING), np.empty(0, TELEMETRY))
        self._trace.add(readings, np.empty(0, SPAN), telemetry)
        if len(readings) and readings["time_s"][-1] > until_s + CONTEXT_S:
            self._feed = None
        readings, telemetry = between(readings, -math.inf, until_s), between(telemetry, -math.inf, until_s)
        if self.is_gpu:
            self.peaks = raised(self.peaks, between(telemetry, self._opened_s, until_s))
        self._limit.add(between(telemetry, self._opened_s, until_s))
        telemetry = quality.once_a_second(telemetry, self._read_until_s, self._opened_s)
        self._read_until_s = float(telemetry["time_s"].max(initial=self._read_until_s))
        if self._source:
            self._watch.add(readings, telemetry)
            self._flags = self.recorder.faults | self._flags
        counted = self._readout.mend(readings if self._source else readings[:0])
        readings, telemetry = between(counted, self._opened_s, until_s), between(telemetry, self._opened_s, until_s)
        self._means.add(telemetry)
        return readings, telemetry

    def add(self, window: SettledWindow) -> None:
        sums = self.sums
        sums.add(window)
        self.note_idles(sums)
        spans, costs, _ = sums.own(window.finished)
        spans["task"] -= sums.run * LABELS_PER_RUN
        spans["outer"] -= sums.run * LABELS_PER_RUN
        spans["outer"][(spans["outer"] < 0) | (spans["outer"] >= LABELS_PER_RUN)] = OUTERMOST
        self._trace.add(np.empty(0, READING), np.sort(spans, order="end_s"), np.empty(0, TELEMETRY))
        self._is_replayable &= not (costs["waited_s"] > SHARED).any()
        if sums.start and (total := sums.total(with_running=True)):
            self._means.claim(sums.start.time_s, total.time_s, self.waits)
            self._limit.claim(sums.start.time_s, total.time_s)

    def sums_with(self, tail: SettledWindow | None) -> RunSums:
        """Give the sums as they would be with the unsettled tail. The builder's own stay as they are."""
        sums = self.sums
        if tail:
            sums = copy.deepcopy(sums)
            sums.add(tail)
        self.note_idles(sums, tail)
        return sums

    def note_idles(self, sums: RunSums, tail: SettledWindow | None = None) -> None:
        if self.plan.measures and self.recorder.source == self._source:
            idles = [idle for idle in self.recorder.idles_with(tail) if suits(idle, self.plan)]
            # With no neighbour in sight, an idle that is not quiet may be all that shows one, and must spoil the run.
            sums.note_idles(idles, only_quiet=self._watch.has_neighbours)

    def take_trace(self, is_last: bool) -> TracePart | None:
        """Hand over the part of the trace that is being filled, if it is full or the last."""
        part = self._trace
        if not (part.is_full or is_last):
            return None
        self._trace = TracePart(part.segment_id, part.number + 1)
        return part

    def outline(self, sums: RunSums, tail: SettledWindow | None = None) -> Segment:
        """Give the segment without its tasks: the GPU, its idles, and the doubts about them."""
        reading = self.recorder.reading_cost(self.recorder.idles_with(tail))
        if self.plan.by_protocol:  # the published formula has no correction
            reading = ReadingCost(0.0, math.hypot(*reading))
        given_idle_w = self.plan.idle_w if self.is_gpu else None  # the host's idle power is another
        total = sums.total(with_running=True)
        estimated = estimate_flags(total.energy_j, total.others_j) if total else {}
        busy_s = max((cost["busy_s"][0] for cost in (*sums.finished.values(), *sums.running.values())), default=0.0)
        unseen = quality.too_few_readings(self.recorder.state.sensor, sums.period_s, busy_s)
        return Segment(
            id=self._id,
            pair_id=self._id,
            device=self._device_info(),
            clock=self.recorder.timeline.timer.name,
            opened_s=self._opened_s,
            closed_s=self._opened_s,
            idle_before=sums.idle_before,
            idle_after=sums.idle_after,
            given_idle_w=given_idle_w,
            opening_idle_w=sums.idle_before.power_w if sums.idle_before else given_idle_w,
            tick_period_s=sums.period_s,
            total_j=0.0,
            tasks={},
            checks={},
            flags=self._flags | self._watch.flags | sums.flags | self._idle_flags(sums) | estimated | unseen,
            scope=None,
            trial=None,
            environment={},
            peaks=self.peaks,
            readings=self._means.values | self._limit.values,
            pauses=list(sums.pauses.values()) if self.plan.measures else [],
            reading_w=reading.power_w,
            reading_error_w=reading.error_w,
            by_protocol=self.plan.by_protocol,
            after_work_w=sums.after_work_w,
            waits=list(self.waits),
        )

    def segment(
        self,
        sums: RunSums,
        tail: SettledWindow | None,
        names: Mapping[int, str],
        on_each_gpu: Sequence[Mapping[int, Rows]],
        with_running: bool,
        fields: Mapping[str, Any],
    ) -> Segment:
        """Give the whole segment. `fields` are the same on all the run's GPUs, and `on_each_gpu` has their costs."""
        self._revision += 1
        outline = self.outline(sums, tail)
        own = sums.totals(outline.reading_w, with_running)
        for label, cost in sums.finished.items():
            own[label].bias_j = math.hypot(own[label].bias_j, _taken_from_gaps_j(outline, own[label], cost))
        tasks = {
            label: with_counts_of_all(totals, [costs[label] for costs in on_each_gpu if label in costs])
            for label, totals in own.items()
        }
        segment = replace(
            outline,
            **{**fields, "flags": fields["flags"] | outline.flags},
            tasks={names[label]: totals for label, totals in tasks.items()},
            usage={names[label]: sums.usage(label, names) for label in tasks},
            revision=self._revision,
        )
        if (total := sums.total(with_running)) is None:
            return segment
        shared_j = max(0.0, total.gpu_j - total.energy_j)
        has_own_counts = all(own[label].invocations == totals.invocations for label, totals in tasks.items())
        return replace(
            segment,
            total_j=total.energy_j - outline.reading_w * total.read_s,
            shared_j=shared_j,
            busy_until_s=total.time_s,
            busy_until_mj=total.counter.energy_mj if total.counter else None,
            is_replayable=self._is_replayable
            and has_own_counts
            and not sums.running
            and shared_j <= SHARED * total.energy_j,
        )

    def _opening_flags(self) -> Flags:
        device, sensor = self.target.device, self.recorder.sensor
        if device is None or sensor is None:
            return flag("no_sensor", cause=self.target.no_sensor or "the sensor could not be read as the run began")
        if self._source == POWER_SAMPLES and not sensor.flags:
            warn_once(
                f"{device.info.shown_name} has no energy counter of its own, so its power readings are integrated. "
                "They are coarser: track long tasks, or many calls."
            )
        flags = dict(sensor.flags)
        if device.info.mig:
            flags |= flag("mig")
        return flags | flag(device.info.caveat) if device.info.caveat else flags

    def _idle_flags(self, sums: RunSums) -> Flags:
        if not (self._source and self.plan.measures and sums.start):
            return {}
        flags = quality.idle_faults(sums.idle_before, sums.idle_after, list(sums.pauses.values()), self._watch.contexts)
        if self.plan.waits:
            return flags
        flags.pop("idle_unpaired", None)  # nobody cut a wait short, and the margin allows for it
        return flag("idle_not_seen") if flags.keys() & {"idle_missing", "idle_asleep"} else flags

    def _device_info(self) -> DeviceInfo | None:
        device = self.target.device
        if device is None or device.info.source == "simulated":
            return device.info if device else None
        return replace(device.info, source=self._source or "none")


def _taken_from_gaps_j(segment: Segment, totals: Totals, cost: Rows) -> float:
    """Give the standard deviation of what the fit may have moved into a task from the short gaps between its calls.

    A moment of no work at a call's end looks like a gap that draws less. So it shows as gaps below the GPU's power
    just after work, which is known only once the work is over.
    """
    if totals.others_j or not (baseline := segment.baseline(totals)):  # a neighbour's work is in every gap
        return 0.0
    resting_w = baseline.power_w + segment.reading_w
    if segment.after_work_w and segment.idle_after:
        resting_w += max(0.0, segment.after_work_w - segment.idle_after.power_w)
    return max(0.0, float(resting_w * cost["gap_s"][0] - cost["gap_j"][0])) / SURE_OF_GAPS
