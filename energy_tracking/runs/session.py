"""The one session of a process. It builds the parts, and lets one thread at a time into them."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Callable, Iterator, Sequence

from energy_tracking.analysis.flags import Flags
from energy_tracking.analysis.recent import Window
from energy_tracking.devices import cuda, limits
from energy_tracking.engine.measurement import TICKS_S, Measurement
from energy_tracking.errors import absorb
from energy_tracking.export.queue import PATIENCE_S, ExportQueue
from energy_tracking.processing.processor import Processor
from energy_tracking.record.merge import Record, merge
from energy_tracking.record.segment import Segment
from energy_tracking.recorder.account import Account
from energy_tracking.recorder.calls import Call, Probe, forget_calls
from energy_tracking.recorder.gpus import Boards, check_sensors
from energy_tracking.recorder.timeline import Tally
from energy_tracking.runs import live
from energy_tracking.runs.router import Router, open_runs
from energy_tracking.runs.run import Run
from energy_tracking.runs.task import Task, TaskNames
from energy_tracking.runtime import background, process
from energy_tracking.runtime.clock import Clock

COLLECT_EVERY_S = 1.0
SNAPSHOT_WAIT_S, WINDOW_WAIT_S = 10.0, 1.0
POLL_S, PREVIEW_SHARE = 0.05, 0.25  # between previews, and the most of a core that they may take


class Session:
    def __init__(self, clock: Clock) -> None:
        self.clock, self.boards, self._queue = clock, Boards(clock), ExportQueue()
        self.router = Router(self._queue, self.finish)
        self._processor = Processor(clock, self.boards, self.router)
        self._lock = threading.RLock()  # for everything but `begin` and `end` of a task that is already prepared
        self._names = TaskNames()
        self._is_capturing: Callable[[], bool] = self._is_capturing_once_started  # then torch's own takes its place
        self._exiting = False
        self._callers: list[None] = []  # one for each thread that is waiting to begin a call
        self._next_preview_s = 0.0
        self._hurried: list[Account] = []
        self._stop_collecting = clock.repeat(self._collect, "energy-collector")
        process.sigterm.start(self._at_sigterm, self._lock)

    def begin(self, task: Task, run: Run | None = None, wait: bool = True) -> Call | None:
        """None if it is not tracked, or without `wait` is not prepared. With no run, the router chooses one."""
        if self._is_capturing():  # a span would time the capture, not the work
            return None
        key = (task.key, run or (open_runs() if task.logs else None))
        if (prepared := self._processor.probes.get(key)) and (call := prepared[0].begin()):
            if task.has_updates:
                prepared[1].update(task)
            return call
        if not (wait and self._names.admit(task.name)):
            return None
        with self._entered():
            probe, _ = self._processor.probes[key] = self._prepare(task, run)
            call = probe.begin()
            for pipeline in self._processor.pipelines:
                pipeline.measurement.time_marks()
            return call

    def admits(self, task: Task) -> bool:
        return self._names.admit(task.name) and not self._is_capturing()

    def preparer(self, task: Task) -> Callable[[], None]:
        """What another thread may call, so that this one's next `begin` of the task need not wait."""
        key = (task.key, open_runs() if task.logs else None)

        def prepare() -> None:
            with self._entered():
                self._processor.probes[key] = self._prepare(task, None)
                if not task.options.idle.waits:  # a server's calls open no runs, and one of them is always in flight
                    self._processor.resolve_run(force=True)
                    self._processor.probes[key] = self._prepare(task, None)

        return prepare

    def end(self, call: Call, tally: Tally, raised: bool = False) -> None:
        if self._is_capturing():
            call.cancel()
        else:
            call.end(tally)
        self._processor.last_call_raised = raised
        if self.router.provisional:
            self._resolve_if_quiet()

    def prepare(self, task: Task, run: Run, trial: int | None = None) -> Probe | None:
        """Finds the task's devices, hashes its state, and takes the opening idle if none is open."""
        with self._locked():
            return self._prepare(task, run, trial)[0] if self._names.admit(task.name) else None

    def enter_stage(self, run: Run | None) -> None:
        _stop_chains()
        self.router.stage = run
        self._processor.probes.clear()

    @property
    def is_interrupted(self) -> bool:
        """When Slurm requeues a job, Lightning saves from a signal handler, which may have stopped this thread here."""
        return any(map(process.is_held, [self._lock, *(each.measurement.lock for each in self._processor.pipelines)]))

    def snapshot(self, run: Run, label: str) -> None:
        with self._locked_within(SNAPSHOT_WAIT_S) as has_lock:
            if has_lock:
                self._processor.snapshot(run, label)

    def close(self, run: Run, failed: bool = False) -> list[Segment]:
        """Closes the run's idle pair, and logs it."""
        with self._locked():
            return self._processor.close(run, failed)

    def finish(self, run: Run, failed: bool = False, table: object = None) -> None:
        """Closes the run's pair, shows its figures and waits for its trackers."""
        with contextlib.suppress(KeyboardInterrupt):  # the work is done, and the code after it should still run
            self.close(run, failed)
        with self._lock:
            run.end(failed, table)
        self._wait_for_trackers([run])

    def flush(self, interrupted: bool = False, flags: Flags | None = None) -> list[Run]:
        """Finishes every run, and returns them, with the one used latest last."""
        _stop_chains()
        with self._locked():
            with contextlib.suppress(KeyboardInterrupt):
                self._processor.close_all(interrupted, flags or {}, self._exiting)
            runs = self._processor.end_runs(interrupted)
        self._wait_for_trackers(runs)
        return runs

    def flush_beside_others(self, flags: Flags, reset: bool) -> tuple[list[Run], Record]:
        """Like `flush`, unless other threads are at work: then it logs the calls that have finished, and no more."""
        closed = True
        _stop_chains()
        with self._locked():
            with contextlib.suppress(KeyboardInterrupt):
                closed = self._processor.close_if_quiet(flags, reset, lambda: bool(self._callers))
            runs = self._processor.end_runs(False) if closed else []
        if not closed:
            self.clock.sleep(TICKS_S)
            with self._lock:
                runs = self._processor.refresh()
        self._wait_for_trackers(runs)  # which also fetches what other processes have logged
        record = merge([]) if not runs else runs[-1].record if closed else runs[-1].record_so_far
        for run in runs if reset else ():
            run.reset()
        if reset and closed:
            self.router.function_runs.clear()
        return runs if closed else [], record

    def settle(self, account: Account) -> None:
        """Waits until the call has been given its cost. One fit serves all the calls that have ended by then."""
        while not account.is_settled and self._processor.pipelines:
            ended_s = max(end.device_s or self.clock.now() for end in account.ends.values())
            self.clock.sleep_until(max(ended_s + TICKS_S, self._next_preview_s))
            with self._lock:
                spent_s = self.clock.cpu_s()
                for pipeline in () if account.is_settled else self._processor.pipelines:
                    pipeline.preview()
                self._next_preview_s = self.clock.now() + max(POLL_S, (self.clock.cpu_s() - spent_s) / PREVIEW_SHARE)

    def hurry(self, accounts: Sequence[Account]) -> bool:
        """Whether they have their costs. If not, the collector sees to that within a second or two."""
        self._hurried = [account for account in accounts if not account.is_settled]
        return not self._hurried

    def windows(self, since_s: float) -> list[tuple[Segment, Window]]:
        """For each board. While an idle is being waited for there is no work, and the figures before it serve."""
        with self._locked_within(WINDOW_WAIT_S) as has_lock:
            return live.windows(self.boards, self._processor.pipelines if has_lock else [], since_s)

    def flush_at_exit(self, interrupted: bool) -> None:
        """A stage that is still on got no hook for its failure, as in Hugging Face's Trainer."""
        self._exiting = True  # a call that is still running must not open a journal again
        try:
            self.flush(interrupted or self.router.stage is not None)
        finally:
            self._exiting = False

    def shutdown(self) -> None:
        process.sigterm.stop()
        self._stop_collecting()
        self._processor.shutdown()
        self.boards.stop()
        self._queue.shutdown()

    def _prepare(self, task: Task, run: Run | None, trial: int | None = None) -> tuple[Probe, Measurement]:
        run = run or self.router.route(task.options)
        targets = task.targets or self.boards.select(task.options.devices)
        check_sensors(targets, task.options.strict)
        return self._processor.prepare(task, run, targets, trial)

    def _is_capturing_once_started(self) -> bool:
        if torch_cuda := cuda.started():
            self._is_capturing = torch_cuda.is_current_stream_capturing
        return cuda.is_capturing()

    def _resolve_if_quiet(self) -> None:
        """Once the outermost call has ended, nothing is left that could open a run for it."""
        if any(each.run.provisional and not each.measurement.in_call for each in self._processor.pipelines):
            with self._locked_within(0 if background.has_loop() else -1) as has_lock:
                if has_lock:
                    self._processor.resolve_run(force=True)

    @contextlib.contextmanager
    def _entered(self) -> Iterator[None]:
        """By a call, to which a `flush` gives way."""
        self._callers.append(None)
        try:
            with self._locked():
                yield
        finally:
            self._callers.pop()

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        with self._lock:
            process.sigterm.listen()
            yield

    @contextlib.contextmanager
    def _locked_within(self, timeout_s: float) -> Iterator[bool]:
        has_lock = self._lock.acquire(timeout=timeout_s)
        try:
            yield has_lock
        finally:
            if has_lock:
                self._lock.release()

    def _at_sigterm(self) -> None:
        limits.put_all_back()
        in_call = any(pipeline.measurement.in_call for pipeline in self._processor.pipelines)
        self.flush_at_exit(interrupted=in_call or not process.is_pool_worker())

    def _collect(self) -> float:
        """Returns when it is next due."""
        try:
            with self._locked_within(0) as has_lock:
                if has_lock and not self._exiting:
                    self._processor.collect()
                    hurried, self._hurried = self._hurried, []
                    for pipeline in self._processor.pipelines if hurried else ():
                        pipeline.measurement.preview()
        except Exception as error:
            absorb(error, "analysing the readings")
        return self.clock.now() + COLLECT_EVERY_S

    def _wait_for_trackers(self, runs: Sequence[Run]) -> None:
        deadline_s = time.perf_counter() + PATIENCE_S
        with contextlib.suppress(KeyboardInterrupt):
            for run in runs:
                run.destination.flush(deadline_s)
            if self._exiting or not any(run.awaits_idle for run in runs):  # a sweep goes on while its reports are drawn
                self._queue.wait_for_conclusions(time.perf_counter() + PATIENCE_S)


clock = Clock()  # for the next session
before_flush: list[Callable[[], None]] = []  # each cancels a call that only awaits a next step, which may not come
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


def _stop_chains() -> None:
    for stop in before_flush:
        stop()


def restart_on(other: Clock) -> None:
    global clock
    _stop()
    clock = other


def _flush_at_exit() -> None:
    if _current is not None:
        try:
            _current.flush_at_exit(interrupted=process.is_failing())
        except Exception as error:
            absorb(error, "logging at exit")
        process.sigterm.wait_if_signalled()


def _stop() -> None:
    if _current is not None:
        _current.shutdown()
    _forget()


def _forget() -> None:
    global _current, _creating
    _current, _creating = None, threading.Lock()
    forget_calls()


process.when_main_ends(_flush_at_exit)
process.at_exit(_stop)
process.at_exit(_flush_at_exit)  # for what other threads have tracked since; it runs before `_stop`
process.after_fork(_forget)
