"""Turns a run's charges and readings into series and trace files, each thinned as the run grows."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from energy_tracking.analysis.data import Rows
from energy_tracking.analysis.series import Point, Series, Steps
from energy_tracking.analysis.settling import SettledWindow
from energy_tracking.analysis.sums import by_label
from energy_tracking.devices.base import DeviceInfo
from energy_tracking.record.chart_data import TelemetryPoint, uuid_in_job
from energy_tracking.record.thinning import TraceFiles
from energy_tracking.record.trace import TracePart
from energy_tracking.runs.builder import SegmentBuilder
from energy_tracking.runs.task import Task
from energy_tracking.runs.telemetry import TelemetryChart


class Charts:
    """One run's series, in one process."""

    def __init__(self) -> None:
        self._series: dict[str, Series] = {}
        self._telemetry: dict[str, TelemetryChart] = {}
        self._traces = TraceFiles()

    def add_steps(self, task: Task, steps: Steps, resumed_invocations: Mapping[str, int]) -> list[tuple[str, Point]]:
        if task.name not in self._series:
            self._series[task.name] = Series(task.every_n_steps, resumed_invocations.get(task.name, 0))
        return [(task.name, point) for point in self._series[task.name].add(steps)]

    def close_series(self) -> list[tuple[str, Point]]:
        return [(task, point) for task, series in self._series.items() for point in series.close()]

    def add_readings(
        self, info: DeviceInfo, rank: int, readings: Rows, telemetry: Rows, closing: bool
    ) -> list[TelemetryPoint]:
        gpu = uuid_in_job(info, rank) if info.kind == "gpu" else info.kind
        return self._telemetry.setdefault(gpu, TelemetryChart(gpu)).add(readings, telemetry, closing)

    def add_trace(self, part: TracePart, task_names: Sequence[str], ranks: int) -> dict[str, Callable[[], bytes]]:
        return dict([self._traces.add(part, task_names, ranks)])


def steps_on_all(
    windows: Mapping[SegmentBuilder, SettledWindow], charted: Sequence[SegmentBuilder]
) -> dict[int, Steps]:
    """Give each label's calls as its first GPU saw them, scaled up to their energy on all that are `charted`."""
    first: dict[int, Steps] = {}
    calls: defaultdict[int, float] = defaultdict(float)
    energy_j: defaultdict[int, float] = defaultdict(float)
    for builder, window in windows.items():
        reading_w = builder.recorder.reading_cost(builder.recorder.idles).power_w
        for label, own in by_label(builder.sums.own(window.finished)):
            calls[label] += float(own.costs["calls"].sum())
            spans, costs, _ = own.where(np.argsort(own.spans["end_s"], kind="stable"))
            if builder in charted and (measured := costs["measured_s"] >= costs["busy_s"] / 2).any() and window.curve:
                spans, costs = spans[measured], costs[measured]
                each_j = costs["energy_j"] - reading_w * costs["read_s"]
                first.setdefault(label, Steps(spans, each_j, costs["measured_s"] / (window.period_s or math.inf)))
                energy_j[label] += float(each_j.sum())
    scaled = {}
    for label, steps in first.items():
        seen = min(1.0, steps.invocations.sum() / calls[label]) if calls[label] else 1.0
        scaled[label] = steps._replace(energy_j=steps.energy_j * seen * energy_j[label] / (steps.energy_j.sum() or 1))
    return scaled
