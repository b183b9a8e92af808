"""What the commands that read an MLflow store share."""

from __future__ import annotations

import os
from pathlib import Path

import click

from energy_tracking.errors import InputError

tracking_uri_option = click.option(
    "--tracking-uri", metavar="URI", help="The MLflow store. By default MLFLOW_TRACKING_URI, or else ./mlflow.db."
)


def quieten_mlflow() -> None:
    """Comes before its import. Left alone, MLflow reports its use, and retries a dead server for four minutes."""
    settings = {
        "MLFLOW_DISABLE_TELEMETRY": "true",
        "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "2",
        "MLFLOW_LOGGING_LEVEL": "WARNING",
    }
    os.environ.update(settings | os.environ)


def write_page(page: str, path: Path) -> None:
    try:
        path.write_text(page, encoding="utf-8")
    except OSError as error:
        raise InputError(f"{path} cannot be written ({error.strerror}). Choose another path.") from error
    click.echo(f"Wrote {path}", err=True)
