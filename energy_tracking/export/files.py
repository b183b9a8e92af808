"""Keeps a run in a folder of its own, where there is no tracker to take it.

The folder is laid out as a run's artifacts in MLflow, so `compare`, `audit` and `report` open it. What a tracker would
keep apart from those, the metrics and the tags, is in two more files.
"""

from __future__ import annotations

import csv
import json
import re
import time
import uuid
from collections.abc import Iterable
from pathlib import Path

from energy_tracking import packages
from energy_tracking.errors import surviving
from energy_tracking.export.base import Batch, Exporter, ExportError, Metric
from energy_tracking.export.figures import record_file
from energy_tracking.export.keys import FOLDER, RECORD, REPORT, SERIES, charted_series
from energy_tracking.record.folder import UNFINISHED, read_record, read_segments
from energy_tracking.record.merge import merge
from energy_tracking.report.drawing import Series, is_wanted, render_in_subprocess
from energy_tracking.runtime.process import state_folder

RUNS, METRICS, TAGS = "energy-runs", "metrics.csv", "tags.json"
MAX_NAME = 40


class FileExporter(Exporter):
    """Writes one run to a new folder in ./energy-runs, or in the state folder if that cannot be written."""

    gather_s = 5.0
    keeps_unfinished = True

    def __init__(self) -> None:
        self._homes = [Path(RUNS).absolute(), state_folder() / RUNS]  # now, as the job may change its folder
        self._started = time.strftime("%Y%m%d-%H%M%S")
        self._folder: Path | None = None
        self._tags: dict[str, str] = {}

    def __str__(self) -> str:
        return str(self._folder or self._homes[0])

    def export(self, batch: Batch) -> None:
        self._tags |= batch.tags
        if not (self._folder or batch.metrics or batch.artifacts):  # the run's name may be yet to come
            return
        try:
            folder = self._folder = self._folder or self._new_folder()
            if batch.metrics:
                _append(folder / FOLDER / METRICS, batch.metrics)
            if batch.tags or not (folder / FOLDER / TAGS).exists():
                write_whole(folder / FOLDER / TAGS, json.dumps(self._tags, indent=1).encode())
            for path, render in batch.artifacts.items():
                write_whole(folder / path, render())
            if any(Path(path).parent.name == UNFINISHED for path in batch.artifacts):
                _write_record_so_far(folder)
        except OSError as error:
            raise ExportError(self, error.strerror or str(error), "Free some space, or run elsewhere.") from error

    def conclude(self) -> None:
        """Draw the report if that can be done. Otherwise `energy-tracking report` can do it later."""
        if self._folder and is_wanted() and packages.are_installed(*packages.REPORTS):
            folder = self._folder / FOLDER
            with surviving("drawing the report"):
                if (folder / RECORD).exists():
                    series = read_series(folder, read_record(folder / RECORD)["tasks"])
                    write_whole(folder / REPORT, render_in_subprocess(self._folder.name, folder, series))

    def _new_folder(self) -> Path:
        """Make one that no other run has, on any host. Its name sorts by time, and says what the run was called."""
        called = re.sub(r"\W+", "-", self._tags.get("mlflow.runName", ""))[:MAX_NAME].strip("-")
        name = "-".join(filter(None, [self._started, called, uuid.uuid4().hex[:6]]))
        here, elsewhere = (home / name for home in self._homes)
        try:
            here.mkdir(parents=True)
        except OSError:  # as in a container whose code is mounted read-only
            elsewhere.mkdir(parents=True)
            return elsewhere
        return here


def write_whole(file: Path, content: bytes) -> None:
    """Write it aside and then move it into place, so that a killed process leaves no half of a file."""
    file.parent.mkdir(parents=True, exist_ok=True)
    draft = file.with_suffix(".draft")
    draft.write_bytes(content)
    draft.replace(file)


def read_series(folder: Path, tasks: Iterable[str]) -> Series:
    """Read the points by step of the largest tasks from an energy/ folder. One from a tracker has none."""
    latest: dict[str, float] = {}
    points: dict[str, dict[int, float]] = {}
    if (folder / METRICS).exists():
        with (folder / METRICS).open(newline="", encoding="utf-8", errors="replace") as file:
            for row in csv.reader(file):
                try:
                    key, value, step, _ = row
                    latest[key] = float(value)
                    if SERIES.fullmatch(key):
                        points.setdefault(key, {})[int(step)] = latest[key]
                except ValueError:  # the headings, or a line that a killed job left half written
                    continue
    return {task: sorted(points[key].items()) for task, key in charted_series(latest, tasks).items()}


def _append(path: Path, metrics: Iterable[Metric]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([*([] if file.tell() else [Metric._fields]), *metrics])


def _write_record_so_far(folder: Path) -> None:
    """Write the record as it stands if the process is killed now, since no `sync` would come to make it."""
    if segments := read_segments(folder / FOLDER):
        for path, render in record_file(merge(segments)).items():
            write_whole(folder / path, render())
