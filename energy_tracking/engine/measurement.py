"""A set of tasks and their meters, from an opening idle to a closing one."""

from __future__ import annotations

import contextlib
import math
import os
import threading
import uuid
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from energy_tracking.analysis.finished import Finished
from energy_tracking.analysis.flags import Flags, flag
from energy_tracking.analysis.recent import Recent
from energy_tracking.devices.selection import Target
from energy_tracking.engine import accounts
from energy_tracking.engine.idling import Idles
from energy_tracking.engine.meter import Meter
from energy_tracking.engine.meters import Meters
from energy_tracking.engine.ranged import new_probe
from energy_tracking.errors import absorb
from energy_tracking.options import IdlePlan, Tariff
from energy_tracking.record.names import shown_name
from energy_tracking.record.provenance import environment
from energy_tracking.record.provenance.hashing import hash_state
from energy_tracking.record.resumes import caught_up
from energy_tracking.record.segment import WITHIN, Checks, Process, Segment
from energy_tracking.recorder import ranges
from energy_tracking.recorder.calls import Gate, Probe, enclosing_calls
from energy_tracking.recorder.gpus import Boards
from energy_tracking.recorder.sampler import Sampler
from energy_tracking.runs.charts import Collected, Lane
from energy_tracking.runs.task import Task
from energy_tracking.runs.telemetry import Gauge
from energy_tracking.runtime.clock import Clock

BACKLOG_S = 1.0  # how long a failed job's queued work is given to finish
FIRST_MARK_S = 0.002
TICKS_S = 0.3  # by when the sensor has shown a moment, and been read


class Preview(NamedTuple):
    """What one meter would give if it were closed a moment ago."""

    key: object
    segment: Segment
    blocks: list[Finished]  # those that have yet to settle
    names: list[str]


