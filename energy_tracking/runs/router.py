"""Which run a task's figures go to. Every way in asks here, and `Router._choose` has all the rules."""

from __future__ import annotations

import logging
import threading
import time
import weakref
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, Literal

from energy_tracking.errors import surviving, warn_and_continue, warn_once
from energy_tracking.export import mlflow_runs, mlflow_store, registry
from energy_tracking.export.base import Address, RunExporter
from energy_tracking.export.destination import Destination
from energy_tracking.export.enclosing import enclosing
from energy_tracking.export.files import FileExporter
from energy_tracking.export.mlflow import MlflowExporter
from energy_tracking.export.queue import ExportQueue
from energy_tracking.options import Options
from energy_tracking.record.provenance.environment import global_rank
from energy_tracking.runs.run import Run

# Starting or ending a run takes a write or a request. MLflow's file store on a RAM disk needs 0.7 ms or more.
NO_CHANGE_S = 0.0002

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Caller:
    """What an integration knows, beside its options."""

    rank: int = field(default_factory=global_rank)
    dry_run: bool = False
    trainer: Any = None  # Lightning's, whose loggers may have runs
    logger: Any = None  # its MLFlowLogger
    active_run_id: str | None = None  # one that MLflow does not show: a parent process's, or one that has just ended
    previous: Run | None = None  # which its last call went to, and this one should too
    # When nothing is open:
    starts: Literal["now", "later", "if_named"] = "now"  # "if_named" is: only if `trackers` names a tracker
    own_runs: dict[Hashable, Run] = field(default_factory=dict)  # started for it; pass them again to go on in them
    own_address: Address | None = None  # of the run that another process started for it
    tracking_uri: str | None = None  # of that run, if it is not in this process's store


def one_off() -> Caller:
    """For `measure` and a notebook's cell, whose figures are of one GPU, and are shown on the spot."""
    return Caller(rank=0, dry_run=global_rank() > 0, starts="if_named")


@dataclass
class _Provisional:
    """A decorated call has begun under no run, and may yet open one."""

    run: Run  # only its journal is used, so that a call which is killed still gets a run from `sync`
    options: Options
    last_ended_run_id: str | None
    opened: Run | None = None


