"""`energy-tracking doctor`."""

from __future__ import annotations

import json

import click

from energy_tracking.errors import InputError


@click.command("doctor")
@click.option("--device", help="A CUDA ordinal, a UUID or a PCI address. By default, the first GPU that is visible.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
@click.option("--restore", is_flag=True, help="Only put back the power limits that a killed job has left changed.")
def command(device: str | None, as_json: bool, restore: bool) -> None:
    """Examine a GPU's sensor for about a minute, and say how far to trust it.

    Leave the GPU alone meanwhile. Exits with 1 if there is no sensor, or it cannot be trusted.
    Without --restore, no setting is changed.
    """
    from energy_tracking.devices import backends, limits
    from energy_tracking.devices.base import DeviceError
    from energy_tracking.tools.doctor import examine

    left = limits.left_by_killed_jobs()
    names = {gpu.info.uuid: str(gpu.info) for gpu in backends.discover().gpus if gpu} if left else {}
    for note in left:
        gpu = names.get(note.uuid, note.uuid)
        if not restore:
            cause = f"A job that was killed has left the power limit of {gpu} changed from {note.found_w:g} W."
            click.echo(f"{cause} Run `energy-tracking doctor --restore`.", err=as_json)
            continue
        try:
            note.put_back()
        except DeviceError as error:
            raise InputError(f"The power limit of {gpu} was not put back: {error}.") from error
        click.echo(f"Put the power limit of {gpu} back to {note.found_w:g} W.")
    if restore:
        return None if left else click.echo("No job has left a power limit changed.")
    diagnosis = examine(device)
    click.echo(json.dumps(diagnosis.to_json(), indent=1, allow_nan=False) if as_json else diagnosis.table().text())
    raise SystemExit(not diagnosis.usable)
