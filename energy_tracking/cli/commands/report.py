"""`energy-tracking report`."""

from __future__ import annotations

from pathlib import Path

import click

from energy_tracking.cli.stores import quieten_mlflow, tracking_uri_option, write_page


@click.command("report")
@click.argument("source", metavar="RUN")
@click.option("--output", "-o", type=click.Path(dir_okay=False, path_type=Path), help="Write the page here instead.")
@tracking_uri_option
def command(source: str, output: Path | None, tracking_uri: str | None) -> None:
    """Draw a run's report again, and store it with the run.

    RUN is the id or name of an MLflow run, a record file, or a folder that holds one.
    """
    quieten_mlflow()
    from energy_tracking.export.keys import FOLDER, RECORD, REPORT
    from energy_tracking.export.presentation import add_report
    from energy_tracking.export.stored import open_run, record_file
    from energy_tracking.report.run import run_report

    run = open_run(source, tracking_uri)
    page = run_report(run.name, run.record, run.folder(), run.series())
    if output:
        write_page(page, output)
    elif run.store and run.run_id:
        with run.store.asking("store the report"):
            add_report(run.store, run.run_id, run.record, page)
        click.echo(f"Stored {FOLDER}/{REPORT} in MLflow run {run.run_id} at {run.store}", err=True)
    elif file := record_file(source):
        write_page(page, file.with_name(REPORT if file.name == RECORD else f"{file.name.removesuffix('.json')}.html"))
