"""Which run a task's figures go to."""

from __future__ import annotations

from collections.abc import Callable

from energy_tracking.export import mlflow_runs
from energy_tracking.export.base import Address
from energy_tracking.export.destination import Destination
from energy_tracking.export.mlflow import MlflowExporter
from energy_tracking.export.queue import ExportQueue
from energy_tracking.options import Options
from energy_tracking.provenance.environment import global_rank
from energy_tracking.routing.run import Run, Standby
from energy_tracking.routing.wandb_routes import WandbRoutes


class Runs:
    def __init__(self, queue: ExportQueue, finish: Callable[[Run], None]) -> None:
        self.stage: Run | None = None  # of the Lightning stage in progress, which decorated calls inside it join
        self.default: Run | None = None  # started for decorated calls that were made under no run
        self._queue = queue
        self._by_id: dict[str, Run] = {}
        self.wandb = WandbRoutes(self.unlogged, finish)
        self.of_other_rank = self.unlogged(quiet=True)  # its only one, as rank 0 decides where the figures go
        self._nowhere = self.unlogged()

    def for_call(self, options: Options) -> Run | None:
        """A decorated call's run. None if it has none yet."""
        if global_rank() > 0:
            return self.of_other_rank
        if not options.logs:
            return self._nowhere
        found = self.stage
        if options.uses("mlflow"):
            mlflow_runs.load()
            found = self.with_id(options.run_id) if options.run_id else found or self.active()
        return self.wandb.for_call(found, options, self.start_default) or self.default

    def active(self) -> Run | None:
        return self.with_id(run_id) if (run_id := mlflow_runs.active_run_id()) else None

    def with_id(self, run_id: str, uri: str | None = None) -> Run:
        if run_id not in self._by_id:
            self._by_id[run_id] = Run(Destination(self._queue, MlflowExporter(run_id, uri)))
        return self._by_id[run_id]

    def start(self, options: Options | None = None, address: Address | None = None) -> Run:
        """`address` is that of a run which another process started for this one's job."""
        if options and not options.uses("mlflow"):
            return self.unlogged()
        if inherited := mlflow_runs.inherited_run_id():
            return self.with_id(inherited)
        return Run(Destination(self._queue, MlflowExporter(address.run_id if address else None, address=address)))

    def start_default(self) -> Run:
        self.default = self.default or self.start()
        return self.default

    def standby(self) -> Standby:
        return Standby(Destination(self._queue, MlflowExporter(mlflow_runs.inherited_run_id())))

    def unlogged(self, quiet: bool = False) -> Run:
        return Run(Destination(self._queue), quiet)
