"""One device's two streams, and the ledger in which they meet."""

from __future__ import annotations

import copy
import math
import uuid
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from energy_tracking.analysis import quality
from energy_tracking.analysis.baseline import Baseline, given
from energy_tracking.analysis.baseline import Idles as IdlesByState
from energy_tracking.analysis.data import STAMP, TELEMETRY, Rows, between
from energy_tracking.analysis.finished import Finished
from energy_tracking.analysis.flags import Flags, flag
from energy_tracking.analysis.idle import Idle
from energy_tracking.analysis.ledger import NO_SPANS, Ledger
from energy_tracking.analysis.readout import COUNTER, POWER_SAMPLES
from energy_tracking.analysis.totals import Charges
from energy_tracking.devices import cuda
from energy_tracking.devices.base import DeviceInfo
from energy_tracking.devices.selection import Target
from energy_tracking.devices.simulated import SimulatedDevice
from energy_tracking.engine.idling import Idles, sharpened
from energy_tracking.errors import warn_once
from energy_tracking.options import IdlePlan
from energy_tracking.record.peaks import Peaks, raised
from energy_tracking.record.segment import Segment
from energy_tracking.record.trace import TracePart
from energy_tracking.recorder.gpus import Boards
from energy_tracking.recorder.sampler import Feed
from energy_tracking.recorder.timeline import Drained, Timeline
from energy_tracking.recorder.timers import CudaTimer, HostTimer
from energy_tracking.runtime.clock import Clock

STAMP_LAG_S = 0.5  # by when the sampler has delivered a moment's stamps


class Harvest(NamedTuple):
    """What there is to log since the last collection."""

    charges: list[Charges]
    stamps: Rows
    telemetry: Rows
    trace: TracePart | None
    blocks: list[Finished]


@dataclass
class _Pair:
    """What a meter keeps from one idle to the next."""

    opened_s: float
    source: str  # a task and its idles must come from the same one
    idle_before: Idle | None
    feed: Feed | None
    ledger: Ledger
    trace: TracePart
    watch: quality.Watch
    flags: Flags
    peaks: Peaks = field(default_factory=dict)
    joined_late: bool = False
    running: Rows = field(default_factory=lambda: NO_SPANS)  # as of the last collection
    known_until_s: float = -math.inf


