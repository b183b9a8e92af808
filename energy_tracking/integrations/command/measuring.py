"""Measures a command: each execution is one task, between two idles."""

from __future__ import annotations

import contextlib
import os
import signal
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

from energy_tracking.analysis.series import Point
from energy_tracking.export import mlflow_runs
from energy_tracking.export.enclosing import Enclosing
from energy_tracking.integrations.command.child import Child, shell_code
from energy_tracking.integrations.command.joining import caller_for, started_runs
from energy_tracking.integrations.command.summary import summary
from energy_tracking.options import Options, count_samples
from energy_tracking.record.figures import task_figures
from energy_tracking.record.host import headline
from energy_tracking.record.merge import Record
from energy_tracking.record.names import stored_name
from energy_tracking.record.segment import WITHIN
from energy_tracking.recorder.gpus import check_sensors
from energy_tracking.recorder.timeline import Counts
from energy_tracking.runs import session
from energy_tracking.runs.router import Caller
from energy_tracking.runs.task import Task

TRACKER_START_S = 30.0
STARTUP = Path(__file__).parents[1] / "autolog" / "startup"
SCOPE = "From the command's start to its exit, loading included. The clocks-up tail after it is left out."


@dataclass(frozen=True)
class CommandResult:
    """How a measured command ended, and what it used."""

    code: int  # the last execution's; negative for a signal
    record: Record | None  # None if the command never ran


@dataclass(frozen=True)
class CommandPlan:
    """What the user has asked of `energy-tracking run`, beside the options that every way in has."""

    name: str
    repeat: int
    tags: dict[str, str]
    join: bool
    autolog: bool
    experiment: str | None


def measure_command(child: Child, options: Options, plan: CommandPlan) -> CommandResult:
    """An execution that fails is the last. Raises MeasurementError under `strict`, before the command has run."""
    current = session.current()
    targets = current.gpus.select(options.devices or ("all",))
    if options.devices is None:  # of those, the ones on which the command is seen to hold memory
        targets = [replace(target, by_default=target.device is not None, is_spare=False) for target in targets]
    check_sensors(targets, options.strict)
    # With a command that has run, there is always an exit code to pass on, so nothing later is strict.
    task = Task(stored_name(plan.name), replace(options, strict=False, scope=options.scope or SCOPE), targets)
    with tempfile.TemporaryDirectory(prefix="energy-run-", ignore_cleanup_errors=True) as folder:
        executions = _Executions(current, child, task, plan, Path(folder))
        with child.taking_signals():
            try:
                with contextlib.suppress(KeyboardInterrupt):
                    executions.execute()
            finally:
                code = executions.finish()
    return CommandResult(code, executions.run.record if executions.codes else None)


class _Executions:
    """Runs a command as tracked calls, and keeps each one's exit code and energy."""

    def __init__(self, current: session.Session, child: Child, task: Task, plan: CommandPlan, folder: Path) -> None:
        self._session, self._child, self._task, self._plan, self._folder = current, child, task, plan, folder
        self.codes: list[int] = []
        self._energies_mj: list[float] = []  # above idle, of those that succeeded
        # To join a run of the command's, ours stays provisional until the command has ended. Nothing is forced on the
        # command, which chooses its store, experiment and runs as it would alone.
        may_join = plan.join and plan.repeat == 1 and not mlflow_runs.inherited_run_id()
        may_join = may_join and task.options.uses("mlflow") and mlflow_runs.can_load()
        self.run = current.router.route(task.options, Caller(starts="later" if may_join else "now"))

    def execute(self) -> None:
        if not self.run.provisional:
            self.run.start()
            self.run.log_tags(self._plan.tags)
        request = self._request()
        variables = self._variables(request)
        try:
            for trial in range(self._plan.repeat):
                if not self._execute_once(trial, variables):
                    break
        finally:
            if segments := request.handed_back():
                self.run.log_segments(None, segments)
        if self._plan.autolog or started_runs(self._folder):  # so that the table has all that the run holds
            self.run.destination.catch_up(TRACKER_START_S)

    def finish(self) -> int:
        """Log and show the figures, and return the exit code."""
        run, codes = self.run, self.codes
        # Cut short between executions, it ends as the signal would have ended it.
        done = len(codes) == self._plan.repeat or any(codes)
        code = codes[-1] if done else -(self._child.stopped_by or signal.SIGINT)
        if run.is_active:
            run.log_tags(self._plan.tags | ({"energy.exit_code": str(shell_code(code))} if codes else {}))
        self._session.finish(run, failed=code != 0, table=summary(run.record, self._energies_mj) if codes else None)
        return code

    def _execute_once(self, trial: int, variables: dict[str, str]) -> bool:
        """Run the command between two idles, and say whether it may be repeated."""
        self._session.prepare(self._task, self.run, trial)
        call = self._session.start_call(self._task, self.run)
        assert call is not None  # there is no graph capture here, and one task name
        try:
            self.codes.append(code := self._child.execute(variables))
        except BaseException:
            call.cancel()
            raise
        if self.run.provisional:  # before the call's end, at which the session would choose for us
            self._join(failed=code != 0)
        self._session.end_call(call, Counts(samples=count_samples(self._task.options, (), {})))
        stopped = code != 0 or self._child.stopped_by is not None
        segments = self._session.close(self.run, failed=stopped)
        if stopped:
            return False
        energy_mj = task_figures(headline(segments), self._task.name)["idle_adjusted_mj_per_task"]
        if energy_mj is not None:
            self._energies_mj.append(energy_mj)
            self.run.log_points(self._task.name, [Point("idle_adjusted_mj_by_trial", trial, energy_mj)])
        return True

    def _join(self, failed: bool) -> None:
        """Choose the real run in place of the provisional one."""
        assert self.run.destination.mlflow is not None  # only a run in MLflow is ever provisional
        caller = caller_for(started_runs(self._folder), self.run.destination.mlflow.address(), failed)
        self.run = self._session.router.route(self._task.options, caller)

    def _request(self) -> Enclosing:
        """Make what the command's Python processes are told."""
        destination, options = self.run.destination, self._task.options
        request = Enclosing(str(self._folder))
        if destination.mlflow and self.run.provisional:
            request = replace(request, run_key=destination.mlflow.address().key)
        elif (self._plan.autolog or options.run_id) and (found := destination.mlflow_run(TRACKER_START_S)):
            request = replace(request, run=found, journal=destination.journal_name)
        if not self._plan.autolog:
            return request
        keywords = {name: getattr(options.idle, name) for name in ("settle_s", "idle_s", "idle_w")} | {
            "devices": options.devices,
            "trackers": ["mlflow"] if request.run_key or request.run else [],
            "run_id": request.run[1] if request.run else None,
        }
        return replace(request, autolog=keywords)

    def _variables(self, request: Enclosing) -> dict[str, str]:
        """Give what is added to the command's environment."""
        variables, plan = request.environment(), self._plan
        if request.run_key or request.autolog:
            paths = [str(STARTUP), self._child.environment.get("PYTHONPATH")]
            variables["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
        if request.autolog:
            variables |= {WITHIN: self._task.name, "ENERGY_TRACKING_REPORT": "0"}  # we draw it
        if plan.join and plan.experiment and "MLFLOW_EXPERIMENT_ID" not in self._child.environment:
            variables["MLFLOW_EXPERIMENT_NAME"] = plan.experiment
        if plan.join and self._task.options.run_id and request.run:  # which MLflow, in the command, then resumes
            variables |= {"MLFLOW_TRACKING_URI": request.run[0], "MLFLOW_RUN_ID": request.run[1]}
        return variables