class Router:
    """Chooses the run for each task, and remembers the runs that are in use."""

    def __init__(self, queue: ExportQueue, finish: Callable[[Run], None], lock: threading.RLock) -> None:
        """`finish` logs a run's last figures, when a tracker is about to take no more."""
        self.stages: dict[threading.Thread, Run] = {}  # of each thread's Trainer call or notebook cell in progress
        self.function_runs: dict[Hashable, Run] = {}  # started for decorated calls, and kept for the process
        self._queue, self._finish, self._lock = queue, finish, lock
        # By MLflow's id, or by the other tracker's run that stands alone.
        self._by_id: weakref.WeakValueDictionary[Hashable, Run] = weakref.WeakValueDictionary()
        self._starting: set[tuple[Run, str]] = set()  # a run, and a tracker that some thread is starting one in for it
        self.provisional: _Provisional | None = None
        self._of_other_rank = self.unlogged(quiet=True)

    @property
    def stage(self) -> Run | None:
        """The run of this thread's Trainer call or cell. A worker with no run of its own has the main thread's."""
        if own := self.stages.get(threading.current_thread()):
            return own
        return None if mlflow_runs.has_own_run() else self.stages.get(threading.main_thread())

    @stage.setter
    def stage(self, run: Run | None) -> None:
        with self._lock:
            if run:
                self.stages[threading.current_thread()] = run
            else:
                self.stages.pop(threading.current_thread(), None)

    def is_stage(self, run: Run) -> bool:
        return run in list(self.stages.values())

    def has_failed_stage(self, is_last: bool) -> bool:
        """Say whether a stage is still on as the process ends, apart from those of threads that may yet finish."""
        return any(is_last or each is threading.main_thread() for each in list(self.stages))

    def forget_own(self, run: Run) -> None:
        """Have later decorated calls start a new run, if that one was started for them."""
        with self._lock:
            for kind in [kind for kind, each in self.function_runs.items() if each is run]:
                del self.function_runs[kind]

    def route(self, options: Options, caller: Caller | None = None) -> Run:
        """Choose a task's run. With no caller, it is a decorated call."""
        is_function = caller is None
        caller = caller or Caller(starts="later", own_runs=self.function_runs)
        _do_slow_lookups(options, caller)
        with self._lock:
            run, reason = self._choose(options, caller, self.stage if is_function else None)
        if caller.rank == 0 and not caller.dry_run and not run.provisional:
            if run.destination.mlflow:
                run.destination.mlflow.note_active_model()
            self._add_exporters(run, options, caller.trainer)
            if caller.starts != "if_named":  # the figures of `measure` are shown on the spot
                self._hand_back(run)
        if self.provisional and options.logs and run.destination.exporters and not (is_function and options.run_id):
            self.provisional.opened = None if run.provisional else run
        log.debug("Figures go to %s, as %s", run, reason)
        return run

    def resolve(self, force: bool) -> Run | None:
        """The real run in place of the provisional one: whichever the call has opened, or if forced one of ours."""
        call = self.provisional
        if call is None or not call.run.is_active or not (force or call.opened or mlflow_runs.active_run_id()):
            return None
        self.provisional = None
        if call.opened:
            self._add_exporters(call.opened, call.options)
            return call.opened
        ended = mlflow_runs.last_ended_run_id()
        ended = None if ended == call.last_ended_run_id else ended
        return self.route(call.options, Caller(rank=0, active_run_id=ended, own_runs=self.function_runs))

    def unlogged(self, quiet: bool = False) -> Run:
        return Run(Destination(self._queue), quiet=quiet)

    def _choose(self, options: Options, caller: Caller, stage: Run | None) -> tuple[Run, str]:
        """The first rule that applies."""
        if caller.dry_run:
            return self.unlogged(), "this is a dry run"
        if caller.rank:
            return self._of_other_rank, "rank 0 logs for the job"
        if not options.logs:
            return caller.previous or self._own_run(options, caller), "trackers is empty"
        active_id, logger = None, None
        if options.uses("mlflow"):
            active_id, logger = mlflow_runs.active_run_id() or caller.active_run_id, caller.logger
        uri = logger.experiment.tracking_uri if logger else None
        if options.run_id and mlflow_runs.can_load():
            return self._in_mlflow(options.run_id, _commands_uri(options.run_id) or uri), "run_id names it"
        if stage:
            return stage, "the call is inside a Trainer call or a cell that logs there"
        if logger and logger.run_id:
            _warn_of_two_runs(active_id, logger.run_id)
            return self._in_mlflow(logger.run_id, uri), "it is the MLFlowLogger's"
        if active_id:
            return self._in_mlflow(active_id), "it is MLflow's active run"
        if caller.previous:
            return caller.previous, "the Trainer's last call went there"
        opened = next(filter(None, _open_runs(options, caller.trainer).values()), None)
        if opened and "mlflow" not in (options.trackers or ()):
            return self._by_id.setdefault(opened, self.unlogged()), "that is open, and no MLflow run is asked for"
        if caller.starts == "if_named" and not options.trackers:
            return self.unlogged(), "no run is open, and trackers asks for none"
        if caller.starts == "later" and options.trackers in (None, ("mlflow",)) and "mlflow" not in caller.own_runs:
            return self._provisional_run(options), "no run is open yet, but the call may open one"
        return self._own_run(options, caller), "no run is open"

    def _own_run(self, options: Options, caller: Caller) -> Run:
        kind = "mlflow" if options.uses("mlflow") else options.trackers
        if kind not in caller.own_runs:
            if kind != "mlflow":
                run = self.unlogged()
            elif not mlflow_store.can_open(caller.tracking_uri):
                run = self.unlogged()
                if not ((command := enclosing()) and command.autolog):  # which keeps these figures with its own
                    run.destination.add(FileExporter())
            elif inherited := mlflow_runs.inherited_run_id():
                run = self._in_mlflow(inherited)
            else:
                address = caller.own_address
                run = self._new_run(MlflowExporter(address.run_id if address else None, caller.tracking_uri, address))
            caller.own_runs[kind] = run
        return caller.own_runs[kind]

    def _in_mlflow(self, run_id: str, uri: str | None = None) -> Run:
        return self._by_id.get(run_id) or self._by_id.setdefault(run_id, self._new_run(MlflowExporter(run_id, uri)))

    def _new_run(self, mlflow: MlflowExporter | None, provisional: bool = False) -> Run:
        return Run(Destination(self._queue, mlflow), provisional=provisional)

    def _provisional_run(self, options: Options) -> Run:
        if self.provisional and not self.provisional.run.is_active:  # its first call failed to begin
            self.provisional.options, self.provisional.last_ended_run_id = options, mlflow_runs.last_ended_run_id()
        if self.provisional is None:
            mlflow = MlflowExporter(mlflow_runs.inherited_run_id()) if mlflow_runs.can_load() else None
            run = self._new_run(mlflow, provisional=True)
            self.provisional = _Provisional(run, options, mlflow_runs.last_ended_run_id())
        return self.provisional.run

    def _hand_back(self, run: Run) -> None:
        """Under `energy-tracking run --autolog`, give the run's figures to that, which shows them with its own."""
        if not run.is_handed_back and (command := enclosing()) and command.autolog:
            with self._lock:
                run.hand_back_to(command.folder)

    def _add_exporters(self, run: Run, options: Options, trainer: Any = None) -> None:
        """Each other tracker gets a copy: in its open run, or in a new one if `trackers` names it."""
        for name, opened in _open_runs(options, trainer).items():
            kind = registry.exporters()[name]
            with self._lock:
                served = [each.run for each in run.destination.exporters if isinstance(each, kind)]
                if opened is not None and opened not in served:
                    self._add_exporter(run, kind(opened, False))
                if (
                    opened is not None
                    or served
                    or name not in (options.trackers or ())
                    or (run, name) in self._starting
                ):
                    continue
                self._starting.add((run, name))
            try:
                self._add_exporter(run, kind(kind.start_run(), True))
            except Exception as error:  # as when nobody has logged in
                warn_and_continue(error, f"starting a run in {name}")
            finally:
                self._starting.discard((run, name))

    def _add_exporter(self, run: Run, exporter: RunExporter) -> None:
        def finish() -> None:
            with surviving(f"logging to {exporter} as it finished"):
                if run.is_active:
                    self._finish(run)
            run.destination.remove(exporter)
            self._by_id.pop(exporter.run, None)

        run.destination.add(exporter)
        exporter.before_finish(finish)


