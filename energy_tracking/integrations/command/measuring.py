"""Measures a command: each execution is one task, between two idles."""

from __future__ import annotations

import contextlib
import json
import os
import signal
from dataclasses import dataclass, replace
from pathlib import Path

from energy_tracking import console
from energy_tracking.analysis.series import Point
from energy_tracking.integrations.command.child import Child, shell_code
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
from energy_tracking.runs.run import Run
from energy_tracking.runs.task import Task

TRACKER_START_S = 30.0
SCOPE = "From the command's start to its exit, loading included. The clocks-up tail after it is left out."


@dataclass(frozen=True)
class CommandResult:
    """How a measured command ended, and what it used."""

    code: int  # the last execution's; negative for a signal
    record: Record | None  # None if the command never ran


def measure_command(
    child: Child, options: Options, name: str, repeat: int, tags: dict[str, str], join: bool, autolog: bool
) -> CommandResult:
    """An execution that fails is the last. Raises MeasurementError under `strict`, before the command has run."""
    current = session.current()
    targets = current.gpus.select(options.devices or ("all",))
    if options.devices is None:  # of those, the ones on which the command is seen to hold memory
        targets = [replace(target, by_default=target.device is not None, is_spare=False) for target in targets]
    check_sensors(targets, options.strict)
    run = current.router.route(options, Caller())
    # With a command that has run, there is always an exit code to pass on, so nothing later is strict.
    task = Task(stored_name(name), replace(options, strict=False, scope=options.scope or SCOPE), targets)
    executions = _Executions(current, child, task, run)
    with child.taking_signals():
        try:
            with contextlib.suppress(KeyboardInterrupt):
                run.start()
                run.log_tags(tags)
                variables = _joining(run) if join else {}
                executions.run(repeat, variables | (_autologging(child, task, run) if autolog else {}))
                if autolog:
                    run.destination.catch_up(TRACKER_START_S)
        finally:
            codes = executions.codes
            # Cut short between executions, it ends as the signal would have ended it.
            done = len(codes) == repeat or any(codes)
            code = codes[-1] if done else -(child.stopped_by or signal.SIGINT)
            run.log_tags({"energy.exit_code": str(shell_code(code))} if codes else {})
            current.finish(run, failed=code != 0, table=summary(run.record, executions.energies_mj) if codes else None)
    return CommandResult(code, run.record if codes else None)


class _Executions:
    """Runs a command as tracked calls, and keeps each one's exit code and energy."""

    def __init__(self, current: session.Session, child: Child, task: Task, run: Run) -> None:
        self._session, self._child, self._task, self._run = current, child, task, run
        self.codes: list[int] = []
        self.energies_mj: list[float] = []  # above idle, of those that succeeded

    def run(self, repeat: int, variables: dict[str, str]) -> None:
        for trial in range(repeat):
            self._session.prepare(self._task, self._run, trial)
            call = self._session.start_call(self._task, self._run)
            assert call is not None  # there is no graph capture here, and one task name
            try:
                self.codes.append(code := self._child.execute(variables))
            except BaseException:
                call.cancel()
                raise
            self._session.end_call(call, Counts(samples=count_samples(self._task.options, (), {})))
            stopped = code != 0 or self._child.stopped_by is not None
            segments = self._session.close(self._run, failed=stopped)
            if code == 1 and "MLFLOW_RUN_ID" in variables:
                console.say(
                    "energy-tracking: if the command failed in mlflow.start_run, it sets an experiment or a store of "
                    "its own. Pass the same --experiment, or --no-join."
                )
            if stopped:
                return
            energy_mj = task_figures(headline(segments), self._task.name)["idle_adjusted_mj_per_task"]
            if energy_mj is not None:
                self.energies_mj.append(energy_mj)
                self._run.log_points(self._task.name, [Point("idle_adjusted_mj_by_trial", trial, energy_mj)])


def _joining(run: Run) -> dict[str, str]:
    """The variables with which MLflow, in the command, resumes our run and starts none."""
    if (found := run.destination.mlflow_run(TRACKER_START_S)) is None:
        return {}
    return dict(zip(("MLFLOW_TRACKING_URI", "MLFLOW_RUN_ID"), found, strict=True))


def _autologging(child: Child, task: Task, run: Run) -> dict[str, str]:
    """The variables with which each Python process of the command calls `autolog` at its start."""
    startup, options = Path(__file__).parents[1] / "autolog" / "startup", task.options
    keywords = {name: getattr(options.idle, name) for name in ("settle_s", "idle_s", "idle_w")} | {
        "devices": options.devices
    }
    variables = {"PYTHONPATH": os.pathsep.join(filter(None, [str(startup), child.environment.get("PYTHONPATH")]))}
    if found := run.destination.mlflow_run(TRACKER_START_S):
        keywords |= {"run_id": found[1], "trackers": ["mlflow"]}
        variables |= {"MLFLOW_TRACKING_URI": found[0], "ENERGY_TRACKING_REPORT": "0", WITHIN: task.name}  # we draw it
    return variables | {"ENERGY_TRACKING_AUTOLOG": json.dumps({"trackers": []} | keywords)}
