"""`energy-tracking profile`."""

from __future__ import annotations

import contextlib
import json
import os
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from energy_tracking import console
from energy_tracking.cli.stores import quieten_mlflow
from energy_tracking.errors import InputError

if TYPE_CHECKING:
    from energy_tracking.record.profile import Profile
    from energy_tracking.tools.profiling.command import Capture

DEFAULT_TASK = "train"


class _WithCommand(click.Command):
    """What follows `--` is the command. What is unknown before it is the profiler's."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        end = args.index("--") if "--" in args else len(args)
        program = args[end + 1 :]
        rest = super().parse_args(ctx, args[:end])
        ctx.params["program"] = program
        return rest


@dataclass(frozen=True)
class _Given:
    """The options that `profile` was given."""

    tool: str | None
    tool_path: str | None
    task: str | None
    steps: str | None
    report: str | None
    upload_report: bool
    baseline: str | None
    file: Path | None
    decimal_mark: str | None
    on_demand: bool
    run: str | None
    tracking_uri: str | None
    no_log: bool
    as_json: bool
    options: tuple[str, ...]
    program: list[str]

    @property
    def captured_task(self) -> str | None:
        return self.task or (DEFAULT_TASK if self.steps else None)


@click.command("profile", cls=_WithCommand, context_settings={"ignore_unknown_options": True})
@click.option("--tool", type=click.Choice(["nsys", "ncu"]), help="[default: nsys]")
@click.option("--tool-path", help="The profiler, or the folder that it was installed into.")
@click.option("--task", help=f"The task to capture.  [default: {DEFAULT_TASK} with --steps, else the whole program]")
@click.option("--steps", metavar="SLICE", help="Which invocations, counted from 0: 10:20 is 10 to 19.  [default: all]")
@click.option("--report", metavar="PATH", help="For the raw report.  [default: a new file here]")
@click.option("--upload-report", is_flag=True, help="Log the raw report too. It holds the environment's secrets.")
@click.option("--baseline", metavar="RUN", help="An unprofiled run, from whose energy each kernel's is estimated.")
@click.option("--import", "file", type=click.Path(path_type=Path), help="A report or table, in place of a command.")
@click.option("--decimal-mark", type=click.Choice([".", ","]), help="Of an imported table that does not show it.")
@click.option("--on-demand", is_flag=True, help="Capture only the command's `with profile(...)` blocks.")
@click.option("--run", metavar="RUN", help="The run to log to.  [default: the command's own, else a new one]")
@click.option("--tracking-uri", help="Of --run, --baseline and a new run.  [default: MLflow's]")
@click.option("--no-log", is_flag=True, help="Only print the tables.")
@click.option("--json", "as_json", is_flag=True, help="Print them whole, as JSON. A command's output goes to stderr.")
@click.argument("options", metavar="[PROFILER OPTIONS] [-- COMMAND...]", nargs=-1, type=click.UNPROCESSED)
def command(**arguments: Any) -> None:
    """Find the kernels behind a task with nsys or ncu, and add them to its run.

    Each step of a tracked task is an NVTX range in the domain energy_tracking. A process counts them from 0, across
    epochs. A Lightning loop ends with a short range that is no step: these tables leave it out, but `nsys stats` and
    ncu do not. The tables are logged under energy/profile/TOOL/, as profile.json and as CSV files. The program's exit
    code passes through, and it is 2 if the program succeeded but nothing was captured.
    """
    _check(given := _Given(**arguments))
    from energy_tracking.integrations.command.child import CannotStart
    from energy_tracking.tools.profiling.command import NothingCaptured

    try:
        sys.exit(_launch(given) if given.on_demand else _profile(given))
    except CannotStart as error:
        console.say(f"energy-tracking: {error}")
        sys.exit(error.exit_code)
    except NothingCaptured as error:
        console.say(f"Error: {error}")
        sys.exit(error.code or 2)


def _check(given: _Given) -> None:
    from energy_tracking.recorder.handoff import parse_steps
    from energy_tracking.tools.profiling.arguments import check_for_command

    if given.file and (given.program or given.options or given.report or given.on_demand):
        raise InputError("--import reads a file, and takes no command, profiler option or --report. Drop one side.")
    if not (given.file or given.program):
        raise InputError("There is nothing to profile. Give a command after --, or --import FILE.")
    if given.on_demand and any([given.task, given.steps, given.report, given.baseline, given.run, given.as_json]):
        raise InputError("With --on-demand the program makes its own captures. Give only the tool and its options.")
    if given.no_log and (given.run or given.upload_report):
        raise InputError("--no-log leaves nothing for --run or --upload-report to do. Drop one of them.")
    check_for_command(given.tool or "nsys", given.options, given.on_demand)
    try:
        parse_steps(":" if given.steps is None else given.steps)
    except ValueError as error:
        raise InputError(f"--steps {error}") from error


def _launch(given: _Given) -> int:
    from energy_tracking.tools.profiling.command import launch_on_demand
    from energy_tracking.tools.profiling.tools import find_tool

    return launch_on_demand(find_tool(given.tool or "nsys", given.tool_path), given.options, given.program)


def _profile(given: _Given) -> int:
    from energy_tracking.record.profile_tables import profile_tables
    from energy_tracking.tools.profiling import reports, storing

    # What can fail does so before the command has run.
    with _using_mlflow():
        baseline = given.baseline and storing.fetch_baseline(given.baseline, given.captured_task, given.tracking_uri)
        run = storing.find_run(given.run, given.tracking_uri) if given.run else None
    outcome = _import(given.file, given) if given.file else _run(given)
    profile = outcome.profile.beside(baseline) if baseline else outcome.profile
    if given.as_json:
        click.echo(json.dumps(profile.to_json(), indent=1))
    else:
        click.echo("\n\n".join(table.text() for table in profile_tables(profile)))
    if outcome.report and not given.file:
        console.say(reports.how_to_open(profile.tool, outcome.report))
    return outcome.code if given.no_log or _log(profile, outcome, run, given) else outcome.code or 2


def _log(profile: Profile, outcome: Capture, run: tuple[str, str] | None, given: _Given) -> bool:
    from energy_tracking.tools.profiling import storing

    raw_report = outcome.report if given.upload_report else None
    try:
        with _using_mlflow():
            run = run or outcome.run or storing.start_run(profile.tool, given.tracking_uri)
            where = storing.log_profile(profile, run, raw_report)
    except InputError as error:
        console.say(f"Error: {error}" + (f" Then log {outcome.report} with --import." if outcome.report else ""))
        return False
    console.say(f"Logged the tables{' and the raw report' if raw_report else ''} to {where}")
    return True


def _import(file: Path, given: _Given) -> Capture:
    from energy_tracking.tools.profiling.command import Capture
    from energy_tracking.tools.profiling.importing import import_file

    task, steps = given.captured_task, given.steps or ":"
    profile = import_file(file, task=task, steps=steps, tool_path=given.tool_path, mark=given.decimal_mark)
    if given.steps and not profile.task:
        raise InputError(f"{file} does not say which step a kernel is of. Leave out --steps, or give nsys's report.")
    if profile.task and not profile.ranges:
        raise InputError(f"{file} has no range of {task!r} in steps {steps}. Check --task and --steps, or omit them.")
    return Capture(profile, file, None, 0)


def _run(given: _Given) -> Capture:
    from energy_tracking.tools.profiling.command import profile_command
    from energy_tracking.tools.profiling.reports import report_path
    from energy_tracking.tools.profiling.tools import find_tool

    tool, task = find_tool(given.tool or "nsys", given.tool_path), given.captured_task
    report = report_path(tool.name, given.report, task)
    with console.stdout_to_stderr() if given.as_json else contextlib.nullcontext():
        return profile_command(tool, given.options, given.program, task, given.steps or ":", report)


@contextlib.contextmanager
def _using_mlflow() -> Iterator[None]:
    """Our settings for it are not the command's, and the links that it prints are no part of the tables."""
    before = dict(os.environ)
    quieten_mlflow()
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        os.environ.clear()
        os.environ.update(before)
