"""`energy-tracking demo`."""

from __future__ import annotations

import os

import click


@click.command("demo")
@click.option("--epochs", type=click.IntRange(min=1), default=30, show_default=True, help="Of each configuration.")
def command(epochs: int) -> None:
    """Train a small model in three configurations, and log their energy to ./mlflow.db."""
    os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")  # read when MLflow is imported
    click.echo("Loading torch, Lightning and MLflow ...", err=True)
    from energy_tracking.cli.digits_demo import run_demo

    run_demo(epochs)
