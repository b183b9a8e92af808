"""Mirrors a run's figures to Weights & Biases.

W&B has one step counter a run. Committing a row moves it, and the user's own rows below it are then dropped. So in a
user's run nothing here commits: a point joins the row that the user is filling, with its own axis beside it.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import queue
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

from energy_tracking import console
from energy_tracking.errors import absorb, warn_once
from energy_tracking.export.base import Batch, Metric
from energy_tracking.export.keys import FOLDER, RECORD, REPORT, SERIES, charted_series, is_reading
from energy_tracking.report.drawing import draw_apart, is_wanted

LABELS = ("energy.task", "energy.source", "energy.quality", "energy.footprint")  # which belong beside the figures
MAX_KEPT_POINTS = 20_000  # of one series; beyond that every other one goes


def open_run() -> Any:
    """None if there is none. It never imports W&B, and is cheap enough for every tracked call."""
    return getattr(sys.modules.get("wandb"), "run", None)


def start_run() -> Any:
    """It does not become `wandb.run`, which stays the user's to open. W&B finishes it as the process exits."""
    return importlib.import_module("wandb").init(reinit="create_new")


def before_finish(run: Any, call: Callable[[], None]) -> None:
    """A finished run takes nothing more, and W&B has no public hook for the moment before."""
    with contextlib.suppress(ImportError, AttributeError):
        hooks = importlib.import_module("wandb.sdk.wandb_run")
        run._teardown_hooks.insert(0, hooks.TeardownHook(call, hooks.TeardownStage.EARLY))


class Courier:
    """The one thread that talks to W&B, apart from MLflow's so that neither holds up the other."""

    def __init__(self) -> None:
        self.errands: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        threading.Thread(target=self._run, name="energy-wandb", daemon=True).start()

    def _run(self) -> None:
        while True:
            try:
                self.errands.get()()
            except Exception as error:
                absorb(error, "logging to W&B")


class WandbMirror:
    def __init__(self, run: Any, courier: Courier, ours: bool) -> None:
        self.run, self.ours = run, ours
        self._courier = courier
        self._name = run.name or run.id
        self._latest: dict[str, float] = {}
        self._points: defaultdict[str, list[tuple[int, float]]] = defaultdict(list)
        self._first_reading_ms: int | None = None
        self._unsent = self._logged = False

    def submit(self, batch: Batch) -> None:
        own = Batch()
        own.absorb(batch)
        self._unsent = True
        self._courier.errands.put(functools.partial(self._send, own))

    def wait(self, deadline_s: float) -> None:
        unsent, self._unsent = self._unsent, False
        if not unsent:
            return
        self._courier.errands.put((arrived := threading.Event()).set)
        if not arrived.wait(max(0.0, deadline_s - time.perf_counter())):
            warn_once(f"W&B run {self._name} has not taken the figures in time. They are in the returned record.")
        elif self._logged:
            console.say(f"Logged to W&B run {self._name}")

    def _send(self, batch: Batch) -> None:
        self._logged = False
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
            self._conclude()
        self._logged = True

    def _log(self, key: str, value: float, axis: str, position: float) -> None:
        if key not in self._latest:
            self.run.define_metric(axis, hidden=True)
            self.run.define_metric(key, step_metric=axis)
        self._latest[key] = value
        self.run.log({key: value, axis: position}, commit=self.ours)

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
        series = {task: self._points[key] for task, key in charted_series(self._latest).items()}
        page = draw_apart(self._name, Path(self.run.dir, FOLDER), series)
        self._attach(f"{FOLDER}/{REPORT}", page)
        self.run.summary["energy/report"] = wandb.Html(page.decode(), inject=False)
