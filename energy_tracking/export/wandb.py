"""Exports a run's figures to Weights & Biases.

W&B has one step counter a run. Committing a row moves it, and the user's own rows below it are then dropped. So while a
user's run is going nothing here commits: a point joins the row that the user is filling, with its own axis beside it.
A row holds one point of a series, so the charts are filled in as the run finishes, after the user's last row.
"""

from __future__ import annotations

import atexit
import contextlib
import importlib
import sys
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

from energy_tracking.errors import surviving, warn_and_continue
from energy_tracking.export.base import Batch, Metric, RunExporter
from energy_tracking.export.keys import FOLDER, RECORD, REPORT, SERIES, charted_series, is_reading
from energy_tracking.export.trainer_loggers import is_a
from energy_tracking.record.folder import read_record
from energy_tracking.report.drawing import is_wanted, render_in_subprocess

LABELS = ("energy.task", "energy.source", "energy.quality", "energy.footprint")  # which belong beside the figures
MAX_KEPT_POINTS = 20_000  # of one series; beyond that every other one goes


class WandbExporter(RunExporter):
    """Sends to one W&B run."""

    lightning_logger = "WandbLogger"

    def __init__(self, run: Any, ours: bool) -> None:
        super().__init__(run, ours)
        self._name = run.name or run.id
        self._latest: dict[str, float] = {}
        self._points: defaultdict[str, list[tuple[int, float]]] = defaultdict(list)
        # The rows that the charts of a user's run are still owed, by axis and then by position on it.
        self._owed: defaultdict[str, dict[float, dict[str, float]]] = defaultdict(dict)
        self._first_reading_ms: int | None = None

    def __str__(self) -> str:
        return f"W&B run {self._name}"

    @staticmethod
    def active_run() -> Any:
        return _if_enabled(getattr(sys.modules.get("wandb"), "run", None))

    @staticmethod
    def start_run() -> Any:
        """It does not become `wandb.run`, which stays the user's to open. W&B finishes it as the process exits."""
        if run := _if_enabled(importlib.import_module("wandb").init(reinit="create_new")):
            return run
        raise RuntimeError('its mode is "disabled"')

    @staticmethod
    def logger_run(trainer: Any) -> Any:
        return _if_enabled(next((each.experiment for each in trainer.loggers if is_a(each, "WandbLogger")), None))

    def before_finish(self, call: Callable[[], None]) -> None:
        def finish() -> None:
            call()
            self._fill_charts()
            atexit.unregister(self._fill_charts)

        # W&B runs no hook for a run that it finishes at exit, which it does after this.
        atexit.register(self._fill_charts)
        with contextlib.suppress(ImportError, AttributeError):  # W&B has no public hook for that moment
            hooks = importlib.import_module("wandb.sdk.wandb_run")
            self.run._teardown_hooks.insert(0, hooks.TeardownHook(finish, hooks.TeardownStage.EARLY))

    def export(self, batch: Batch) -> None:
        summary: dict[str, float | str] = {key: batch.tags[key] for key in LABELS if key in batch.tags}
        for metric in batch.metrics:
            if found := SERIES.fullmatch(metric.key):
                self._log(metric.key, metric.value, f"energy_{found['task']}/{found['axis']}", metric.step)
                self._keep(metric)
            elif is_reading(metric.key):
                self._log_reading(metric)
            else:
                summary[metric.key] = self._latest[metric.key] = metric.value
        if summary:
            self.run.summary.update(summary)
        if batch.tags:
            self.run.config.update(batch.tags, allow_val_change=True)
        for path, render in batch.artifacts.items():
            self._attach(path, render())
        if batch.ends_run and Path(self.run.dir, FOLDER, RECORD).exists():
            try:
                self._conclude()
            except Exception as error:  # the figures are there, and a retry would fare no better
                warn_and_continue(error, "drawing the report for W&B")

    def _log(self, key: str, value: float, axis: str, position: float) -> None:
        if key not in self._latest:
            self.run.define_metric(axis, hidden=True)
            self.run.define_metric(key, step_metric=axis)
        self._latest[key] = value
        self.run.log({key: value, axis: position}, commit=self.ours)
        if not self.ours:
            rows = self._owed[axis]
            rows.setdefault(position, {axis: position})[key] = value
            if len(rows) > MAX_KEPT_POINTS:
                self._owed[axis] = dict(list(rows.items())[::2])

    def _fill_charts(self) -> None:
        """Give each point a row of its own, now that the user logs no more."""
        owed, self._owed = self._owed, defaultdict(dict)
        with surviving("filling in the charts of W&B"):
            # A job that numbers its rows would, once resumed, find their numbers taken, and lose those rows.
            if owed and not self.run._telemetry_obj.feature.set_step_log:
                for rows in owed.values():
                    for row in rows.values():
                        self.run.log(row)

    def _log_reading(self, metric: Metric) -> None:
        self._first_reading_ms = self._first_reading_ms or metric.timestamp_ms
        key = metric.key.removeprefix("system/")  # a section that W&B keeps for its own monitor
        elapsed_s = (metric.timestamp_ms - self._first_reading_ms) / 1000
        self._log(key, metric.value, f"{key.rpartition('/')[0]}/time_s", elapsed_s)

    def _keep(self, metric: Metric) -> None:
        (points := self._points[metric.key]).append((int(metric.step), metric.value))
        if len(points) > MAX_KEPT_POINTS:
            del points[1::2]

    def _attach(self, path: str, content: bytes) -> None:
        file = Path(self.run.dir, path)
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(content)
        self.run.save(str(file), base_path=self.run.dir, policy="now")

    def _conclude(self) -> None:
        wandb = sys.modules["wandb"]
        # A row of the user's holds one point of a series, and several may have come while it was open.
        if rows := [[key, step, value] for key, points in self._points.items() for step, value in points]:
            self.run.summary["energy/points"] = wandb.Table(columns=["series", "step", "mj"], data=rows)
        if not is_wanted():
            return
        folder = Path(self.run.dir, FOLDER)
        keys = charted_series(self._latest, read_record(folder / RECORD)["tasks"])
        page = render_in_subprocess(self._name, folder, {task: self._points[key] for task, key in keys.items()})
        self._attach(f"{FOLDER}/{REPORT}", page)
        self.run.summary["energy/report"] = wandb.Html(page.decode(), inject=False)


def _if_enabled(run: Any) -> Any:
    """Under mode="disabled", a run takes everything and keeps nothing."""
    return None if run is None or run.disabled else run
