"""Exports a run's figures to a Lightning Trainer's other loggers, and to its progress bar."""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from typing import Any

from energy_tracking.devices.selection import Target
from energy_tracking.errors import surviving
from energy_tracking.export import registry
from energy_tracking.export.base import Batch, Exporter, Metric
from energy_tracking.export.keys import SERIES, is_reading

STEP_SERIES = "energy_train/unadjusted_mj_by_step"


class TrainerExporter(Exporter):
    """For one stage. Loggers are not thread-safe, so the figures wait here until the job's thread hands them over."""

    quiet = True

    def __init__(self, trainer: Any, targets: Sequence[Target], *, loggers: bool, progress_bar: bool) -> None:
        served = ["MLFlowLogger", *(exporter.lightning_logger for exporter in registry.exporters().values())]
        others = [logger for logger in trainer.loggers if not is_a(logger, *served)]
        self._trainer, self._loggers = trainer, others if loggers else []
        self._progress_bar = progress_bar
        self._simulated = any(target.device and target.device.info.source == "simulated" for target in targets)
        self._points: deque[Metric] = deque()
        self._whole_run: dict[str, float] = {}

    def __str__(self) -> str:
        return "The Trainer's loggers"

    def export(self, batch: Batch) -> None:
        for metric in batch.metrics:
            if SERIES.fullmatch(metric.key):
                self._points.append(metric)
            elif not is_reading(metric.key):  # these loggers have no axis of time
                self._whole_run[metric.key] = metric.value

    def hand_over_points(self) -> None:
        while self._points:
            point = self._points.popleft()
            self._log({point.key: point.value}, point.step)
            if self._progress_bar and point.key == STEP_SERIES:
                name = "mJ/step with idle (simulated)" if self._simulated else "mJ/step with idle"
                self._trainer.progress_bar_metrics[name] = point.value

    def hand_over_all(self) -> None:
        """Whole-run figures go once a stage, as these loggers cannot replace a value."""
        self.hand_over_points()
        if self._whole_run:
            self._log(dict(self._whole_run), self._trainer.global_step)

    def _log(self, values: dict[str, float], step: int) -> None:
        for logger in self._loggers:
            with surviving(f"logging to the {type(logger).__name__}"):
                logger.log_metrics(values | ({"energy/simulated": 1.0} if self._simulated else {}), int(step))


def is_a(logger: object, *names: str) -> bool:
    # By name, as Lightning has each class in two namespaces.
    return any(base.__name__ in names for base in type(logger).__mro__)
