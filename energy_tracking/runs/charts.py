"""Turns what the meters have collected into series, readings and trace files, each thinned as the run grows."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from energy_tracking.analysis.series import Series, across_devices
from energy_tracking.devices.base import Device
from energy_tracking.engine.meter import Harvest
from energy_tracking.record.chart_data import ChartData, uuid_in_job
from energy_tracking.record.thinning import TraceFiles
from energy_tracking.runs.telemetry import TelemetryChart


class Lane(NamedTuple):
    """What a span's `task` stands for."""

    alias: str  # in segments and traces
    task: str
    every_n_steps: int


class Collected(NamedTuple):
    """What a measurement's meters have gained since the last time."""

    harvests: Mapping[Device | None, Harvest]
    lanes: Sequence[Lane]
    worked: bool  # whether any call ended


class Charts:
    """One run's, in one process."""

    def __init__(self) -> None:
        self._series: dict[str, Series] = {}
        self._telemetry: dict[str, TelemetryChart] = {}
        self._traces = TraceFiles()

    def add(
        self, collected: Collected, resumed_invocations: Mapping[str, int], rank: int, ranks: int, closing: bool
    ) -> ChartData:
        harvests, lanes, data = collected.harvests, collected.lanes, ChartData(worked=collected.worked)
        for device, harvest in harvests.items():
            if device:
                board = uuid_in_job(device.info, rank) if device.info.kind == "gpu" else device.info.kind
                chart = self._telemetry.setdefault(board, TelemetryChart(board))
                data.readings += chart.add(harvest.stamps, harvest.telemetry, closing)
                if harvest.trace:
                    name, render = self._traces.add(harvest.trace, [lane.alias for lane in lanes], ranks)
                    data.traces[name] = render
        gpus = [each for device, each in harvests.items() if device is None or device.info.kind == "gpu"]
        for charges in across_devices([harvest.charges for harvest in gpus or harvests.values()]):
            _, task, every_n_steps = lanes[charges.task]
            series = self._series.setdefault(task, Series(every_n_steps, resumed_invocations.get(task, 0)))
            data.points += [(task, point) for point in series.add(charges)]
        if closing:
            data.points += [(task, point) for task, series in self._series.items() for point in series.close()]
        return data
