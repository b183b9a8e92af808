"""`energy-tracking audit`."""

from __future__ import annotations

import json

import click

from energy_tracking.cli.stores import quieten_mlflow


@click.command("audit")
@click.argument("source")
@click.option("--tracking-uri", help="The MLflow store, if SOURCE is a run's id or name.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def command(source: str, tracking_uri: str | None, as_json: bool) -> None:
    """Recompute a run's figures from its raw data, and apply the flags.

    SOURCE is a run's id or name, a record, or a result of the paired-idle protocol. Exits with 0 if the figures agree
    and no flag spoils them, 1 if not, and 2 if SOURCE cannot be read.
    """
    quieten_mlflow()
    from energy_tracking.tools.audit import audit

    findings = audit(source, tracking_uri)
    click.echo(json.dumps(findings.to_json(), indent=1, allow_nan=False) if as_json else findings.table().text())
    raise SystemExit(not findings.passed)