class _Seen(threading.local):
    """The runs that were open when this thread last looked."""

    until_s = 0.0
    runs: Hashable = None


_seen = _Seen()


def open_runs() -> Hashable:
    """Changes whenever a decorated call's run may have. Calls too close together for that share one answer."""
    if (now_s := time.perf_counter()) > _seen.until_s:
        _seen.until_s, _seen.runs = now_s + NO_CHANGE_S, (mlflow_runs.active_run(), registry.active_runs())
    return _seen.runs


def _do_slow_lookups(options: Options, caller: Caller) -> None:
    """Import MLflow and have a Trainer's logger start its run, so that neither happens under the lock."""
    if options.logs and options.uses("mlflow") and not (caller.rank or caller.dry_run):
        if caller.logger:
            _ = caller.logger.experiment
        has_other_run = any(_open_runs(options, caller.trainer).values())
        if options.run_id or options.trackers or not (has_other_run or caller.starts == "if_named"):
            mlflow_runs.can_load()


def _commands_uri(run_id: str) -> str | None:
    """Give the store of that run if it is the enclosing command's, as the script may have set another."""
    command = enclosing()
    return command.run[0] if command and command.run and command.run[1] == run_id else None


def _open_runs(options: Options, trainer: Any) -> dict[str, Hashable | None]:
    """For each tracker beside MLflow that the options allow."""
    return {
        name: (kind.logger_run(trainer) if trainer else None) or kind.active_run()
        for name, kind in registry.exporters().items()
        if options.uses(name)
    }


def _warn_of_two_runs(active_id: str | None, logger_id: str) -> None:
    if active_id not in (None, logger_id):
        warn_once(
            f"MLflow run {active_id} is active, but the MLFlowLogger has its own, {logger_id}, which gets the energy "
            "figures. Give the logger run_id= to have one run."
        )
