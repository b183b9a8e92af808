"""One run's meters, from an opening idle to a closing one."""

from __future__ import annotations

import contextlib
import math
import uuid
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from energy_tracking.analysis.flags import Flags, flag
from energy_tracking.capture import ranges
from energy_tracking.capture.sampler import Sampler
from energy_tracking.devices.selection import Target
from energy_tracking.distributed.team import Team
from energy_tracking.engine.boards import Boards
from energy_tracking.engine.calls import Gate, Probe
from energy_tracking.engine.charts import Lane
from energy_tracking.engine.idling import Idles
from energy_tracking.engine.meter import Meter
from energy_tracking.engine.ranged import new_probe
from energy_tracking.engine.task import Task
from energy_tracking.engine.telemetry import Gauge
from energy_tracking.errors import absorb
from energy_tracking.options import IdlePlan, Options
from energy_tracking.provenance import environment
from energy_tracking.provenance.hashing import hash_state
from energy_tracking.record.names import shown_name
from energy_tracking.record.resumes import caught_up
from energy_tracking.record.segment import Checks, Process, Segment
from energy_tracking.routing.run import Run
from energy_tracking.runtime.clock import Clock

REFRESH_S = 15.0  # between a tracker's whole-run figures, at first
MAX_REFRESH_S = 30.0
REFRESH_SHARE = 0.01  # of the pair's age
BACKLOG_S = 1.0  # how long a failed job's queued work is given to finish
FIRST_MARK_S = 0.002


