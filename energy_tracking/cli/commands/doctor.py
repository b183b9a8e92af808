"""`energy-tracking doctor`."""

from __future__ import annotations

import json

import click


@click.command("doctor")
@click.option("--device", help="A CUDA ordinal, a UUID or a PCI address. By default, the first GPU that is visible.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def command(device: str | None, as_json: bool) -> None:
    """Examine a GPU's sensor for about a minute, and say how far to trust it.

    Leave the GPU alone meanwhile. No setting is changed. Exits with 1 if there is no sensor, or it cannot be trusted.
    """
    from energy_tracking.doctor import examine

    diagnosis = examine(device)
    click.echo(json.dumps(diagnosis.to_json(), indent=1, allow_nan=False) if as_json else diagnosis.sheet().text())
    raise SystemExit(not diagnosis.usable)
