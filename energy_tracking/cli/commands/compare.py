"""`energy-tracking compare`."""

from __future__ import annotations

import contextlib
import json
import math
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import click

from energy_tracking.cli.stores import quieten_mlflow, tracking_uri_option, write_page

STDOUT = "-"


class _Command(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        # In `--html a.json b.json`, a.json is a run, and must not be overwritten with the page.
        followed = zip(args, [*args[1:], ""], strict=False)
        bare = [arg == "--html" and not after.lower().endswith((".html", ".htm")) for arg, after in followed]
        return super().parse_args(
            ctx, ["--html=-" if is_bare else arg for arg, is_bare in zip(args, bare, strict=True)]
        )


@click.command("compare", cls=_Command)
@click.argument("runs", nargs=-1)
@click.option("--experiment", metavar="NAME", help="Compare its runs: all, oldest first, or those named as RUNS.")
@click.option("--group-by", metavar="PARAM", multiple=True, help="Pool the runs that agree in it. RUNS are its values.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
@click.option("--markdown", is_flag=True, help="Print Markdown.")
@click.option("--html", metavar="[FILE.html]", help="Print a page with error bars, or write it to that file.")
@click.option("--log", is_flag=True, help="Store the comparison in MLflow, as a run of its own.")
@click.option(
    "--fail-above", type=float, metavar="PERCENT", help="Exit 1 if a run is that much higher beyond its margin."
)
@tracking_uri_option
def command(
    runs: tuple[str, ...],
    experiment: str | None,
    group_by: tuple[str, ...],
    as_json: bool,
    markdown: bool,
    html: str | None,
    log: bool,
    fail_above: float | None,
    tracking_uri: str | None,
) -> None:
    """Say whether each run used less energy than the first, and whether the difference is real.

    RUNS are ids or names of MLflow runs, or files that hold a record or a result of measure().
    """
    if as_json + markdown + (html == STDOUT) > 1:
        raise click.UsageError("Only one of --json, --markdown and --html can be printed. Give --html a file.")
    if fail_above is not None and not 0 <= fail_above < math.inf:
        raise click.BadParameter("Give a finite number, 0 or more.", param_hint="--fail-above")
    quieten_mlflow()
    from energy_tracking.comparison import compare, text

    comparison = compare(*runs, experiment=experiment, group_by=group_by, tracking_uri=tracking_uri)
    if as_json:
        click.echo(json.dumps(comparison, indent=1, allow_nan=False))
    elif markdown:
        _print("\n\n".join(sheet.markdown() for sheet in [text.verdict(comparison), *text.details(comparison)]))
    elif html != STDOUT:
        _print(str(comparison))
    if html:
        from energy_tracking.comparison.page import comparison_page

        page = comparison_page(comparison)
        click.echo(page.encode()) if html == STDOUT else write_page(page, Path(html))
    if log:
        from energy_tracking.comparison.storing import log_comparison
        from energy_tracking.export.stored import Store

        store = Store(tracking_uri, create=True)
        with contextlib.redirect_stdout(sys.stderr):  # where MLflow prints a server's links
            run_id = log_comparison(comparison, store)
        click.echo(f"Logged to MLflow run {run_id} at {store}", err=True)
    if fail_above is not None and _fails(comparison, fail_above):
        raise SystemExit(1)


def _print(text: str) -> None:
    click.echo(text.encode(errors="replace"))  # whatever the terminal's encoding, and whatever the names hold


def _fails(comparison: Mapping[str, Any], limit_pct: float) -> bool:
    failed = False
    for row in comparison["comparisons"][: len(comparison["runs"])]:
        if row["margin_pct"] is None:
            click.echo(f"--fail-above could not judge {row['run']}. {row['reason']}", err=True)
        elif (least_pct := row["difference_pct"] - row["margin_pct"]) > limit_pct:
            click.echo(f"{row['run']} is at least {least_pct:,.1f}% higher, which is over {limit_pct:g}%.", err=True)
            failed = True
    return failed
