"""`energy-tracking run`."""

from __future__ import annotations

import json
import os
import signal
import sys
from pathlib import Path
from typing import Any

import click

from energy_tracking import console
from energy_tracking.errors import InputError, MeasurementError
from energy_tracking.options import TRACKERS, Options, check_text


@click.command("run", context_settings={"allow_interspersed_args": False})
@click.option("--repeat", type=click.IntRange(min=1), default=1, help="Executions, each between two idles.")
@click.option("--name", default="command", show_default=True, help="Of the task.")
@click.option(
    "--devices", help='As in Python, with commas between: "0,1", "all,cpu".  [default: those that it uses, or else all]'
)
@click.option("--settle-s", type=float, help="Before each idle.  [default: until the GPU has settled]")
@click.option("--idle-s", type=float, help="Of each idle. 0 skips it.  [default: 1]")
@click.option("--idle-w", type=float, help="A known idle power for each GPU, in place of measuring one.")
@click.option("--samples", type=float, help="Samples or tokens in one execution.")
@click.option("--unit", help='What those are, such as "token".')
@click.option("--scope", help="Your sentence on what the figure includes and leaves out.")
@click.option("--grams-co2-per-kwh", type=float, help="Your grid's rate, for the run's carbon.")
@click.option("--price-per-kwh", type=float, help="For the run's cost.")
@click.option("--pue", type=float, help="Your site's power over its computers', for both of those.")
@click.option("--strict", is_flag=True, help="Without a sensor, exit 2 and do not run the command.")
@click.option("--trackers", help=f'With commas between, from {", ".join(TRACKERS)}; or "none".  [default: mlflow]')
@click.option("--run-id", help="The MLflow run to log to, in place of a new one.")
@click.option("--run-name", help="Of the run.")
@click.option("--experiment", help="Of a new MLflow run, unless the command sets its own.")
@click.option("--join/--no-join", default=True, show_default=True, help="Log to the command's own MLflow run.")
@click.option("--autolog", is_flag=True, help="Track each training step of a Python command too, in one record.")
@click.option("--record", type=click.Path(dir_okay=False, writable=True, path_type=Path), help="A file for the record.")
@click.argument("arguments", metavar="-- COMMAND...", nargs=-1, required=True, type=click.UNPROCESSED)
def command(
    arguments: tuple[str, ...],
    repeat: int,
    name: str,
    run_name: str | None,
    experiment: str | None,
    join: bool,
    autolog: bool,
    record: Path | None,
    **given: Any,
) -> None:
    """Measure any program, and log a run.

    One execution is one task, from the command's start to its exit. The command runs without a shell, and its streams,
    signals and exit code pass through. Our own output goes to stderr. If it fails, there are no more repeats, and the
    run is FAILED. Work that outlives it, as a daemon's does, is not counted and can spoil the idle after it. On
    several nodes, only this one is measured.

    If the command's Python starts one MLflow run, the record goes there when it ends. If it starts several, the record
    goes to a new run beside the first. With --run-id, --no-join, --repeat or W&B, the run is chosen at the start and is
    updated as the command goes. The command is given --run-id as MLFLOW_RUN_ID, unless you pass --no-join.
    """
    from energy_tracking.integrations.command.child import CannotStart, Child, shell_code

    options = checked_options(name, **given)
    if record and not record.parent.is_dir():
        raise InputError(f"--record: there is no folder {record.parent}. Create it first.")
    # Not its arguments, which may hold credentials.
    tags = {"energy.command": os.path.basename(arguments[0])} | ({"mlflow.runName": run_name} if run_name else {})
    try:
        child = Child(arguments)
        os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")  # read when MLflow is imported
        if experiment:
            os.environ.pop("MLFLOW_EXPERIMENT_ID", None)
            os.environ["MLFLOW_EXPERIMENT_NAME"] = experiment
        with child.owning_stdout():
            from energy_tracking.integrations.command.measuring import CommandPlan, measure_command

            outcome = measure_command(child, options, CommandPlan(name, repeat, tags, join, autolog, experiment))
    except MeasurementError as error:
        raise InputError(str(error).replace("Pass strict=False", "Leave out --strict")) from error
    except CannotStart as error:
        console.say(f"energy-tracking: {error}")
        sys.exit(error.exit_code)
    if record and outcome.record:
        write_record(record, outcome.record)
    if outcome.code == -signal.SIGINT:  # a shell breaks off its loop only for a child that dies of it
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        signal.raise_signal(signal.SIGINT)
    sys.exit(shell_code(outcome.code))


def checked_options(name: str, devices: str | None, trackers: str | None, **rest: Any) -> Options:
    chosen = None if trackers is None else [] if trackers.strip().lower() == "none" else trackers.split(",")
    try:
        check_text("name", name)
        return Options.checked(devices=devices, trackers=chosen, state=None, **rest)
    except (TypeError, ValueError) as error:
        raise InputError(str(error)) from error


def write_record(path: Path, record: object) -> None:
    try:
        path.write_text(json.dumps(record, indent=1), encoding="utf-8")
    except OSError as error:  # the exit code stays the command's
        console.say(f"energy-tracking: the record could not be written to {path} ({error.strerror}).")
