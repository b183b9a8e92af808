"""`energy-tracking demo`."""

from __future__ import annotations

import click

from energy_tracking import packages
from energy_tracking.cli.stores import quieten_mlflow


@click.command("demo")
@click.option("--epochs", type=click.IntRange(min=1), default=30, show_default=True, help="Of each configuration.")
def command(epochs: int) -> None:
    """Train a small model in three configurations, log their energy to ./mlflow.db, and compare them."""
    packages.require("The demo", "torch", "lightning", "mlflow", "alembic", "sklearn", *packages.REPORTS)
    quieten_mlflow()
    click.echo("Loading torch, Lightning and MLflow ...", err=True)
    from energy_tracking.cli.digits_demo import run_demo

    run_demo(epochs)