class Meter:
    def __init__(self, target: Target, boards: Boards, clock: Clock) -> None:
        self._boards, self._clock = boards, clock
        self.target = target
        self.sampler = boards.sampler(target.device) if target.device else None
        self.sensor = None if target.no_sensor else self.sampler  # the sampler, if its sensor can be read
        self._ordinal = target.ordinal
        self._pair: _Pair | None = None
        if isinstance(target.device, SimulatedDevice):
            self.timeline = Timeline(clock.now, lambda: HostTimer(clock.now), target.device.load)
        else:
            self.timeline = Timeline(clock.now, self._find_timer)

    @property
    def is_open(self) -> bool:
        return self._pair is not None

    @property
    def held_memory(self) -> bool:
        """Whether the driver has listed memory of this job's on the board, during this pair."""
        return bool(self._pair and self._pair.peaks.get("own_memory_bytes"))

    @property
    def key(self) -> object:
        return self.target.device or self.target.ordinal

    @property
    def settled_s(self) -> float:
        return self._pair.ledger.settled_s if self._pair else math.inf

    @property
    def latest_idle(self) -> Idle | None:
        """The opening one, or else a pause, if it shows the board as the work found it: awake, with its context."""
        pair = self._pair
        if pair is None or (idle := pair.idle_before or next(iter(pair.ledger.pauses), None)) is None:
            return None
        return None if idle.asleep or (idle.contexts == 0 and pair.watch.contexts) else idle

    @property
    def _is_gpu(self) -> bool:
        return self.target.device is None or self.target.device.info.kind == "gpu"

    def open(self, now_s: float, idles: Idles, plan: IdlePlan) -> None:
        source, flags, window_s = COUNTER, {}, None
        if sensor := self.sensor:
            source, flags, window_s = sensor.source, sensor.flags, sensor.device.info.power_window_s
            if source == POWER_SAMPLES and not flags:
                warn_once(
                    f"{sensor.device.info.name} has no energy counter to read, so its power readings are integrated. "
                    "They are coarser: track long tasks, or many calls."
                )
        idle = self._own(idles, source)
        ledger = Ledger(
            now_s,
            idle.power_w if idle else self._given_idle_w(plan),
            source,
            window_s,
            settle_s=plan.settle_s if plan.measures else None,
            quiet_pct=idle.utilization_pct if idle else None,
            reading_w=idle.reading_w if idle and not plan.by_protocol else 0.0,
        )
        feed, trace = self.sampler.feed() if self.sampler else None, TracePart(uuid.uuid4().hex)
        self._pair = _Pair(now_s, source, idle, feed, ledger, trace, quality.Watch(now_s, source), flags)
        if self.sampler:
            self.sampler.ask_for_telemetry()  # so that the shortest run has a point

    def join(self, other: Meter, tasks: Collection[int], since_s: float, plan: IdlePlan) -> None:
        """Opens with no wait, in step with the other's blocks, and takes part in those tasks' calls since then."""
        assert other._pair is not None
        self.open(other._pair.ledger.settled_s, {}, plan)
        assert self._pair is not None
        self._pair.joined_late = True
        self.timeline.copy_from(other.timeline, tasks, since_s)

    def collect(self, drained: Drained, closed_s: float | None = None) -> Harvest:
        pair = self._pair
        assert pair is not None
        stamps, telemetry = pair.feed.drain() if pair.feed else (np.empty(0, STAMP), np.empty(0, TELEMETRY))
        counted = pair.ledger.add(stamps if self.sensor else stamps[:0], drained.spans, telemetry)
        pair.running, pair.known_until_s, pair.ledger.paused = drained.running, drained.known_until_s, drained.paused
        if closed_s is None:
            charges = pair.ledger.advance(drained.known_until_s - STAMP_LAG_S, drained.running)
        else:
            charges = pair.ledger.close(closed_s)

        (trace := pair.trace).add(stamps, drained.spans, telemetry)
        if finished := trace.is_full or closed_s is not None:
            pair.trace = TracePart(trace.segment_id, trace.number + 1)
        if pair.idle_before and self.sensor:
            pair.idle_before = sharpened(pair.idle_before, self.sensor)
        if self.sensor:
            pair.watch.add(stamps, telemetry)
            if "driver_hanging" not in pair.flags and (silent_s := self.sensor.hanging_s()):
                pair.flags = pair.flags | flag("driver_hanging", silent_s=silent_s)
        stamps, telemetry = (between(rows, pair.opened_s, math.inf) for rows in (counted, telemetry))
        pair.peaks = raised(pair.peaks, telemetry) if self._is_gpu else {}
        return Harvest(charges, stamps, telemetry, trace if finished else None, pair.ledger.take_finished())

    def segment(self, idles: Idles, plan: IdlePlan, names: Sequence[str], flags: Flags, **shared: Any) -> Segment:
        """The sums so far. `shared` holds the fields that are the same for all of a measurement's devices."""
        pair = self._pair
        assert pair is not None
        idle = self._own(idles, pair.source)
        flags = flags | pair.flags | pair.watch.flags | pair.ledger.flags | self._flags(names)
        busy_s = max((totals.busy_s for totals in pair.ledger.tasks.values()), default=0.0)
        flags |= quality.too_few_readings(pair.source, pair.ledger.period_s, busy_s)
        if self.sensor and plan.measures:
            flags |= quality.idle_faults(pair.idle_before, idle, pair.ledger.pauses, pair.watch.contexts)
        if (pair.joined_late and idle) or not plan.waits:
            flags.pop("idle_unpaired", None)  # nobody cut a wait short, and the margin allows for it
        if not plan.waits and (lacking := flags.keys() & {"idle_missing", "idle_asleep"}):
            flags = {name: flags[name] for name in flags.keys() - lacking} | flag("idle_not_seen")
        return Segment(
            id=pair.trace.segment_id,
            device=self._device_info(pair.source),
            clock=self.timeline.timer.name,
            opened_s=pair.opened_s,
            idle_before=pair.idle_before,
            idle_after=idle,
            given_idle_w=self._given_idle_w(plan),
            opening_idle_w=pair.ledger.idle_w,
            tick_period_s=pair.ledger.period_s,
            total_j=pair.ledger.total_j,
            tasks={names[task]: replace(totals) for task, totals in pair.ledger.tasks.items()},
            flags=flags,
            peaks=pair.peaks,
            usage=pair.ledger.usage.by_name(names),
            pauses=pair.ledger.pauses,
            reading_w=pair.ledger.reading_w,
            after_work_w=pair.ledger.after_work_w,
            by_protocol=plan.by_protocol,
            **shared,
        )

    def settled_copy(self, now_s: float, lag_s: float | None = None) -> tuple[Meter, list[Finished]]:
        """A meter whose `segment` holds all that has been collected, or all up to `lag_s` ago. This one runs on."""
        assert self._pair is not None
        twin = copy.copy(self)
        pair = twin._pair = replace(self._pair, ledger=copy.deepcopy(self._pair.ledger))
        if lag_s is None:
            pair.ledger.close(now_s, pair.running)
        else:
            pair.ledger.settle_until(min(now_s - lag_s, pair.known_until_s), pair.running)
        return twin, pair.ledger.take_finished()

    def baseline(self, task: int, plan: IdlePlan) -> Baseline | None:
        """From the idles so far."""
        assert self._pair is not None
        if (given_w := self._given_idle_w(plan)) is not None:
            info = self._device_info(self._pair.source)
            return given(given_w, info.source if info else None)
        ledger = self._pair.ledger
        if (totals := ledger.tasks.get(task)) is None:
            return None
        found = IdlesByState.of(self._pair.idle_before, None, ledger.pauses).baseline(totals.conditions, totals.busy_s)
        return found and replace(found, power_w=found.power_w - ledger.reading_w)

    def close(self) -> None:
        self._pair = None

    def _own(self, idles: Idles, source: str) -> Idle | None:
        idle = idles.get(self.sensor) if self.sensor else None
        return idle if idle and idle.source == source else None

    def _given_idle_w(self, plan: IdlePlan) -> float | None:
        """`idle_w` is a GPU's. The host's idle power is another, so it is measured or missing."""
        return plan.idle_w if self._is_gpu else None

    def _device_info(self, source: str) -> DeviceInfo | None:
        device = self.target.device
        if device is None or device.info.source == "simulated":
            return device.info if device else None
        return replace(device.info, source=source if self.sensor else "none")

    def _flags(self, names: Sequence[str]) -> Flags:
        flags: Flags = {}
        target, timeline = self.target, self.timeline
        if target.no_sensor:
            return flag("no_sensor", cause=target.no_sensor)
        if target.device and target.device.info.mig:
            flags |= flag("mig")
        if target.device and target.device.info.caveat:
            flags |= flag(target.device.info.caveat)
        if timeline.timer.untied_s:
            flags |= flag("clock_untied", untied_s=timeline.timer.untied_s)
        if timeline.overlap:
            flags |= flag("tasks_overlap", task=names[timeline.overlap[0]], other=names[timeline.overlap[1]])
        return flags

    def _find_timer(self) -> HostTimer | None:
        """None until the job has a context on the board: nothing is queued till then, so the host's clock is exact."""
        if (torch_cuda := cuda.started()) is None:
            return None
        if self._ordinal is None and self.target.device:
            self._ordinal = cuda.ordinal_of(self.target.device.info)
        if self._ordinal is None:
            return HostTimer(self._clock.now)
        if (is_used := self._boards.has_context(self._ordinal)) is None:
            is_used = self._is_likely_used()
        return CudaTimer(self._clock.now, torch_cuda, self._ordinal) if is_used else None

    def _is_likely_used(self) -> bool:
        """Where nothing tells. A job that has yet to choose among its boards has its first call in which to do so."""
        target = self.target
        if not (self._boards.has_choice and (target.by_default or target.is_spare)):
            return True
        return self.timeline.has_marked and (not target.by_default or self._ordinal == cuda.current_ordinal())
