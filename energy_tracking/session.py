"""The one session of a process. It wires the parts together and owns the threads."""

from __future__ import annotations

import atexit
import concurrent.futures.thread  # noqa: F401 (registers the pools' exit hook now, so that ours runs before it)
import contextlib
import os
import threading
import time
from collections.abc import Hashable, Iterator, Sequence

from energy_tracking.analysis.flags import Flags
from energy_tracking.capture.timeline import Tally
from energy_tracking.devices import cuda
from energy_tracking.distributed.job import Job
from energy_tracking.engine.boards import Boards, check_sensors
from energy_tracking.engine.calls import Call, Probe
from energy_tracking.engine.measurement import Measurement, is_held
from energy_tracking.engine.pairing import Pairing
from energy_tracking.engine.task import Task
from energy_tracking.errors import absorb, warn_once
from energy_tracking.export import mlflow_runs, registry
from energy_tracking.export.queue import PATIENCE_S, ExportQueue
from energy_tracking.provenance import environment
from energy_tracking.record.segment import Segment
from energy_tracking.routing.run import Run, Standby
from energy_tracking.routing.runs import Runs
from energy_tracking.runtime.clock import Clock
from energy_tracking.runtime.termination import Termination, keep_exit_by_sigint, uncaught_error

MAX_TASK_NAMES = 1000
COLLECT_EVERY_S = 1.0
UNDECIDED_S = 40.0  # how long the calls inside a decorated function wait for it to open a run of its own
LOCK_S = 10.0  # how long a signal waits for the session


