"""`energy-tracking gpus`."""

from __future__ import annotations

import contextlib
import json
import time

import click


@click.command("gpus")
@click.option("--full", is_flag=True, help="Every reading, and every process.")
@click.option("--watch", is_flag=True, help="Again and again, until Ctrl-C.")
@click.option("--interval-s", type=click.FloatRange(0.1, 3600), default=1.0, show_default=True, help="Of --watch.")
@click.option("--json", "as_json", is_flag=True, help="Everything, as JSON. With --watch, one line each time.")
def command(full: bool, watch: bool, interval_s: float, as_json: bool) -> None:
    """List the GPUs, and the processes on them."""
    from energy_tracking.tools.inventory import look, text

    with contextlib.suppress(*([KeyboardInterrupt] if watch else [])):
        while True:
            inventory = look()
            if as_json:
                click.echo(json.dumps({"gpus": inventory}, indent=None if watch else 2))
            elif inventory:
                if watch:
                    click.clear()  # only on a terminal
                click.echo(text.full(inventory) if full else text.brief(inventory))
            if not inventory:
                click.echo(text.nothing_found(inventory.tried), err=True)
            if not (watch and inventory):
                return
            time.sleep(interval_s)
