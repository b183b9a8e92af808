"""`energy-tracking compare`."""

from __future__ import annotations

import contextlib
import json
import math
import sys
from pathlib import Path

import click

from energy_tracking.cli.stores import quieten_mlflow, tracking_uri_option, write_page
from energy_tracking.errors import InputError

STDOUT = "-"


class _Command(click.Command):
    """The `compare` command, which takes care that no run's file is mistaken for an output."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        # In `--html a.json b.json`, a.json is a run, and must not be overwritten with the page.
        followed = zip(args, [*args[1:], ""], strict=False)
        bare = [arg == "--html" and not after.lower().endswith((".html", ".htm")) for arg, after in followed]
        return super().parse_args(
            ctx, ["--html=-" if is_bare else arg for arg, is_bare in zip(args, bare, strict=True)]
        )


def _percent(_: click.Context, __: click.Parameter, text: str | None) -> float | None:
    if text is None:
        return None
    with contextlib.suppress(ValueError):
        if 0 <= (number := float(text.strip().removesuffix("%"))) < math.inf:
            return number
    raise click.BadParameter(f"{text!r} is not valid. Give a finite number, 0 or more, such as 5 or 2.5%.")


@click.command("compare", cls=_Command)
@click.argument("runs", nargs=-1)
@click.option("--experiment", metavar="NAME", help="Compare its runs: all, oldest first, or those named as RUNS.")
@click.option("--group-by", metavar="PARAM", multiple=True, help="Pool the runs that agree in it. RUNS are its values.")
@click.option("--until", metavar="TARGET", help='Rank by the energy to reach it, as in "val_acc>=0.9". Quote it.')
@click.option("--metric", metavar="KEY", multiple=True, help="Show its last value. By default the validation metrics.")
@click.option("--details", is_flag=True, help="Also print each task's figures, and what else differed.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON, which always has the details.")
@click.option("--markdown", is_flag=True, help="Print Markdown.")
@click.option("--html", metavar="[FILE.html]", help="Print a page with error bars, or write it to that file.")
@click.option("--log", is_flag=True, help="Store the comparison in MLflow, as a run of its own.")
@click.option(
    "--per",
    type=click.Choice(["run", "sample", "task", "step"], case_sensitive=False),
    help="Judge by the total alone, or by the total per sample or step. A step is a task.",
)
@click.option("--above-idle", is_flag=True, help="Judge by the energy above idle alone.")
@click.option("--task", metavar="NAME", help="The task whose samples or steps count the work. By default the main one.")
@click.option(
    "--fail-above",
    metavar="PERCENT",
    callback=_percent,
    help="Exit 1 if a run is that much higher beyond its margin. It implies --strict.",
)
@click.option("--strict", is_flag=True, help="Exit 2 if a run cannot be judged, or was left out.")
@tracking_uri_option
def command(
    runs: tuple[str, ...],
    experiment: str | None,
    group_by: tuple[str, ...],
    until: str | None,
    metric: tuple[str, ...],
    details: bool,
    as_json: bool,
    markdown: bool,
    html: str | None,
    log: bool,
    per: str | None,
    above_idle: bool,
    task: str | None,
    fail_above: float | None,
    strict: bool,
    tracking_uri: str | None,
) -> None:
    """Rank runs by their energy for the same work, and say whether each one's difference from the first is real.

    RUNS are ids or names of MLflow runs, or files that hold a record or a result of measure().
    """
    if as_json + markdown + (html == STDOUT) > 1:
        raise click.UsageError("Only one of --json, --markdown and --html can be printed. Give --html a file.")
    quieten_mlflow()
    from energy_tracking.tools.comparison import compare, text

    per = "task" if per == "step" else per
    comparison = compare(
        *runs,
        experiment=experiment,
        group_by=group_by,
        tracking_uri=tracking_uri,
        per=per,
        above_idle=above_idle,
        task=task,
        until=until,
        metric=metric,
        fail_above=None if fail_above is None else f"{fail_above}%",
        details=details,
    )
    if as_json:
        click.echo(json.dumps(comparison, indent=1, allow_nan=False))
    elif markdown:
        _print("\n\n".join(table.markdown() for table in text.tables(comparison, details)))
    elif html != STDOUT:
        _print(str(comparison))
    if html:
        from energy_tracking.tools.comparison.page import comparison_page

        page = comparison_page(comparison, tracking_uri)
        click.echo(page.encode()) if html == STDOUT else write_page(page, Path(html))
    if log:
        from energy_tracking.export.stored import Store
        from energy_tracking.tools.comparison.storing import log_comparison

        store = Store(tracking_uri, create=True)
        with contextlib.redirect_stdout(sys.stderr):  # where MLflow prints a server's links
            run_id = log_comparison(comparison, store)
        click.echo(f"Logged to MLflow run {run_id} at {store}", err=True)
    for failure in comparison["failures"]:
        click.echo(failure, err=True)
    if (strict or fail_above is not None) and comparison["unjudged"]:
        option = "--strict" if fail_above is None else "--fail-above"
        raise InputError("\n".join([f"{option} could not judge every run.", *comparison["unjudged"]]))
    if comparison["failures"]:
        raise SystemExit(1)


def _print(text: str) -> None:
    click.echo(text.encode(errors="replace"))  # whatever the terminal's encoding, and whatever the names hold
