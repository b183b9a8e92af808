"""`energy-tracking total`."""

from __future__ import annotations

import json

import click

from energy_tracking.cli.stores import quieten_mlflow, tracking_uri_option
from energy_tracking.errors import InputError
from energy_tracking.options import Tariff


@click.command("total")
@click.option("--experiment", metavar="NAME", required=True, help="Its name or id.")
@click.option("--grams-co2-per-kwh", type=float, help="Your grid's rate, for carbon.")
@click.option("--price-per-kwh", type=float, help="For the cost.")
@click.option("--pue", type=float, help="Your site's power over its computers'. It multiplies the energy.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
@click.option("--model-card", is_flag=True, help="Print a paragraph for a paper, and the Hugging Face Hub's block.")
@tracking_uri_option
def command(experiment: str, as_json: bool, model_card: bool, tracking_uri: str | None, **rates: float | None) -> None:
    """Add up an experiment's energy, failed and nested runs included, each joule once.

    The runs that are not counted are named under the table: those with no figures, and simulated ones if any other was
    measured. So are those that are counted with a doubt, such as spoiled ones. Deleted runs do not count.
    """
    if as_json and model_card:
        raise click.UsageError("Only one of --json and --model-card can be printed.")
    try:
        tariff = Tariff.checked(**rates) or Tariff()
    except ValueError as error:
        raise InputError(str(error)) from error
    quieten_mlflow()
    from energy_tracking.export.stored import Store
    from energy_tracking.tools.experiments import text
    from energy_tracking.tools.experiments.total import total

    figures = total(Store(tracking_uri), experiment, tariff)
    shown = json.dumps(figures, indent=1) if as_json else (text.model_card if model_card else text.table)(figures)
    click.echo(shown.encode(errors="replace"))
    if model_card:
        for note in text.notes(figures):
            click.echo(note, err=True)
        if figures["co2_g"] is None:
            click.echo("For the co2_eq_emissions block, give --grams-co2-per-kwh.", err=True)