class Session:
    def __init__(self, clock: Clock) -> None:
        self.clock = clock
        self._queue = ExportQueue()
        self.boards, self.runs = Boards(clock), Runs(self._queue, self.finish)
        self._pairing, self._job = Pairing(clock), Job()
        self._lock = threading.RLock()  # for everything but `begin` and `end` of a task that is already prepared
        self._probes: dict[Hashable, Probe] = {}
        self._names: set[str] = set()
        self._used: dict[Run, None] = {}  # the latest last
        self._undecided: Measurement | None = None
        self._ended_run_id: str | None = None  # MLflow's last, when the undecided call began
        self._ending = False
        self.termination = Termination(self._is_at_rest, lambda: self.wind_up(failed=True), self._cut_short)
        self._stop_collecting = clock.repeat(self._collect_if_free, "energy-analyst")

    def begin(self, task: Task) -> Call | None:
        """None if this call is not tracked. A span inside a graph capture would time the capture, not the work."""
        if cuda.is_capturing():
            return None
        key = (task.route, mlflow_runs.active_run_id() if task.follows_active_run else None, registry.active_runs())
        if (probe := self._probes.get(key)) and (call := probe.begin()):
            return call
        with self._lock:
            if (probe := self.prepare(task)) is None:
                return None
            self._probes[key] = probe
            call = probe.begin()
            for measurement in self._pairing.measurements:
                measurement.time_first_mark()
            return call

    def end(self, call: Call, tally: Tally) -> None:
        if cuda.is_capturing():
            call.cancel()
        else:
            call.end(tally)
        if (undecided := self._undecided) and not undecided.in_call:
            with self._lock:
                self._decide()

    def prepare(self, task: Task, trial: int | None = None) -> Probe | None:
        """Find the task's run and devices, hash its state, and take the opening idle if none is open."""
        with self._lock:
            if not self._admit(task.name):
                return None
            run = task.run or self.runs.for_call(task.options)
            targets = task.targets or self.boards.select(task.options.devices)
            check_sensors(targets, task.options.strict)
            measurement = self._measurement(run, task)
            measurement.add(task)
            measurement.trial = measurement.trial if trial is None else trial
            meters = [measurement.meter(target, self.boards) for target in targets]
            if closed := [meter for meter in meters if not meter.is_open]:
                environment.describe()  # slow the first time
                if run not in self._used:
                    self._change_run()
                if run:
                    self._use(run)
            if task.is_joint and self.runs.stage in (None, run):
                self._job.enlist(measurement)
            if closed:
                self._pairing.open(measurement, closed, fresh_idle=trial == 0)
                self._undecided = self._undecided if run else measurement
            return measurement.probe(task, meters)

    def take_stock(self, run: Run, label: str) -> None:
        """Brings the run's sums up to now, with those of every rank that comes here with this label."""
        with self._locked() as locked:  # Lightning saves a checkpoint from a signal handler when Slurm requeues a job
            for measurement in self._pairing.measurements if locked else ():
                if measurement.run is run:
                    measurement.finish_work(failed=False)
                    measurement.take_stock(label)

    def close(self, run: Run, failed: bool = False) -> list[Segment]:
        """Close the run's idle pair and log it."""
        with self._lock:
            return self._close([each for each in self._decided() if each.run is run], failed, run is self.runs.stage)

    def finish(self, run: Run, failed: bool = False, table: object = None) -> None:
        """Close the run's pair, show its figures and wait for its tracker."""
        with contextlib.suppress(KeyboardInterrupt):  # the work is done, and the code after it should still run
            self.close(run, failed)
        with self._lock:
            if not run.concluded:
                run.conclude(failed, table)
        self._wait_for_trackers([run])

    def flush(self, failed: bool = False, flags: Flags | None = None) -> list[Run]:
        """Finish every run, and return them, with the one used latest last."""
        with self._lock:
            self._decide()
            for measurement in self._decided():
                measurement.flags |= flags or {}
            with contextlib.suppress(KeyboardInterrupt):
                if measurements := self._decided():
                    self._close(measurements, failed, patient=self._ending)
                else:
                    self._job.log_latecomers(wait=self._ending and not failed)
            self._conclude(runs := list(self._used), failed)
        self._wait_for_trackers(runs)
        return runs

    def wind_up(self, failed: bool) -> None:
        """As the process ends. A stage that is still on got no hook: so it goes in a worker of ddp_spawn that fails."""
        self._ending = True  # a call that is still running must not open a journal again
        try:
            self.flush(failed or self.runs.stage is not None)
        finally:
            self._ending = False

    def enter_stage(self, run: Run | None) -> None:
        self.runs.stage = run
        self._probes = {}

    def stop(self) -> None:
        self._stop_collecting()
        self.termination.stand_down()
        self._job.stop()
        self.boards.stop()
        self._queue.shutdown()

    def _admit(self, name: str) -> bool:
        if len(self._names) < MAX_TASK_NAMES:
            self._names.add(name)
        elif name not in self._names:
            warn_once(
                f"There are already {MAX_TASK_NAMES:,} task names, so {name!r} and any further ones are not tracked. "
                "Keep step numbers and ids out of names.",
                key="too many names",
            )
        return name in self._names

    def _measurement(self, run: Run | None, task: Task) -> Measurement:
        if run is None:
            if self._undecided is None:
                self._ended_run_id = mlflow_runs.last_ended_run_id()
            return self._undecided or Measurement(self.runs.standby(), task.options.idle, self.clock)
        if run.destination.exporters and not (task.options.run_id and task.run is None):
            self._decide(run)  # the function that is running has opened this run, or a Trainer has
        found = next((each for each in self._pairing.measurements if each.run is run), None)
        return found or Measurement(run, task.options.idle, self.clock)

    def _change_run(self) -> None:
        """One idle closes the earlier runs' pairs, and will open the new run's."""
        self._close(self._decided())
        going_on = [self.runs.stage, *(measurement.run for measurement in self._decided())]
        self._conclude([run for run in self._used if run not in going_on], failed=False)

    def _decided(self) -> list[Measurement]:
        return [measurement for measurement in self._pairing.measurements if measurement is not self._undecided]

    def _decide(self, run: Run | None = None) -> None:
        """Give a run to the call that began under none: by default the one that it opened, else one of ours."""
        if (measurement := self._undecided) is None:
            return
        if (run := run or self.runs.active()) is None:
            ended = mlflow_runs.last_ended_run_id()
            run = self.runs.with_id(ended) if ended and ended != self._ended_run_id else None
        run = self.runs.wandb.joined(run, measurement.options) or self.runs.start_default()
        standby, measurement.run, self._undecided, self._probes = measurement.run, run, None, {}
        assert isinstance(standby, Standby)
        self._use(run)
        standby.hand_to(run)
        measurement.team.rename(run)

    def _use(self, run: Run) -> None:
        self._used.pop(run, None)
        self._used[run] = None
        run.start()

    def _close(self, measurements: Sequence[Measurement], failed: bool = False, patient: bool = False) -> list[Segment]:
        self._probes = {}
        return self._pairing.close(measurements, failed, patient) if measurements else []

    def _conclude(self, runs: Sequence[Run], failed: bool) -> None:
        for run in runs:
            if not run.concluded:
                run.conclude(failed)

    def _wait_for_trackers(self, runs: Sequence[Run]) -> None:
        deadline_s = time.perf_counter() + PATIENCE_S
        with contextlib.suppress(KeyboardInterrupt):
            for run in runs:
                run.wait_for_tracker(deadline_s)

    def _is_at_rest(self) -> bool:
        """Whether this thread, which a signal may have stopped anywhere, is outside the session."""
        return not is_held(self._lock) and not any(each.is_held for each in self._pairing.measurements)

    @contextlib.contextmanager
    def _locked(self) -> Iterator[bool]:
        """For signals. False if the lock cannot safely be had."""
        locked = self._is_at_rest() and self._lock.acquire(timeout=LOCK_S)
        try:
            yield locked
        finally:
            if locked:
                self._lock.release()

    def _cut_short(self) -> None:
        """Ends every run from a thread that may not call CUDA, as the job's own is stuck."""
        with self._locked() as locked:
            if locked:
                self._decide()
                for measurement in self._pairing.measurements:
                    measurement.cut_short()
                self._conclude(list(self._used), failed=True)
            self._wait_for_trackers(list(self._used))

    def _collect_if_free(self) -> float:
        """Returns when it is next due."""
        if self._lock.acquire(blocking=False):
            try:
                self._collect()
            except Exception as error:
                absorb(error, "analysing the readings")
            finally:
                self._lock.release()
        return self.clock.now() + COLLECT_EVERY_S

    def _collect(self) -> None:
        if self._ending:
            return
        if undecided := self._undecided:
            waited_until_s = self.clock.now() if undecided.team.size > 1 else undecided.busy_until_s
            overdue = waited_until_s > undecided.created_s + UNDECIDED_S
            if run := self.runs.active() or (self.runs.start_default() if overdue else None):
                self._decide(run)
        for measurement in self._pairing.measurements:
            measurement.collect()


clock = Clock()  # for the next session
_current: Session | None = None
_creating = threading.Lock()


def current() -> Session:
    global _current
    if _current is None:
        with _creating:
            _current = _current or Session(clock)
    return _current


def existing() -> Session | None:
    return _current


def _flush_at_exit() -> None:
    if _current is not None:
        try:
            _current.termination.wait_if_signalled()
            _current.wind_up(failed=uncaught_error() is not None)
            _current.termination.wait_if_signalled()
        except Exception as error:
            absorb(error, "logging at exit")


def _stop() -> None:
    if _current is not None:
        _current.stop()
        keep_exit_by_sigint()
    _forget()


def _forget() -> None:
    global _current, _creating
    if _current is not None:
        _current.termination.stand_down()
    _current, _creating = None, threading.Lock()


# By the time of atexit, MLflow's run may be gone and thread pools refuse work. The private hook comes before that, but
# also before other threads are joined, so atexit is still needed for what they track afterwards.
with contextlib.suppress(AttributeError, RuntimeError):
    threading._register_atexit(_flush_at_exit)  # type: ignore[attr-defined]
atexit.register(_stop)
atexit.register(_flush_at_exit)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget)  # a child has none of the threads, and may hold their locks
