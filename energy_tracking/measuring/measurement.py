"""One run's meters, from an opening idle to a closing one."""

from __future__ import annotations

import contextlib
import math
import time
import uuid
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from energy_tracking.analysis.flags import Flags, flag
from energy_tracking.capture.sampler import Sampler
from energy_tracking.devices.selection import Target
from energy_tracking.errors import absorb
from energy_tracking.measuring.boards import Boards
from energy_tracking.measuring.calls import Gate, Probe
from energy_tracking.measuring.idling import Idles
from energy_tracking.measuring.meter import Meter
from energy_tracking.measuring.run import Run
from energy_tracking.measuring.task import Task
from energy_tracking.options import IdlePlan
from energy_tracking.provenance import environment
from energy_tracking.provenance.hashing import hash_state
from energy_tracking.record.segment import Checks, Segment

REFRESH_S = 15.0
BACKLOG_S = 1.0  # how long a failed job's queued work is given to finish


class Measurement:
    """Only its probes are thread-safe. For the rest, the caller holds the session's lock."""

    def __init__(self, run: Run | None, plan: IdlePlan) -> None:
        self.run = run  # None while a decorated function may yet open a run of its own
        self.plan = plan
        self.flags: Flags = {}
        self.trial: int | None = None
        self.created_s = self._refreshed_s = time.perf_counter()
        self._gate = Gate(self._describe)
        self._environment: dict[str, Any] | None = None
        self._meters: dict[object, Meter] = {}
        self._tasks: dict[str, Task] = {}  # a task's number is its place here
        self._checks: dict[str, Checks] = {}
        self._pair_id = uuid.uuid4().hex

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
        known = self._tasks.get(task.name)
        if known is None or (task.options.has_state and not known.options.has_state) or task.run:
            self._tasks[task.name] = task
        if task.options.has_state and task.name not in self._checks:
            self._checks[task.name] = Checks(state_before=_hash(task))

    def meter(self, target: Target, boards: Boards) -> Meter:
        key = target.device or target.ordinal
        if key not in self._meters or self._meters[key].dismissed:
            self._meters[key] = Meter(target, boards.sampler(target.device) if target.device else None)
        return self._meters[key]

    def probe(self, task: Task, meters: Sequence[Meter]) -> Probe:
        return Probe(self._gate, [meter.timeline for meter in meters], list(self._tasks).index(task.name))

    def open(self, meters: Sequence[Meter], idles: Idles) -> None:
        self._refreshed_s = now_s = time.perf_counter()
        for meter in meters:
            meter.open(now_s, idles, self.plan)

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
        deadline_s = time.perf_counter() + BACKLOG_S
        for timeline in (meter.timeline for meter in self.meters):
            with _cuda_errors_absorbed():
                if not failed:
                    timeline.clock.synchronize()
                while True:
                    with self._gate.lock:
                        timeline.resolve()
                    if timeline.clock.unresolved_since_s == math.inf or time.perf_counter() > deadline_s:
                        break
                    time.sleep(0.01)

    def hash_states(self) -> bool:
        """Whether there was any to hash."""
        for name, checks in self._checks.items():
            self._checks[name] = replace(checks, state_after=_hash(self._tasks[name]))
        return bool(self._checks)

    def collect(self, closed_s: float | None = None) -> None:
        """Analyse and log what has come in. Makes no CUDA call, so any thread may do it."""
        assert self.run is not None
        with self._gate.lock:
            if dismissed := [key for key, meter in self._meters.items() if meter.dismissed]:
                self._meters = {key: meter for key, meter in self._meters.items() if key not in dismissed}
                self._gate.turn += 1
            drained = {meter: meter.timeline.drain() for meter in self.meters}
        # All devices settle the same blocks together, so that their charges can be added.
        known_until_s = min((each.known_until_s for each in drained.values()), default=0.0)
        harvests = {
            meter.target.device: meter.collect(each._replace(known_until_s=known_until_s), closed_s)
            for meter, each in drained.items()
        }
        self.run.log_harvests(harvests, list(self._tasks), [task.every_n_steps for task in self._tasks.values()])
        if closed_s is None and (now_s := time.perf_counter()) > self._refreshed_s + REFRESH_S:
            self._refreshed_s = now_s
            self.run.log_progress(self._segments(now_s, {}))

    def close(self, idles: Idles) -> list[Segment]:
        """Calls that are still running go on into a new pair, which those idles open."""
        assert self.run is not None
        with self._gate.lock:  # so that no call ends between the last collection and the close
            for meter in self.meters:
                meter.timeline.abandon()
            self.collect(now_s := time.perf_counter())
            segments = self._segments(now_s, idles)
            running = [meter for meter in self.meters if meter.timeline.open]
            names = {list(self._tasks)[span.task] for meter in running for span in meter.timeline.open}
            for meter in self.meters:
                meter.close()
        self.run.log_segments(segments, [task.name for task in self._tasks.values() if task.options.strict])
        self._checks = {name: Checks(checks.state_after) for name, checks in self._checks.items() if name in names}
        self.flags, self.trial, self._pair_id = {}, None, uuid.uuid4().hex
        self.open(running, idles)
        return segments

    def _segments(self, now_s: float, idles: Idles) -> list[Segment]:
        tasks = self._tasks.values()
        checks = {task.name: task.checks for task in tasks if task.checks != Checks()}
        for name, hashed in self._checks.items():
            checks[name] = replace(
                self._tasks[name].checks, state_before=hashed.state_before, state_after=hashed.state_after
            )
        ranks = max(task.ranks or environment.world_size() for task in tasks)
        flags = self.flags | (flag("one_rank_only", ranks=ranks) if ranks > 1 else {})
        precision = next(({"precision": task.precision} for task in tasks if task.precision), {})
        described = self._environment or environment.describe()
        shared = {
            "pair_id": self._pair_id,
            "closed_s": now_s,
            "checks": checks,
            "scope": " ".join(dict.fromkeys(task.options.scope for task in tasks if task.options.scope)) or None,
            "trial": self.trial,
            "environment": described | {"settings": described["settings"] | precision},
        }
        return [meter.segment(idles, self.plan, list(self._tasks), flags, **shared) for meter in self.meters]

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
