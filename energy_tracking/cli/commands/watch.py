"""`energy-tracking watch`."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

import click

from energy_tracking.cli.commands.run import checked_options, write_record
from energy_tracking.errors import InputError, MeasurementError
from energy_tracking.options import TRACKERS

_WITHOUT_A_GPU = " Run it on the server's machine, or pass --devices simulated to try it."


@click.command("watch")
@click.argument("address")
@click.option("--seconds", type=click.FloatRange(min=1), help="For how long.  [default: until Ctrl-C]")
@click.option("--devices", help='As in Python, with commas between: "0,1".  [default: those that the server uses]')
@click.option("--pid", "pids", type=click.IntRange(min=1), multiple=True, help="The server's, if it is not found.")
@click.option("--trackers", help=f'With commas between, from {", ".join(TRACKERS)}; or "none".  [default: mlflow]')
@click.option("--run-id", help="The MLflow run to log to, in place of a new one.")
@click.option("--run-name", help="Of the run.")
@click.option("--experiment", help="Of a new MLflow run.")
@click.option("--record", type=click.Path(dir_okay=False, writable=True, path_type=Path), help="A file for the record.")
def command(
    address: str,
    seconds: float | None,
    pids: tuple[int, ...],
    run_name: str | None,
    experiment: str | None,
    record: Path | None,
    **given: Any,
) -> None:
    """Measure a live LLM server's energy per token, and log a run.

    ADDRESS is the metrics page of vLLM, SGLang or llama.cpp on this machine, such as http://127.0.0.1:8000/metrics.
    No request is sent to the model. The address may start with USER:PASSWORD@, or with :KEY@ for a bearer token.
    Neither is printed or stored. A wrong address, or a page with no known counters, exits with 2.
    """
    import psutil

    options = checked_options("watch", **given)
    if record and not record.parent.is_dir():
        raise InputError(f"--record: there is no folder {record.parent}. Create it first.")
    if missing := [pid for pid in pids if not psutil.pid_exists(pid)]:
        raise InputError(f"--pid: there is no process {missing[0]}. Give the id that `energy-tracking gpus` shows.")
    os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")  # read when MLflow is imported
    if experiment:
        os.environ.pop("MLFLOW_EXPERIMENT_ID", None)
        os.environ["MLFLOW_EXPERIMENT_NAME"] = experiment
    from energy_tracking.tools.watch.watching import WatchPlan, watch_server

    try:
        result = watch_server(
            address, options, WatchPlan(seconds, pids, {"mlflow.runName": run_name} if run_name else {})
        )
    except MeasurementError as error:
        raise InputError(str(error).partition(" Pass strict=False")[0] + _WITHOUT_A_GPU) from error
    if record:
        write_record(record, result)
