"""The one session of a process. Integrations start and end calls here, and ask for runs to be flushed."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace

from energy_tracking.analysis.data import Window
from energy_tracking.analysis.flags import Flags
from energy_tracking.devices import cuda, limits
from energy_tracking.devices.selection import Target
from energy_tracking.errors import surviving
from energy_tracking.export.queue import PATIENCE_S, ExportQueue
from energy_tracking.options import IdlePlan, Options
from energy_tracking.record.merge import Record, merge
from energy_tracking.record.names import shown_name
from energy_tracking.record.provenance import environment
from energy_tracking.record.segment import Segment
from energy_tracking.recorder.calls import Call, CallFactory, forget_calls, latest_label
from energy_tracking.recorder.gpus import Gpus, check_sensors
from energy_tracking.recorder.recorder import Recorder
from energy_tracking.recorder.recorders import UPDATES_S, Recorders
from energy_tracking.recorder.timeline import Counts
from energy_tracking.runs.accounts import Account, CallCost
from energy_tracking.runs.closing import Closer
from energy_tracking.runs.job import Job
from energy_tracking.runs.ledger import Ledger
from energy_tracking.runs.ledgers import Ledgers
from energy_tracking.runs.live import LiveGpu
from energy_tracking.runs.opening import open_gpus
from energy_tracking.runs.placement import Placement
from energy_tracking.runs.ranks.coordinator import Coordinator
from energy_tracking.runs.router import Router, open_runs
from energy_tracking.runs.run import Run
from energy_tracking.runs.task import Task, TaskNames
from energy_tracking.runtime import process
from energy_tracking.runtime.clock import Clock

COLLECT_EVERY_S = 1.0
FIRST_MARK_S = 0.002
POLL_S, PEEK_SHARE = 0.05, 0.25  # between peeks for a call's result, and the most of a core that they may take
PROVISIONAL_S = 40.0  # how long the calls inside a decorated function wait for it to open a run of its own
REMEMBERED_RUNS = 32  # that have ended. An older one is opened again as another process would open it


class Session:
    """Turns tasks into labelled calls on the recorders, and their charges into runs. Any thread may use it."""

    def __init__(self, clock: Clock) -> None:
        self.clock, self.gpus, self._queue = clock, Gpus(clock), ExportQueue()
        self.recorders = Recorders(self.gpus, clock)
        self.ledgers = Ledgers(self.recorders, clock)
        self._lock, self._calls = self.recorders.lock, self.recorders.calls
        self.router = Router(self._queue, self._finish_with_tracker, self._lock)
        self._placement = Placement(self.gpus, self.recorders, self.ledgers)
        self._closer = Closer(self.recorders, self.ledgers, clock)
        self._job, self._names = Job(), TaskNames()
        self._runs: dict[Run, None] = {}  # that have been used, the latest last
        self._unclaimed_waits: dict[Recorder, Window] = {}  # opening waits, until a run on that GPU takes them
        # The threads whose last call raised. No exit hook sees a `raise SystemExit(1)`, but this is its usual cause.
        self._failing: set[threading.Thread] = set()
        self.is_over = False  # once it is shut down, and in a forked child
        self._is_exiting = self._is_terminated = False
        self._next_peek_s = 0.0
        self._is_peek_wanted = False
        self._stop_collecting = clock.repeat(self._collect, "energy-collector")
        process.sigterm.start(self._at_sigterm)

    def start_call(self, task: Task, run: Run | None = None, wait: bool = True) -> Call | None:
        """Start a call in that run, or in the one that the router chooses.

        There is none if it cannot be tracked, or if its task must first be prepared and it may not `wait` for that.
        """
        calls = self._calls
        if calls.is_capturing():  # a span would time the capture, not the work
            return None
        key = self.key_of(task, run)
        if (factory := calls.factories.get(key)) and (call := factory.start()):
            if task.has_updates and (ledger := self.ledgers.of_label(call.label)):
                ledger.tasks.update(task)
            return call
        while wait and (factory := self.prepare(task, run)):
            calls.factories[key] = factory
            if call := factory.start():
                # Marks are timed as later ones are made, and a call around the whole job makes no later one.
                self.recorders.resolve_until(self.clock.now(), self.recorders.all, FIRST_MARK_S, gap_s=0)
                return call
        return None

    def end_call(self, call: Call, counts: Counts, raised: bool = False) -> None:
        if self._calls.is_capturing():
            call.cancel()
        else:
            if self.gpus.holds_several and call.home != cuda.current_ordinal():
                self._placement.note_home()
            call.end(counts)
        if raised:
            self._failing = {each for each in self._failing if each.is_alive()} | {threading.current_thread()}
        elif self._failing:
            self._failing = self._failing - {threading.current_thread()}
        if (provisional := self.router.provisional) and not self._has_calls(provisional.run):
            self._bind_provisional(force=True)  # no call is left that could open a run for it

    def key_of(self, task: Task, run: Run | None) -> Hashable:
        """Give all that decides a call's run and its GPUs, so that calls with one key can share a factory."""
        where = run or (task.logs and (open_runs(), self.router.stage if self.router.stages else None))
        return task.key, where, self.gpus.holds_several and (cuda.current_ordinal(),)

    def admits(self, task: Task) -> bool:
        return self._names.admit(task.name) and not self._calls.is_capturing() and not process.sigterm.has_come

    def preparer(self, task: Task) -> Callable[[], None]:
        """Give what another thread may call, so that this one's next call of the task need not wait."""
        key, thread = self.key_of(task, None), threading.current_thread()

        def prepare() -> None:
            factory = self.prepare(task, thread=thread)
            if not task.options.idle.waits and self.router.provisional:
                self._bind_provisional(force=True)  # a server's calls open no runs, and one is always in flight
                factory = self.prepare(task, thread=thread)
            if factory:
                self._calls.factories[key] = factory

        return prepare

    def prepare(
        self, task: Task, run: Run | None = None, trial: int | None = None, thread: threading.Thread | None = None
    ) -> CallFactory | None:
        """Do all that is slow before a task's first call: choose its run and GPUs, hash its state, see the idle."""
        if not self.admits(task):
            return None
        process.sigterm.listen()
        run = run or self.router.route(task.options)
        chosen = task.targets or self.gpus.select(task.options.devices)
        check_sensors(chosen, task.options.strict)
        self._bind_provisional()
        ledger, thread = self.ledgers.of_run(run), thread or threading.current_thread()
        plan = ledger.plan if ledger else task.options.idle
        state_before = None if ledger and ledger.tasks.has_hashed(task) else task.hash_state()
        if ledger is None:
            environment.describe()  # slow the first time
            self._start_run(run, plan, thread)
        coordinator = self._job.coordinator_for(task, run, self.router.stage, self.ledgers)
        home = self._placement.note_home()
        self.gpus.look()
        targets = self._placement.targets(chosen, ledger, home)
        used = [self.recorders.of(target) for target in targets]
        if new := [each for each in used if not (ledger and each in ledger.builders)]:
            if ledger is None:
                coordinator.new_pair()
            is_fresh = plan.by_protocol and trial == 0
            opening = plan if task.may_wait else replace(plan, waits=False)
            waiting = open_gpus(new, used, opening, coordinator, self.recorders, self.ledgers, self.clock, is_fresh)
            self._unclaimed_waits |= waiting.drawn

        with self._lock:
            ledger = self.ledgers.open(run.bound_to or run, plan)
            ledger.coordinator, ledger.run.thread = coordinator, thread
            ledger.trial = ledger.trial if trial is None else trial
            ledger.tasks.add(task, state_before)
            timelines = self._placement.timelines(self._placement_now(targets, chosen, ledger, home), ledger, home)
            for recorder in self._unclaimed_waits.keys() & ledger.builders.keys():
                ledger.builders[recorder].waits.append(self._unclaimed_waits.pop(recorder))
            self._use(ledger.run)
            # Most provisional calls are over, and have their run, before a journal is of use.
            if new and not ledger.run.provisional:
                self.ledgers.log_progress(ledger, force=True)
            name = shown_name(task.name, ledger.tasks.by_name)
            factory = CallFactory(self._calls, timelines, ledger.label(task), name, chosen, home)
            factory.after_first_call = ledger.tasks.describe_environment
            return factory

    def see_idle(self, targets: Sequence[Target], options: Options) -> None:
        """Make the opening wait now, ahead of any run, for a job that is about to start a clock of its own."""
        self.gpus.look()
        used = [self.recorders.of(each) for each in self._placement.targets(targets, None, None)]
        waiting = open_gpus(used, used, options.idle, Coordinator(), self.recorders, self.ledgers, self.clock)
        self._unclaimed_waits |= waiting.drawn

    def enter_stage(self, run: Run | None) -> None:
        """Send this thread's decorated calls to that run, as a Trainer call or a notebook cell begins or ends."""
        _stop_chains()
        self.router.stage = run

    @property
    def is_interrupted(self) -> bool:
        """Whether a signal handler has stopped this thread in our code, as when Lightning saves for a requeue."""
        return process.is_held(self._lock) or process.is_held(self._calls.lock)

    def snapshot(self, run: Run, label: str) -> None:
        """Bring the run's unfinished sums up to now, for a checkpoint that every rank saves under this label."""
        if ledger := self.ledgers.of_run(run):
            self.recorders.finish_work(list(ledger.builders), failed=False)
            self.ledgers.snapshot(ledger, label)

    def close(self, run: Run, failed: bool = False) -> list[Segment]:
        """Close the run's segments and log them."""
        process.sigterm.listen()
        if not (ledgers := [each for each in self.ledgers.all if each.run is run]):
            return []
        self.gpus.look()
        is_stage = run is self.router.stage
        wants_idle = not (is_stage and self._closer.is_in_sweep(ledgers))
        return self._closer.close(ledgers, failed=failed, wants_idle=wants_idle, is_patient=is_stage)

    def finish(self, run: Run, failed: bool = False, table: object = None) -> None:
        """Close the run, show its figures and wait for its trackers."""
        with contextlib.suppress(KeyboardInterrupt):  # the work is done, and the code after it should still run
            self.close(run, failed)
        run.end(failed, table)
        self._wait_for_trackers([run])

    def flush(
        self, *, failed: bool = False, reset: bool = False, flags: Flags | None = None, is_last: bool = False
    ) -> Record:
        """Close runs, and return the record of the one that this thread used last, or else that any thread did.

        A thread other than the main one closes only its own runs, if it has any. A run that has calls in flight on
        other threads is logged as far as its calls have finished, and goes on.
        """
        _stop_chains()
        process.sigterm.listen()
        self.gpus.look()
        self._bind_provisional(force=True)
        own = self._own_runs()
        is_worker = threading.current_thread() is not threading.main_thread() and not self._is_exiting
        runs = own if own and is_worker else list(self._runs)
        if not runs:
            return merge([])
        shown = next((run for run in reversed(own) if run.is_active), runs[-1])
        ledgers = [each for each in self.ledgers.all if each.run in runs]
        for ledger in ledgers:
            ledger.flags |= flags or {}
        with contextlib.suppress(KeyboardInterrupt):
            if not ledgers:
                self._job.log_late_ranks(wait=self._is_exiting and not failed)
            wants_idle = not (reset and self._closer.is_in_sweep(ledgers))
            self._closer.close(
                ledgers, failed=failed, wants_idle=wants_idle, is_patient=self._is_exiting, is_last=is_last
            )
        ended = self._end_runs(runs, failed)
        self._wait_for_trackers(runs)  # which also fetches what other processes have logged
        record = shown.record
        for run in ended if reset else ():
            run.reset()
            self.router.forget_own(run)
        if reset:
            shown.reset()
        for run in () if self._is_exiting else ended:
            run.enforce_strict(record if run is shown else None)
        return record

    def cost(self, account: Account, wait: bool = True) -> CallCost:
        """Wait until the sensors have shown a call, and give its cost. One fit serves all that have ended by then."""
        while wait and not account.is_known and self.ledgers.all:
            ended_s = max(end.device_s or self.clock.now() for end in list(account.ends.values()))
            self.clock.sleep_until(max(ended_s + UPDATES_S, self._next_peek_s))
            spent_s = self.clock.cpu_s()
            if not account.is_known:
                self._calls.resolve()
                self.ledgers.charge_accounts()
            self._next_peek_s = self.clock.now() + max(POLL_S, (self.clock.cpu_s() - spent_s) / PEEK_SHARE)
        with self._lock:
            return account.cost()

    def live(self, since_s: float) -> list[LiveGpu]:
        """Sum each GPU's calls since then, over all runs."""
        self.time_marks()
        return self.ledgers.live(since_s)

    def time_marks(self) -> None:
        """Ask the GPUs when they reached the marks so far. Only the job's threads may do that."""
        if not self._calls.is_capturing():
            self._calls.resolve()

    def request_fit(self, accounts: Sequence[Account]) -> bool:
        """Say whether those accounts have their costs. If not, the collector sees to that within a second or two."""
        self._is_peek_wanted = not all(account.is_known for account in accounts)
        return not self._is_peek_wanted

    def flush_at_exit(self, failed: bool, is_last: bool) -> None:
        """Flush for a process that is ending. With `is_last`, calls that are still running count as far as they got."""
        self._is_exiting = True
        try:  # a stage that is still on got no hook for its failure, as in Hugging Face's Trainer
            self.flush(failed=failed or self.router.has_failed_stage(is_last), is_last=is_last)
        finally:
            self._is_exiting = False

    def shutdown(self) -> None:
        process.sigterm.stop()
        self._stop_collecting()
        self._job.shutdown()
        self.gpus.stop()
        self._queue.shutdown()

    def _finish_with_tracker(self, run: Run) -> None:
        _stop_chains()  # or a plain loop's open call would outlast the tracker's run
        self.finish(run)

    def _placement_now(
        self, targets: list[Target], chosen: Sequence[Target], ledger: Ledger, home: int | None
    ) -> list[Target]:
        """Place a task again if torch holds memory, as another thread may have gone to a GPU during the wait."""
        is_held = any(not each.no_sensor for each in self.gpus.held)
        return self._placement.targets(chosen, ledger, home) if is_held else targets

    def _own_runs(self) -> list[Run]:
        """Give the runs that this thread has worked in, with that of its latest call last."""
        ledger = None if (label := latest_label()) is None else self.ledgers.of_label(label)
        runs = list(self._runs)
        latest = [run for run in runs if ledger and run is ledger.run]
        return [run for run in runs if run.thread is threading.current_thread() and run not in latest] + latest

    def _has_calls(self, run: Run) -> bool:
        ledger = self.ledgers.of_run(run)
        return ledger is None or any(self.ledgers.of_label(call.label) is ledger for call in self._calls.in_flight())

    def _use(self, run: Run) -> None:
        if run.provisional:
            run.is_active = True
            return
        with self._lock:
            self._runs.pop(run, None)
            self._runs[run] = None
            run.start()

    def _start_run(self, run: Run, plan: IdlePlan, thread: threading.Thread) -> None:
        """Begin a run. If it is a new one, the runs that its thread leaves behind are over."""
        for ledger in self.ledgers.all if run not in self._runs else ():
            earlier = ledger.run
            is_left = earlier.thread is thread or not (earlier.thread and earlier.thread.is_alive())
            if not is_left or ledger.is_left or earlier.provisional or self.router.is_stage(earlier):
                continue
            if self._has_calls(earlier):
                continue
            if self._closer.can_put_off_idle(ledger) or not plan.waits or self._closer.is_disturbed(ledger):
                self._closer.leave(ledger)
            else:
                self._closer.close([ledger], failed=False, wants_idle=True)
                earlier.end(failed=False)
        run.thread = thread
        self._use(run)

    def _bind_provisional(self, force: bool = False) -> None:
        """Give the provisional run's ledger its real run, if the router can name one by now."""
        with self._lock:
            if (waiting := self.router.provisional) and (run := self.router.resolve(force)):
                self._use(run)
                waiting.run.bind_to(run)
                self._job.rename(waiting.run, run)
                if ledger := self.ledgers.of_run(waiting.run):
                    ledger.run = run
                self._calls.expire_factories()

    def _end_runs(self, runs: Sequence[Run], failed: bool) -> list[Run]:
        """End those of the runs that no other thread is still working in, and return them."""
        busy = {each.run for each in self.ledgers.all if self._closer.goes_on_elsewhere(each)}
        ended = [run for run in runs if run not in busy]
        failed = failed or self._is_terminated
        if failed and not runs[-1].is_active and runs[-1] in self.router.function_runs.values():
            runs[-1].set_status(failed=True)  # it stands for the process, so a flush was not its end
        for run in ended:
            run.end(failed or not self._failing.isdisjoint([run.thread, threading.current_thread()]))
        return ended

    def _wait_for_trackers(self, runs: Sequence[Run]) -> None:
        deadline_s = time.perf_counter() + PATIENCE_S
        with contextlib.suppress(KeyboardInterrupt):
            for run in runs:
                run.destination.flush(deadline_s)
            for send in after_closing:
                send(self, deadline_s, self._is_exiting)
            if self._is_exiting or not any(run.awaits_idle for run in runs):  # a sweep goes on while reports are drawn
                self._queue.wait_for_conclusions()

    def _at_sigterm(self) -> None:
        limits.put_all_back()
        self._calls.expire_factories()  # and no task is prepared any more, so no later call opens a journal again
        self._is_terminated = bool(self._calls.in_flight()) or not process.is_pool_worker()
        self.flush_at_exit(self._is_terminated, is_last=True)

    def _collect(self) -> float:
        """Settle and log what has come in, and return when that is next due. It makes no CUDA call."""
        with surviving("analysing the readings"):
            if not self._is_exiting:
                self._collect_once()
                for listener in after_collecting:
                    listener(self)
        return self.clock.now() + COLLECT_EVERY_S

    def _collect_once(self) -> None:
        if (provisional := self.router.provisional) and (ledger := self.ledgers.of_run(provisional.run)):
            # A lone call has nothing to show until it ends. The other ranks' calls may have.
            until_s = self.clock.now() if ledger.coordinator.size > 1 else ledger.ended_s
            self._bind_provisional(force=until_s > ledger.opened_s + PROVISIONAL_S)
        for run in self.ledgers.collect():
            run.end(failed=False)
        for ledger in self.ledgers.all:
            if label := ledger.coordinator.snapshot_request:
                self.ledgers.snapshot(ledger, label)
        for listener in list(self.ledgers.after_collecting):
            listener()
        if self._is_peek_wanted:
            self._is_peek_wanted = False
            self.ledgers.charge_accounts()
        with self._lock:
            for run in list(self._runs)[:-REMEMBERED_RUNS]:
                if not (run.is_active or run.awaits_idle or run.destination.has_unsent or self.ledgers.of_run(run)):
                    del self._runs[run]


clock = Clock()  # for the next session
before_flush: list[Callable[[], None]] = []  # each ends a call that only awaits a next step, which may not come
after_collecting: list[Callable[[Session], None]] = []  # each is called on the collector's thread
after_closing: list[Callable[[Session, float, bool], None]] = []  # each is given a deadline, and whether this is exit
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


def restart_on(other: Clock) -> None:
    global clock
    _stop()
    clock = other


def _stop_chains() -> None:
    for stop in before_flush:
        stop()


def _flush_at_exit(is_last: bool = True) -> None:
    if _current is not None:
        with surviving("logging at exit"):
            _current.flush_at_exit(process.is_failing(), is_last)
        process.sigterm.wait_if_signalled()


def _stop() -> None:
    if _current is not None:
        _current.shutdown()
    _forget()


def _forget() -> None:
    global _current, _creating
    if _current is not None:
        _current.is_over = True
    _current, _creating = None, threading.Lock()
    forget_calls()


process.when_main_ends(lambda: _flush_at_exit(is_last=not process.has_other_threads()))
process.at_exit(_stop)
process.at_exit(_flush_at_exit)  # for what other threads have tracked since; it runs before `_stop`
process.around_fork(after_in_child=_forget)
