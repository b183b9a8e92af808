"""Profiles a command: all of it, or some invocations of one task."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from energy_tracking import console
from energy_tracking.errors import InputError
from energy_tracking.record.profile import Profile
from energy_tracking.recorder.handoff import NO_END, Notes, Request, parse_steps, read_notes
from energy_tracking.tools.profiling import reports
from energy_tracking.tools.profiling.importing import read_report
from energy_tracking.tools.profiling.launching import Workspace, launch, workspace
from energy_tracking.tools.profiling.ncu_tables import ncu_profile
from energy_tracking.tools.profiling.tables import csv_tables
from energy_tracking.tools.profiling.tools import Tool


class NothingCaptured(InputError):
    """The command ended and left the profiler with no report."""

    def __init__(self, message: str, code: int) -> None:
        super().__init__(message)
        self.code = code  # the command's


@dataclass(frozen=True)
class Capture:
    """What profiling a command gave, and how the command ended."""

    profile: Profile
    report: Path | None
    run: tuple[str, str] | None  # the tracking URI and id of the run that the command logged to
    code: int


def profile_command(
    tool: Tool, options: Sequence[str], command: Sequence[str], task: str | None, steps: str, report: Path
) -> Capture:
    if not tool.writes_reports:
        console.say(f"energy-tracking: {reports.console_only(tool)}")
    if tool.name == "ncu" and not task:
        console.say("energy-tracking: ncu replays every kernel, which is slow. To bound it, give --steps.")
    with workspace(tool, beside=report) as space:
        request = Request(str(space.folder), task, steps)
        code = launch(space, request, options, command)
        notes, profile = read_notes(request), _read(space, request)
        if profile is None:
            raise NothingCaptured(_why_nothing(space, request, notes, code), code)
        if has_report := space.report.exists():
            reports.keep(space.report, report)
    chosen, ran = parse_steps(steps), notes.counts.get(task or "", 0)
    if chosen.stop != NO_END and 0 < ran <= chosen[-1]:
        console.say(f"energy-tracking: {task!r} ran only {ran:,} times, so --steps {steps} is cut short.")
    return Capture(profile, report if has_report else None, notes.run, code)


def launch_on_demand(tool: Tool, options: Sequence[str], command: Sequence[str]) -> int:
    """The command makes its own captures, and this returns its exit code."""
    with workspace(tool) as space:
        code = launch(space, Request(str(space.folder), on_demand=True, tool_path=tool.path), options, command)
        if failure := reports.ncu_failure(space.log_text()):
            raise InputError(failure)
    return code


def _read(space: Workspace, request: Request) -> Profile | None:
    profile = None
    if not space.tool.writes_reports:
        profile = ncu_profile(csv_tables(space.log_text(), "ncu's output"))
    elif space.report.exists():
        profile = read_report(space.tool, space.report, request.task, request.steps)
    if profile and request.task:
        return replace(profile, task=request.task, steps=request.steps) if profile.kernels or profile.ranges else None
    return profile


def _why_nothing(space: Workspace, request: Request, notes: Notes, code: int) -> str:
    tool, task, log = space.tool.name, request.task, space.log_text()
    if failure := reports.ncu_failure(log):
        return failure
    ran = notes.counts.get(task or "", 0)
    if task and ran <= parse_steps(request.steps)[0] and (notes.counts or not code):
        return f"The range never fired, so {tool} captured nothing. {_why_no_range(task, request.steps, notes)}"
    if tool == "ncu" and not code:
        remedy = "Check that the program launches CUDA kernels there, and that no filter leaves them out."
    elif tool == "ncu":
        remedy = (
            "Its output above has the cause. If it could not reach the CUDA driver, use a machine with a GPU, or "
            f"--tool nsys. If it said ERR_NVGPUCTRPERM: {reports.PERMISSION_REMEDY}"
        )
    else:
        remedy = "Its output above has the cause. Check the options given to it, and keep nvtx in any --trace."
    return f"{tool} exited with {code} and captured nothing. {remedy}"


def _why_no_range(task: str, steps: str, notes: Notes) -> str:
    if ran := notes.counts.get(task):
        return f"{task!r} ran {ran:,} times, counted from 0, so give --steps below {ran}, not {steps}."
    if tasks := sorted((name for name, count in notes.counts.items() if count), key=lambda name: -notes.counts[name]):
        return f"No task is named {task!r}. Give --task one of {', '.join(map(repr, tasks[:10]))}."
    return (
        f"The program tracked no task. Have EnergyCallback or track_energy track {task!r}, or leave out --task and "
        "--steps to profile all of it."
    )
