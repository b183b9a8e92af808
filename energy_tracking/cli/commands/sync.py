"""`energy-tracking sync`."""

from __future__ import annotations

import os
from pathlib import Path

import click


@click.command("sync")
@click.argument("journals", nargs=-1, type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--tracking-uri", help="Send to this MLflow store, and not to the one that each job had.")
def command(journals: tuple[Path, ...], tracking_uri: str | None) -> None:
    """Send the figures that a tracker did not take, or that a killed job left.

    JOURNALS are folders that a job named. By default, all that are in the state directory.
    """
    # MLflow's defaults would wait 20 minutes for a server that hangs.
    os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "1")
    os.environ.setdefault("MLFLOW_HTTP_REQUEST_TIMEOUT", "30")
    os.environ.setdefault("MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR", "false")
    os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
    from energy_tracking.errors import InputError
    from energy_tracking.export import journal
    from energy_tracking.export.base import ExportError

    if not (folders := journals or journal.folders()):
        click.echo(f"Nothing to send in {journal.home()}.")
        return
    from energy_tracking.export.sync import sync

    failures = 0
    for folder in folders:
        try:
            click.echo(sync(folder, tracking_uri))
        except (ExportError, InputError, OSError) as error:
            failures += 1
            click.echo(f"{error} {folder} is kept: run this again, or delete it to give it up.", err=True)
    if failures:
        raise SystemExit(1)
