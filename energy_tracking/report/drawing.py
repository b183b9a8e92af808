"""Draws a run's report in a process of its own.

In the job's process, Matplotlib would hold the interpreter's lock for a second while the next run is measured, and
share its settings, which are not thread-safe, with the user's own plots.
"""

from __future__ import annotations

import contextlib
import json
import os
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import IO, TypeAlias, cast

from energy_tracking import packages
from energy_tracking.options import setting

Series: TypeAlias = Mapping[str, Sequence[tuple[int, float]]]  # each task's points: a step, and mJ with idle

_ready: dict[int, subprocess.Popen[str]] = {}  # by the process that started it, as a forked child has no claim on it


def is_wanted() -> bool:
    """A sweep of many short runs may rather not wait for each one's report."""
    return setting("ENERGY_TRACKING_REPORT").lower() not in ("0", "false", "no", "off")


def get_ready() -> None:
    """Starts the reports' process, which ends with ours. A closing idle can hide the time that its imports take."""
    if is_wanted() and os.getpid() not in _ready:
        with contextlib.suppress(OSError):  # `render_in_subprocess` tries again, and says why
            _ready[os.getpid()] = _start()


def render_in_subprocess(name: str, folder: Path, series: Series) -> bytes:
    """`folder` holds the run's energy/ artifacts."""
    packages.require("The report", *packages.REPORTS)
    ready = _ready.pop(os.getpid(), None)
    process = ready if ready and ready.poll() is None else _start()
    requests, replies = cast(IO[str], process.stdin), cast(IO[str], process.stdout)
    with contextlib.suppress(BrokenPipeError):
        print(
            json.dumps({"name": name, "folder": str(folder.absolute()), "series": series}),
            file=requests,
            flush=True,
        )
    if not (line := replies.readline()):
        raise RuntimeError(f"the process that draws it ended with {process.wait()}")
    if _ready.setdefault(os.getpid(), process) is not process:
        process.communicate()
    if "error" in (reply := json.loads(line)):
        raise RuntimeError(reply["error"])
    return str(reply["page"]).encode()


def _start() -> subprocess.Popen[str]:
    # The package may have been found through the script's folder, and a notebook's backend is not to be had there.
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)), "MPLBACKEND": "svg"}
    return subprocess.Popen(
        [sys.executable, "-m", "energy_tracking.report"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        text=True,
        cwd=Path(__file__).parents[2],  # which goes first on its path, so not a folder that others may write to
        env=environment,
    )
