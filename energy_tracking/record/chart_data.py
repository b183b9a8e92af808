"""What a run gains for its charts and its trace at each collection."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from energy_tracking.analysis.series import Point
from energy_tracking.devices.base import DeviceInfo
from energy_tracking.devices.gpu import CHARTED

CHARTED_READINGS = (*CHARTED, "own_memory_bytes", "own_sm_pct", "own_memory_controller_pct")


class TelemetryPoint(NamedTuple):
    """One point of one of a device's charts."""

    gpu: str  # its UUID, or "cpu" or "dram"
    name: str
    value: float
    step: int
    timestamp_ms: int


@dataclass
class ChartData:
    """What a run's charts and its trace have gained since they were last logged."""

    points: list[tuple[str, Point]] = field(default_factory=list)  # each with its task
    readings: list[TelemetryPoint] = field(default_factory=list)
    traces: dict[str, Callable[[], bytes]] = field(default_factory=dict)  # by file name
    worked: bool = False  # whether any call ended

    def extend(self, newer: ChartData) -> None:
        self.points += newer.points
        self.readings += newer.readings
        self.traces |= newer.traces
        self.worked |= newer.worked


def uuid_in_job(info: DeviceInfo, rank: int) -> str:
    """Each process makes up a simulated GPU of its own."""
    return f"{info.uuid}-{rank}" if rank and info.source == "simulated" else info.uuid
