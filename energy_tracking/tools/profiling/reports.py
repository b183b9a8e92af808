"""Where a raw report is kept, and what to say when there is none."""

from __future__ import annotations

import itertools
import os
import re
import shlex
import time
from pathlib import Path

from energy_tracking.errors import InputError
from energy_tracking.tools.profiling.tools import NCU_WITH_REPORTS, SUFFIXES, Tool

PERMISSION_REMEDY = (
    "Run as root (in a container, with --cap-add=SYS_ADMIN), or have an administrator load the nvidia module with "
    "NVreg_RestrictProfilingToAdminUsers=0: see https://developer.nvidia.com/ERR_NVGPUCTRPERM."
)
NCU_FAILURES = {
    "ERR_NVGPUCTRPERM": f"ncu has no permission to read the GPU's performance counters. {PERMISSION_REMEDY}",
    "driver resource was unavailable": "Something else holds the GPU's performance counters. Pause DCGM with `dcgmi "
    "profile --pause`, and end any other profiler.",
}


def report_path(tool: str, given: str | os.PathLike[str] | None, name: str | None = None) -> Path:
    """By default a new file in the current folder."""
    suffix = SUFFIXES[tool]
    if given and not Path(given).expanduser().is_dir():
        return Path(os.fspath(given).removesuffix(suffix) + suffix).expanduser().absolute()
    stem = re.sub(r"[^\w.-]+", "_", name or tool)[:100] + time.strftime("-%Y%m%d-%H%M%S")
    names = itertools.chain([stem], (f"{stem}-{number}" for number in itertools.count(2)))
    paths = (Path(given or "", each + suffix).expanduser().absolute() for each in names)
    return next(path for path in paths if not path.exists())


def keep(report: Path, place: Path) -> None:
    report.chmod(0o600)  # it holds the environment
    try:
        report.replace(place)
    except OSError as error:
        raise InputError(f"The report cannot be written to {place} ({error.strerror}). Give another path.") from error


def how_to_open(tool: str, report: Path) -> str:
    return f"Open the report with: {tool}-ui {shlex.quote(str(report))}"


def console_only(tool: Tool) -> str:
    return (
        f"{tool} gives console output only, and no report. That takes ncu {NCU_WITH_REPORTS[0]}.{NCU_WITH_REPORTS[1]}."
    )


def ncu_failure(log: str) -> str | None:
    return next((message for sign, message in NCU_FAILURES.items() if sign in log), None)
