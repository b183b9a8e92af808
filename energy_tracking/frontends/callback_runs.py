"""Which run each of a callback's Trainer calls goes to, and what is kept from one call to the next."""

from __future__ import annotations

import os
from typing import Any

from energy_tracking.errors import warn_once
from energy_tracking.export import mlflow_runs
from energy_tracking.export.wandb import WandbExporter
from energy_tracking.frontends.spawning import Left, Relay, is_spawned
from energy_tracking.options import Options
from energy_tracking.record.merge import Record, merge
from energy_tracking.record.resumes import Saved
from energy_tracking.routing.run import Run
from energy_tracking.routing.runs import Runs


class CallbackRuns:
    def __init__(self) -> None:
        self._relay = Relay()
        self._pid = os.getpid()
        self._record: Record | None = None
        self._own: Run | None = None
        self._last: Run | None = None
        self._training_id: str | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_record": self.record, "_own": None, "_last": None}  # threads and locks stay behind

    @property
    def record(self) -> Record | None:
        left = self._relay.left()
        return merge(left.saved.segments) if left else self._record

    @record.setter
    def record(self, record: Record | None) -> None:
        self._relay.clear()
        self._record = record

    def saved(self) -> Saved | None:
        """What a checkpoint holds when it is saved between Trainer calls."""
        left = self._relay.left()
        return left.saved if left else self._last.saved(self._training_id) if self._last else None

    def choose(self, runs: Runs, trainer: Any, logger: Any, options: Options) -> Run:
        """`logger` is the Trainer's MLFlowLogger, if it has one."""
        if self._pid != os.getpid():  # a forked child has none of the threads behind them
            self._pid, self._own, self._last = os.getpid(), None, None
        if not trainer.is_global_zero:
            return runs.of_other_rank
        if trainer.fast_dev_run:
            return runs.unlogged()
        if not options.logs:
            return self._own_run(runs, options)
        named = self._named(runs, trainer, logger, options) if options.uses("mlflow") else None
        target = WandbExporter.logger_run(trainer)
        return runs.wandb.joined(named, options, target) or runs.wandb.joined(
            self._own_run(runs, options), options, target
        )

    def note(self, trainer: Any, run: Run, record: Record, training_id: str | None) -> None:
        """A Trainer call has ended."""
        self._record, self._last = record, run
        left = self._relay.left()
        self._training_id = training_id or (left.saved.training_id if left else self._training_id)
        if not is_spawned(trainer):
            self._relay.clear()
        elif trainer.is_global_zero:
            address = run.destination.mlflow.address() if run.destination.mlflow else None
            self._relay.leave(Left(run.saved(self._training_id), run is self._own, address))

    def _named(self, runs: Runs, trainer: Any, logger: Any, options: Options) -> Run | None:
        active_id = mlflow_runs.active_run_id() or (self._relay.active_run_id if is_spawned(trainer) else None)
        if options.run_id:
            return runs.with_id(options.run_id, logger.experiment.tracking_uri if logger else None)
        if logger and logger.run_id:
            if active_id not in (None, logger.run_id):
                warn_once(
                    f"MLflow run {active_id} is active, but the MLFlowLogger has its own, {logger.run_id}, which gets "
                    "the energy figures. Give the logger run_id= to have one run."
                )
            return runs.with_id(logger.run_id, logger.experiment.tracking_uri)
        return runs.with_id(active_id) if active_id else None

    def _own_run(self, runs: Runs, options: Options) -> Run:
        left = self._relay.left()
        left = left if left and left.own else None
        if self._own is None or left:
            self._own = runs.start(options, left.address if left else None) if options.logs else runs.unlogged()
        if left:
            self._own.carry_on(left.saved.segments)
        return self._own
