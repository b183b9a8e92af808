"""Starts and stops a capture from inside a process that a profiler has launched."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Sequence
from pathlib import Path

from energy_tracking.errors import InputError
from energy_tracking.record.profile import Profile
from energy_tracking.recorder import handoff, ranges
from energy_tracking.tools.profiling import reports
from energy_tracking.tools.profiling.arguments import with_defaults
from energy_tracking.tools.profiling.importing import ncu_report_tables, read_report
from energy_tracking.tools.profiling.launching import NSYS_START_DEFAULTS, Workspace, workspace
from energy_tracking.tools.profiling.ncu_tables import launches
from energy_tracking.tools.profiling.tools import Tool, find_tool, said


class Recorder:
    """One capture. Whatever keeps it from starting or from giving a profile is an InputError."""

    _running = False

    def __init__(self, name: str, report: str | os.PathLike[str] | None, options: Sequence[str]) -> None:
        self._name, self._given_report, self._options = name, report, list(options)

    def start(self, tool: str | None) -> None:
        if Recorder._running:
            raise InputError("Another capture is running, and they cannot be nested. End that one first.")
        self._marks, self._session = _launched_by(tool)
        self._place = reports.report_path(self._session.tool.name, self._given_report, self._name)
        with contextlib.ExitStack() as stack:
            self._space = stack.enter_context(workspace(self._session.tool, beside=self._place))
            self._session.start(self._space, self._options)
            self._cleanup = stack.pop_all()
        Recorder._running = True
        self._marks.open_capture()
        self._range = self._marks.begin(self._name)

    def stop(self) -> tuple[Profile, Path]:
        Recorder._running = False
        with self._cleanup:
            self._marks.end(self._range)
            self._marks.close_capture()
            self._session.stop(self._space, self._options)
            reports.keep(self._space.report, self._place)
        return read_report(self._session.tool, self._place), self._place


class _NsysSession:
    """The nsys session that this process runs under, whose captures it starts and stops."""

    def __init__(self, tool: Tool) -> None:
        self.tool, self._id = tool, os.environ["NSYS_PROFILING_SESSION_ID"]

    def start(self, space: Workspace, options: Sequence[str]) -> None:
        # Told to start a session that it does not know, nsys would make one, with a daemon that stays.
        sessions = [line.split() for line in self.tool.run("sessions", "list").stdout.splitlines()]
        if not any(words[:1] == [self._id] for words in sessions):
            raise InputError("The nsys session that launched this process has ended. Start the process again.")
        arguments = with_defaults("nsys", options, NSYS_START_DEFAULTS)
        done = self.tool.run("start", f"--session={self._id}", f"--output={space.report_pattern}", *arguments)
        if done.returncode:
            raise InputError(
                f"nsys did not start a capture: {said(done)}. Check the options, and that none is running."
            )

    def stop(self, space: Workspace, options: Sequence[str]) -> None:
        done = self.tool.run("stop", f"--session={self._id}")
        if not space.report.exists():
            raise InputError(f"nsys wrote no report: {said(done)}. Check the disk, and capture again.")


class _NcuSession:
    """ncu adds every capture's launches to one report, from which this one's are copied."""

    def __init__(self, whole: Workspace) -> None:
        self.tool, self._whole, self._earlier = whole.tool, whole, 0

    def start(self, space: Workspace, options: Sequence[str]) -> None:
        self._earlier = self._count()

    def stop(self, space: Workspace, options: Sequence[str]) -> None:
        if not self.tool.writes_reports:
            raise InputError(f"{reports.console_only(self.tool)} It prints its figures there as the process ends.")
        if self._count() == self._earlier:
            failure = reports.ncu_failure(self._whole.log_text())
            raise InputError(failure or "ncu profiled no kernel. Check that the code launches one on the GPU.")
        self.tool.run(
            "--import", self._whole.report, "--export", space.report_pattern, f"--launch-skip={self._earlier}"
        )
        if options and space.report.exists():
            unfiltered = space.report.replace(space.report.with_stem("unfiltered"))
            self.tool.run("--import", unfiltered, "--export", space.report_pattern, *options)
        if not space.report.exists():
            raise InputError("ncu exported no launch. Check that the options leave some.")

    def _count(self) -> int:
        report = self._whole.report
        return len(launches(ncu_report_tables(self.tool, report))) if report.exists() and report.stat().st_size else 0


def _launched_by(tool: str | None) -> tuple[ranges.Ranges, _NsysSession | _NcuSession]:
    request = handoff.requested()
    if request and not request.on_demand:
        raise InputError("`energy-tracking profile` is making its own capture. Give it --on-demand to make these.")
    if tool is None or tool != ranges.attached() or (tool == "ncu" and request is None):
        choice = f" --tool {tool}" if tool else ""
        raise InputError(
            f"This process was not started under {tool or 'a profiler'}. For a notebook, run `energy-tracking "
            f"kernel{choice}` and switch to the kernel that it installs. For a script, run `energy-tracking "
            f"profile{choice} --on-demand -- COMMAND`."
        )
    if (marks := ranges.current()) is None:
        raise InputError("A capture needs the nvtx package. Run `pip install nvtx`.")
    # After a plain `nsys launch`, nsys lies beside the library that it has injected.
    path = request.tool_path if request else os.path.dirname(os.environ.get("NVTX_INJECTION64_PATH", ""))
    found = find_tool(tool, path)
    return marks, _NcuSession(Workspace(found, Path(request.folder))) if request and tool == "ncu" else _NsysSession(
        found
    )