class Measurement:
    """Only its probes are thread-safe. For the rest, the caller holds the session's lock."""

    def __init__(self, run: Run, plan: IdlePlan, clock: Clock) -> None:
        self._clock = clock
        self.run = run
        self.plan = plan
        self.team = Team()
        self.flags: Flags = {}
        self.trial: int | None = None
        self.created_s = self._refreshed_s = self._reported_s = self._clock.now()
        self._gate = Gate(self._describe)
        self._environment: dict[str, Any] | None = None
        self._meters: dict[object, Meter] = {}
        self._gauges: defaultdict[Meter, Gauge] = defaultdict(Gauge)
        self._tasks: dict[str, Task] = {}  # by alias; a task's number is its place here
        self._aliases: dict[Hashable, str] = {}
        self._checks: dict[str, Checks] = {}
        self._pair_id = uuid.uuid4().hex

    @property
    def is_held(self) -> bool:
        """Whether this thread is in the midst of marking a span."""
        return is_held(self._gate.lock)

    @property
    def options(self) -> Options:
        """Its first task's."""
        return next(iter(self._tasks.values())).options

    @property
    def meters(self) -> list[Meter]:
        return [meter for meter in list(self._meters.values()) if meter.is_open and not meter.dismissed]

    @property
    def sensors(self) -> list[Sampler]:
        return [meter.sensor for meter in self.meters if meter.sensor]

    @property
    def in_call(self) -> bool:
        return any(meter.timeline.open for meter in self.meters)

    @property
    def busy_until_s(self) -> float:
        return max((meter.timeline.busy_until_s for meter in self.meters), default=-math.inf)

    def add(self, task: Task) -> None:
        """Hashes the task's state, so it comes before the opening idle."""
        known = self._tasks.get(alias := self._alias(task))
        if known is None or (task.options.has_state and not known.options.has_state) or task.run:
            self._tasks[alias] = task
        if task.options.has_state and alias not in self._checks:
            self._checks[alias] = Checks(state_before=_hash(task))

    def meter(self, target: Target, boards: Boards) -> Meter:
        key = target.device or target.ordinal
        if key not in self._meters or self._meters[key].dismissed:
            self._meters[key] = Meter(target, boards.sampler(target.device) if target.device else None, self._clock)
        return self._meters[key]

    def probe(self, task: Task, meters: Sequence[Meter]) -> Probe:
        timelines, number = [meter.timeline for meter in meters], list(self._tasks).index(self._alias(task))
        return new_probe(self._gate, timelines, number, shown_name(task.name, self._tasks))

    def open(self, meters: Sequence[Meter], idles: Idles) -> None:
        self._refreshed_s = now_s = self._clock.now()
        for meter in meters:
            meter.open(now_s, idles, self.plan)

    def time_first_mark(self) -> None:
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
        for meter in [] if failed else self.meters:
            with _cuda_errors_absorbed():
                meter.timeline.timer.synchronize()
        self._resolve(self._clock.now() + BACKLOG_S, gap_s=0.01)

    def hash_states(self) -> bool:
        """Whether there was any to hash."""
        for name, checks in self._checks.items():
            self._checks[name] = replace(checks, state_after=_hash(self._tasks[name]))
        return bool(self._checks)

    def collect(self) -> None:
        """Analyse and log what has come in. Makes no CUDA call, so any thread may do it."""
        self._harvest()
        now_s = self._clock.now()
        refresh_s = min(MAX_REFRESH_S, max(REFRESH_S, REFRESH_SHARE * (now_s - self.created_s)))
        if label := self.team.asked:
            self.take_stock(label)
        elif (refresh := now_s >= self._refreshed_s + refresh_s) or now_s >= self._reported_s + self.team.report_s:
            self.report(refresh)

    def report(self, refresh: bool = False) -> None:
        """The sums so far, for the journal or for rank 0."""
        self._reported_s = now_s = self._clock.now()
        self._refreshed_s = now_s if refresh else self._refreshed_s
        self.run.log_progress(self.team.share(self._unfinished(self._segments(now_s, {}, self.meters))), refresh)

    def take_stock(self, label: str | None = None) -> list[Segment]:
        """Like `report`, with every call that is known to have ended. It costs a fit, and makes no CUDA call."""
        self._harvest()
        now_s = self._clock.now()
        own = self._unfinished(
            map(caught_up, self._segments(now_s, {}, [each.settled_copy(now_s) for each in self.meters]))
        )
        self.run.log_progress(segments := self.team.share(own, label=label))
        return segments

    def cut_short(self) -> None:
        """Logs the sums so far as the last, for a process that is about to die."""
        self.flags |= flag("interrupted")
        self.team.gather(failed=True, idle_s=0)
        self.run.log_segments(self.take_stock())
        self.team.leave_closed(failed=True, idle_s=0)

    def close(self, idles: Idles) -> list[Segment]:
        """This rank's segments. Calls that are still running go on into a new pair, which those idles open."""
        with self._gate.lock:  # so that no call ends between the last collection and the close
            for meter in self.meters:
                meter.timeline.abandon()
            self._harvest(now_s := self._clock.now())
            segments = self._segments(now_s, idles, self.meters)
            running = [meter for meter in self.meters if meter.timeline.open]
            names = {list(self._tasks)[span.task] for meter in running for span in meter.timeline.open}
            for meter in self.meters:
                meter.close()
        strict = [task.name for task in self._tasks.values() if task.options.strict]
        self.run.log_segments(self.team.share(segments, closing=True), strict)
        self._checks = {name: Checks(checks.state_after) for name, checks in self._checks.items() if name in names}
        self.flags, self.trial, self._pair_id = {}, None, uuid.uuid4().hex
        self._gauges.clear()
        if running:
            self.team.follow(self.run)
            self.open(running, idles)
        return segments

    def _alias(self, task: Task) -> str:
        """Each set of devices has a lane of its own, as a call is counted on all the devices of its lane."""
        key = (task.name, None if task.run else task.options.devices)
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

    def _harvest(self, closed_s: float | None = None) -> None:
        with self._gate.lock:
            if dismissed := [key for key, meter in self._meters.items() if meter.dismissed]:
                self._meters = {key: meter for key, meter in self._meters.items() if key not in dismissed}
                self._gate.turn += 1
            drained = {meter: meter.timeline.drain() for meter in self.meters}
            running = {meter for meter in drained if any(span.start for span in meter.timeline.open)}
        # All devices settle the same blocks together, so that their charges can be added.
        known_until_s, harvests = min((each.known_until_s for each in drained.values()), default=0.0), {}
        for meter, each in drained.items():
            harvest = harvests[meter.target.device] = meter.collect(
                each._replace(known_until_s=known_until_s), closed_s
            )
            ended_s = float(each.spans["end_s"].max()) if len(each.spans) else None
            self._gauges[meter].add(
                harvest.stamps, harvest.telemetry, self._clock.now() if meter in running else ended_s
            )
        lanes = [Lane(alias, task.name, task.every_n_steps) for alias, task in self._tasks.items()]
        drawn = self.run.charts.add(harvests, lanes, self.team.rank, self.team.size, closing=closed_s is not None)
        drawn.worked = any(len(each.spans) for each in drained.values())
        self.run.name_tasks(lane.task for lane in lanes)
        self.run.log_drawn(self.team.pool(drawn, closing=closed_s is not None))

    def _unfinished(self, segments: Iterable[Segment]) -> list[Segment]:
        return [
            replace(segment, finished=False, total_j=max(segment.total_j, self._gauges[meter].total_j))
            for segment, meter in zip(segments, self.meters, strict=True)
        ]

    def _segments(self, now_s: float, idles: Idles, meters: Sequence[Meter]) -> list[Segment]:
        """`meters` are this one's, or copies of them."""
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
            "scope": " ".join(dict.fromkeys(task.options.scope for task in tasks if task.options.scope)) or None,
            "trial": self.trial,
            "tariff": next((task.options.tariff for task in tasks if task.options.tariff), None),
            "environment": described | {"settings": described["settings"] | precision},
            "process": Process(environment.clock_zero_unix_s(), self.team.rank, self.team.size),
            "joint_id": self.team.joint_id,
            "attempt": next((task.attempt for task in tasks if task.attempt), None),
            "aliases": {alias: task.name for alias, task in self._tasks.items() if alias != task.name},
        }
        return [
            meter.segment(
                idles,
                self.plan,
                list(self._tasks),
                flags,
                readings=gauge.means,
                busy_until_s=gauge.busy_until_s,
                **shared,
            )
            for meter, gauge in zip(meters, map(self._gauges.__getitem__, self.meters), strict=True)
        ]

    def _describe(self) -> None:
        # Before its first call, a function has not set its seed. By the close, the next run may have set another.
        self._environment = environment.describe()


def is_held(lock: Any) -> bool:
    """By this thread, which a signal handler may have stopped at any point. RLock has no public way to ask."""
    return bool(lock._is_owned())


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
