"""Which run a task's figures go to."""

from __future__ import annotations

from energy_tracking.measuring.run import Run
from energy_tracking.options import Options
from energy_tracking.provenance.environment import global_rank
from energy_tracking.trackers import mlflow_runs
from energy_tracking.trackers.writer import Writer


class Runs:
    def __init__(self, writer: Writer) -> None:
        self.stage: Run | None = None  # of the Lightning stage in progress, which decorated calls inside it join
        self.default: Run | None = None  # started for decorated calls that were made under no run
        self._writer = writer
        self._by_id: dict[str, Run] = {}
        self._nowhere = self.unlogged(quiet=global_rank() > 0)

    def for_call(self, options: Options) -> Run | None:
        """A decorated call's run. None if it has none yet."""
        if not options.logs or global_rank() > 0:
            return self._nowhere
        mlflow_runs.load()
        if options.run_id:
            return self.with_id(options.run_id)
        return self.stage or self.active() or self.default

    def active(self) -> Run | None:
        return self.with_id(run_id) if (run_id := mlflow_runs.active_run_id()) else None

    def with_id(self, run_id: str, uri: str | None = None) -> Run:
        if run_id not in self._by_id:
            self._by_id[run_id] = self._in_mlflow(run_id, uri)
        return self._by_id[run_id]

    def start(self) -> Run:
        inherited = mlflow_runs.inherited_run_id()
        return self.with_id(inherited) if inherited else self._in_mlflow(None, None)

    def start_default(self) -> Run:
        self.default = self.default or self.start()
        return self.default

    def unlogged(self, quiet: bool = False) -> Run:
        return Run(self._writer, None, quiet)

    def _in_mlflow(self, run_id: str | None, uri: str | None) -> Run:
        from energy_tracking.trackers.mlflow import MlflowTracker  # slow, and not needed with trackers=[]

        return Run(self._writer, MlflowTracker(uri or mlflow_runs.tracking_uri(), run_id))
