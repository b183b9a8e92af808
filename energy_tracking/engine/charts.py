"""Turns what the meters have collected into series, readings and trace files, each thinned as the run grows."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from energy_tracking.analysis.series import Point, Series, across_devices
from energy_tracking.devices.base import Device, DeviceInfo
from energy_tracking.engine.meter import Harvest
from energy_tracking.engine.telemetry import Reading, TelemetryChart
from energy_tracking.record.thinning import TraceFiles


@dataclass
class Drawn:
    points: list[tuple[str, Point]] = field(default_factory=list)  # each with its task
    readings: list[Reading] = field(default_factory=list)
    traces: dict[str, Callable[[], bytes]] = field(default_factory=dict)  # by file name
    worked: bool = False  # whether any call ended

    def absorb(self, newer: Drawn) -> None:
        self.points += newer.points
        self.readings += newer.readings
        self.traces |= newer.traces
        self.worked |= newer.worked


class Lane(NamedTuple):
    """What a span's `task` stands for."""

    alias: str  # in segments and traces
    task: str
    every_n_steps: int


class Charts:
    """One run's, in one process."""

    def __init__(self) -> None:
        self.invocations_before: dict[str, int] = {}  # a resume
        self._series: dict[str, Series] = {}
        self._telemetry: dict[str, TelemetryChart] = {}
        self._traces = TraceFiles()

    @property
    def is_blank(self) -> bool:
        return not self._series and not self._telemetry

    def add(
        self, harvests: Mapping[Device | None, Harvest], lanes: Sequence[Lane], rank: int, ranks: int, closing: bool
    ) -> Drawn:
        drawn = Drawn()
        for device, harvest in harvests.items():
            if device:
                board = uuid_in_job(device.info, rank) if device.info.kind == "gpu" else device.info.kind
                chart = self._telemetry.setdefault(board, TelemetryChart(board))
                drawn.readings += chart.add(harvest.stamps, harvest.telemetry, closing)
                if harvest.trace:
                    name, render = self._traces.add(harvest.trace, [lane.alias for lane in lanes], ranks)
                    drawn.traces[name] = render
        gpus = [each for device, each in harvests.items() if device is None or device.info.kind == "gpu"]
        for charges in across_devices([harvest.charges for harvest in gpus or harvests.values()]):
            _, task, every_n_steps = lanes[charges.task]
            series = self._series.setdefault(task, Series(every_n_steps, self.invocations_before.get(task, 0)))
            drawn.points += [(task, point) for point in series.add(charges)]
        if closing:
            drawn.points += [(task, point) for task, series in self._series.items() for point in series.end_epoch()]
        return drawn


def uuid_in_job(info: DeviceInfo, rank: int) -> str:
    """Each process makes up a simulated board of its own."""
    return f"{info.uuid}-{rank}" if rank and info.source == "simulated" else info.uuid