class Measurement:
    """Only its probes are thread-safe. For the rest, the caller holds the session's lock."""

    def __init__(self, plan: IdlePlan, boards: Boards, clock: Clock) -> None:
        self.plan, self._boards, self._clock = plan, boards, clock
        self.flags: Flags = {}
        self.strict_tasks: set[str] = set()
        self._gate = Gate(self._describe)
        self.lock = self._gate.lock
        self._environment: dict[str, Any] | None = None
        self._meters = Meters(boards, clock)
        self._following: set[int] = set()  # the tasks that name no device
        self._gauges: defaultdict[Meter, Gauge] = defaultdict(Gauge)
        self._tasks: dict[str, Task] = {}  # by alias; a task's number is its place here
        self._aliases: dict[Hashable, str] = {}
        self._checks: dict[str, Checks] = {}
        self._stateful: dict[str, Task] = {}  # the last of each alias to give a state
        self._scopes: dict[str, str] = {}
        self._units: dict[str, str] = {}  # by task
        self._tariff: Tariff | None = None
        self._trial: int | None = None
        self._opened_s = clock.now()
        self._pair_id = uuid.uuid4().hex

    @property
    def idle_length_s(self) -> float:
        return self.plan.settle_s + self.plan.idle_s

    @property
    def meters(self) -> list[Meter]:
        return self._meters.open

    @property
    def sensors(self) -> list[Sampler]:
        return [meter.sensor for meter in self.meters if meter.sensor]

    @property
    def in_call(self) -> bool:
        return any(meter.timeline.open for meter in self.meters)

    @property
    def busy_until_s(self) -> float:
        return max((meter.timeline.busy_until_s for meter in self.meters), default=-math.inf)

    @property
    def task_names(self) -> set[str]:
        return {task.name for task in self._tasks.values()}

    @property
    def is_busy_elsewhere(self) -> bool:
        """Whether calls are in flight that do not wait for the caller."""
        own = [call.spans for call in enclosing_calls() if call.thread == threading.get_ident()]
        with self._gate.lock:
            return any(
                not any(span.call is each for each in own) for meter in self.meters for span in meter.timeline.open
            )

    @property
    def latest_idles(self) -> Idles:
        return {meter.sensor: meter.latest_idle for meter in self.meters if meter.sensor}

    def can_share_idles(self, opened_since_s: float, measured_since_s: float) -> bool:
        """Whether it may close with no idle of its own, and leave the one that opened it to the next."""
        idles = self.latest_idles.values()
        fresh = all(idle and idle.window.end.time_s > measured_since_s for idle in idles)
        return bool(idles) and fresh and self.plan.waits and self._trial is None and self._opened_s > opened_since_s

    def add(self, task: Task, trial: int | None = None) -> None:
        """Hashes the task's state, so it comes before the opening idle."""
        if (alias := self._alias(task)) not in self._tasks or task.targets:
            self._tasks[alias] = task
        if task.options.has_state and alias not in self._checks:
            self._checks[alias] = Checks(state_before=_hash(task))
        if task.options.strict:
            self.strict_tasks.add(task.name)
        self._trial = self._trial if trial is None else trial
        self.update(task)

    def update(self, task: Task) -> None:
        """Of a state, scope, unit or rates, the last given holds. Any thread may call this for an added task."""
        options, alias = task.options, self._alias(task)
        self._tariff = options.tariff or self._tariff
        if options.has_state:
            self._stateful[alias] = task
        if options.scope:
            self._scopes[alias] = options.scope
        if options.unit:
            self._units[task.name] = options.unit

    def meters_for(self, task: Task, targets: Sequence[Target]) -> list[Meter]:
        """Those on which an added task is timed. The new ones are not open yet."""
        self._follow()
        if any(target.by_default for target in targets):
            self._following.add(self._number(task))
        return self._meters.of(targets)

    def probe(self, task: Task, meters: Sequence[Meter]) -> Probe:
        timelines = [meter.timeline for meter in meters]
        return new_probe(self._gate, timelines, self._number(task), shown_name(task.name, self._tasks))

    def open(self, meters: Sequence[Meter], idles: Idles) -> None:
        now_s = self._clock.now()
        self._opened_s = self._opened_s if self.meters else now_s
        for meter in meters:
            meter.open(now_s, idles, self.plan)

    def time_marks(self) -> None:
        """Marks are timed as later ones are made. A call around the whole job makes none, and would settle nothing."""
        self._resolve(self._clock.now() + FIRST_MARK_S, gap_s=0)

    def pause(self) -> None:
        with self._gate.lock:
            self._gate.turn += 1
            for meter in self.meters:
                with _cuda_errors_absorbed():
                    meter.timeline.pause()

    def resume(self) -> None:
        with self._gate.lock:
            for meter in self.meters:
                with _cuda_errors_absorbed():
                    meter.timeline.resume()

    def finish_work(self, failed: bool) -> None:
        """Learn the time of every span. A failed job's GPU may never finish, so it is only polled."""
        self._follow()
        for meter in [] if failed else self.meters:
            with _cuda_errors_absorbed():
                meter.timeline.timer.synchronize()
        self._resolve(self._clock.now() + BACKLOG_S, gap_s=0.01)

    def hash_states(self) -> None:
        for name, checks in self._checks.items():
            self._checks[name] = replace(checks, state_after=_hash(self._stateful[name]))
        for task in self._tasks.values():
            task.checks = task.recheck() if task.recheck else task.checks

    def collect(self, closed_s: float | None = None) -> Collected:
        """Analyses what has come in. Makes no CUDA call, so any thread may do it."""
        if closed_s is None:
            self._follow()
        with self._gate.lock:
            drained = {meter: meter.timeline.drain() for meter in self.meters}
            running = {meter for meter in drained if any(span.start for span in meter.timeline.open)}
        # All devices settle the same blocks together, so that their charges can be added.
        known_until_s, harvests = min((each.known_until_s for each in drained.values()), default=0.0), {}
        for meter, each in drained.items():
            harvest = harvests[meter] = meter.collect(each._replace(known_until_s=known_until_s), closed_s)
            ended_s = float(each.spans["end_s"].max()) if len(each.spans) else None
            self._gauges[meter].add(
                harvest.stamps, harvest.telemetry, self._clock.now() if meter in running else ended_s
            )
            self._account(meter, meter, harvest.blocks)
            if meter in self._meters.counted:
                recent, _ = self._boards.recent.setdefault(meter.key, (Recent(), None))
                for block in harvest.blocks:
                    recent.add(block, self._names)
        lanes = [Lane(alias, task.name, task.every_n_steps) for alias, task in self._tasks.items()]
        counted = {meter.target.device: harvests[meter] for meter in self._meters.counted}
        return Collected(counted, lanes, worked=any(len(each.spans) for each in drained.values()))

    def progress(self) -> list[Segment]:
        """The sums that have settled so far."""
        meters = self._meters.counted
        return self._unfinished(self._segments(self._clock.now(), {}, meters), meters)

    def snapshot(self) -> list[Segment]:
        """Like `progress`, with every call that has been collected. It costs a fit."""
        now_s, meters = self._clock.now(), self._meters.counted
        twins = [meter.settled_copy(now_s)[0] for meter in meters]
        return self._unfinished(map(caught_up, self._segments(now_s, {}, meters, twins)), meters)

    def preview(self) -> list[Preview]:
        """Up to the sensor's last tick, as of the last collection. It costs a fit."""
        now_s, meters = self._clock.now(), self._meters.counted
        lag_s = TICKS_S + max((sensor.lag_s for sensor in self.sensors), default=0.0)
        copies = {meter: meter.settled_copy(now_s, lag_s) for meter in self.meters}
        for meter, (twin, blocks) in copies.items():
            self._account(meter, twin, blocks)
        segments = self._segments(now_s, {}, meters, [copies[meter][0] for meter in meters])
        return [
            Preview(meter.key, replace(segment, finished=False), copies[meter][1], self._names)
            for meter, segment in zip(meters, segments, strict=True)
        ]

    def close(self, idles: Idles, shared: Idles | None = None) -> tuple[Collected, list[Segment]]:
        """Calls that are still running go on into a new pair, which those idles open, or else the shared ones."""
        with self._gate.lock:  # so that no call ends between the last collection and the close
            for meter in self.meters:
                meter.timeline.abandon()
            collected = self.collect(now_s := self._clock.now())
            segments = self._segments(now_s, idles, self._meters.counted)
            for meter, segment in zip(self._meters.counted, segments, strict=True):
                self._boards.recent[meter.key] = self._boards.recent[meter.key][0], segment
            running = [meter for meter in self.meters if meter.timeline.open]
            names = {list(self._tasks)[span.task] for meter in running for span in meter.timeline.open}
            for meter in self.meters:
                meter.close()
        self._checks = {name: Checks(checks.state_after) for name, checks in self._checks.items() if name in names}
        self.flags, self._trial, self._pair_id = {}, None, uuid.uuid4().hex
        self._gauges.clear()
        if running:
            self.open(running, shared or idles)
        return collected, segments

    @property
    def _names(self) -> list[str]:
        return [task.name for task in self._tasks.values()]

    def _account(self, meter: Meter, settled: Meter, blocks: Sequence[Finished]) -> None:
        if blocks:
            counted = blocks if meter in self._meters.counted else ()
            accounts.settle(meter.timeline, counted, settled.settled_s, lambda task: settled.baseline(task, self.plan))

    def _follow(self) -> None:
        self._boards.look()
        with self._gate.lock:
            self._gate.turn += self._meters.follow(self._following, self.plan)

    def _number(self, task: Task) -> int:
        return list(self._tasks).index(self._alias(task))

    def _alias(self, task: Task) -> str:
        """Each set of devices has a lane of its own, as a call is counted on all the devices of its lane."""
        key = (task.name, None if task.targets else task.options.devices)
        if key not in self._aliases:
            self._aliases[key] = f"{task.name}#{len(self._aliases)}" if task.name in self._tasks else task.name
        return self._aliases[key]

    def _resolve(self, deadline_s: float, gap_s: float) -> None:
        for timeline in (meter.timeline for meter in self.meters):
            with _cuda_errors_absorbed():
                while True:
                    with self._gate.lock:
                        timeline.resolve()
                    if timeline.timer.unresolved_since_s == math.inf or self._clock.now() > deadline_s:
                        break
                    self._clock.sleep(gap_s)

    def _unfinished(self, segments: Iterable[Segment], meters: Sequence[Meter]) -> list[Segment]:
        return [
            replace(segment, finished=False, total_j=max(segment.total_j, self._gauges[meter].total_j))
            for segment, meter in zip(segments, meters, strict=True)
        ]

    def _segments(
        self, now_s: float, idles: Idles, meters: Sequence[Meter], twins: Sequence[Meter] = ()
    ) -> list[Segment]:
        tasks = self._tasks.values()
        checks = {task.name: task.checks for task in tasks if task.checks != Checks()}
        for alias, hashed in self._checks.items():
            task = self._tasks[alias]
            checks[task.name] = replace(task.checks, state_before=hashed.state_before, state_after=hashed.state_after)
        ranks = max(task.ranks or environment.world_size() for task in tasks)
        flags = self.flags | (flag("one_rank_only", ranks=ranks) if ranks > 1 else {})  # until the others join it
        flags |= flag("profiled", tool=tool) if (tool := ranges.attached()) else {}
        precision = next(({"precision": task.precision} for task in tasks if task.precision), {})
        described = self._environment or environment.describe()
        shared = {
            "pair_id": self._pair_id,
            "closed_s": now_s,
            "checks": checks,
            "scope": " ".join(dict.fromkeys(self._scopes.values())) or None,
            "units": dict(self._units),
            "tuning": next((task.tuning for task in tasks if task.tuning), None),
            "within": os.environ.get(WITHIN),
            "trial": self._trial,
            "tariff": self._tariff,
            "environment": described | {"settings": described["settings"] | precision},
            "process": Process(environment.clock_zero_unix_s()),
            "attempt": next((task.attempt for task in tasks if task.attempt), None),
            "aliases": {alias: task.name for alias, task in self._tasks.items() if alias != task.name},
        }
        return [
            twin.segment(
                idles,
                self.plan,
                list(self._tasks),
                flags,
                readings=self._gauges[meter].means,
                busy_until_s=self._gauges[meter].busy_until_s,
                **shared,
            )
            for meter, twin in zip(meters, twins or meters, strict=True)
        ]

    def _describe(self) -> None:
        # Before its first call, a function has not set its seed. By the close, the next run may have set another.
        self._environment = environment.describe()


@contextlib.contextmanager
def _cuda_errors_absorbed() -> Iterator[None]:
    """The figures up to a CUDA error are still wanted."""
    try:
        yield
    except Exception as error:
        absorb(error, "timing the GPU")


def _hash(task: Task) -> str | None:
    try:
        return hash_state(task.options.state)
    except Exception as error:
        absorb(error, f"hashing the state of {task.name!r}", strict=task.options.strict)
        return None
