"""Runs a command under a profiler, and leaves none of the profiler's processes behind."""

from __future__ import annotations

import contextlib
import re
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import psutil

from energy_tracking import console
from energy_tracking.errors import InputError
from energy_tracking.integrations.command.child import Child, shell_code
from energy_tracking.recorder import handoff
from energy_tracking.recorder.handoff import Request
from energy_tracking.recorder.ranges import CAPTURE, DOMAIN
from energy_tracking.tools.profiling.arguments import with_defaults
from energy_tracking.tools.profiling.tools import SUFFIXES, Tool

NSYS_LAUNCH_DEFAULTS = {
    "--trace": "cuda,nvtx",
    "--cuda-graph-trace": "node",  # or a graph's kernels are not listed
    "--resolve-symbols": "false",  # which may download them
    "--wait": "primary",  # and not for daemons that the program leaves
}
NSYS_START_DEFAULTS = {"--sample": "none", "--cpuctxsw": "none"}
NCU_DEFAULTS = {"--target-processes": "all"}
PROFILER_PROCESS = re.compile(r"(nsys|ncu)(-launcher|-tee|\.exe)?")
GRACE_S = 3.0


@dataclass(frozen=True)
class Workspace:
    """Where a profiler writes while it runs."""

    tool: Tool
    folder: Path

    @property
    def report(self) -> Path:
        return self.folder / f"report{SUFFIXES[self.tool.name]}"

    @property
    def report_pattern(self) -> str:
        return str(self.report).replace("%", "%%")  # both tools expand %h and the like

    @property
    def log(self) -> Path:
        return self.folder / "ncu.log"

    def log_text(self) -> str:
        return self.log.read_text(errors="replace") if self.log.exists() else ""


@contextlib.contextmanager
def workspace(tool: Tool, beside: Path | None = None) -> Iterator[Workspace]:
    """Only its owner can open it. Beside the report's final place, nothing of gigabytes has to be copied there."""
    try:
        folder = tempfile.TemporaryDirectory(prefix=".energy-profile-", dir=beside and beside.parent)
    except OSError as error:
        raise InputError(f"The report cannot be written to {beside} ({error.strerror}). Give another path.") from error
    with folder as path:
        yield Workspace(tool, Path(path).absolute())


def launch(space: Workspace, request: Request, options: Sequence[str], command: Sequence[str]) -> int:
    """The command's exit code, as a shell would give it."""
    Child(command)  # which refuses one that cannot start, more clearly than the profilers do
    arguments = (_nsys_arguments if space.tool.name == "nsys" else _ncu_arguments)(space, request, options)
    child = Child([space.tool.path, *arguments, *command])
    with child.taking_signals():
        try:
            return shell_code(child.execute(request.environment()))
        finally:
            _end_leftovers(request)
            for line in re.findall(r"^==(?:ERROR|WARNING)==.*", space.log_text(), re.MULTILINE):
                console.say(line)


def _nsys_arguments(space: Workspace, request: Request, options: Sequence[str]) -> list[str]:
    if request.on_demand:
        return [
            "launch",
            f"--session-new=energy{space.folder.name[-8:]}",
            *with_defaults("nsys", options, NSYS_LAUNCH_DEFAULTS),
            "--",
        ]
    # By default, nsys would kill the program at the range's end.
    capture = ["--capture-range=nvtx", f"--nvtx-capture={CAPTURE}@{DOMAIN}", "--capture-range-end=stop"]
    return [
        "profile",
        f"--output={space.report_pattern}",
        *(capture if request.task else ()),
        *with_defaults("nsys", options, NSYS_LAUNCH_DEFAULTS | NSYS_START_DEFAULTS),
        "--",
    ]


def _ncu_arguments(space: Workspace, request: Request, options: Sequence[str]) -> list[str]:
    log = ["--log-file", str(space.log).replace("%", "%%")]
    if space.tool.writes_reports:
        output = ["--export", space.report_pattern, *log]
    else:
        output = [] if request.on_demand else ["--csv", "--page=raw", "--print-units=base", *log]
    # With no slash at its end, the filter is for a start/end range.
    capture = ["--nvtx", "--nvtx-include", f"{DOMAIN}@{CAPTURE}"] if request.task or request.on_demand else []
    passed = [option for option in options if not (capture and option == "--nvtx")]
    return [*output, *capture, *with_defaults("ncu", passed, NCU_DEFAULTS)]


def _end_leftovers(request: Request) -> None:
    """nsys's agent is a daemon, and outlives an nsys that fails or is killed. Ours are known by their environment."""
    ours = []
    for process in psutil.process_iter(["name"]):
        with contextlib.suppress(psutil.Error):
            if PROFILER_PROCESS.fullmatch(process.info["name"] or "") and _is_of(process, request):
                process.terminate()
                ours.append(process)
    deadline_s = time.monotonic() + GRACE_S
    while (ours := [process for process in ours if _is_of(process, request)]) and time.monotonic() < deadline_s:
        time.sleep(0.05)
    for process in ours:
        with contextlib.suppress(psutil.Error):
            process.kill()


def _is_of(process: psutil.Process, request: Request) -> bool:
    """False once it has ended, even if nobody has reaped it."""
    try:
        return process.environ().get(handoff.VARIABLE) == request.environment()[handoff.VARIABLE]
    except psutil.Error:
        return False
