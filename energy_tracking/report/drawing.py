"""Draws a run's report in a process of its own.

In the job's process, Matplotlib would hold the interpreter's lock for a second while the next run is measured, and
share its settings, which are not thread-safe, with the user's own plots.
"""

from __future__ import annotations

import json
import os
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TypeAlias

Series: TypeAlias = Mapping[str, Sequence[tuple[int, float]]]  # each task's points: a step, and mJ with idle

TIMEOUT_S = 120


def is_wanted() -> bool:
    """A sweep of many short runs may rather not wait for each one's report."""
    return os.environ.get("ENERGY_TRACKING_REPORT", "").lower() not in ("0", "false", "no", "off")


def draw_apart(name: str, folder: Path, series: Series) -> bytes:
    """`folder` holds the run's energy/ artifacts."""
    # The package may have been found through the script's folder, and a notebook's backend is not to be had there.
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)), "MPLBACKEND": "svg"}
    done = subprocess.run(
        [sys.executable, "-m", "energy_tracking.report"],
        input=json.dumps({"name": name, "series": series}).encode(),
        capture_output=True,
        cwd=folder,
        env=environment,
        timeout=TIMEOUT_S,
    )
    if done.returncode:
        last_line = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise RuntimeError(last_line or f"the process that draws it ended with {done.returncode}")
    return done.stdout
