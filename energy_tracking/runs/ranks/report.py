"""What a rank tells rank 0."""

from __future__ import annotations

import base64
import functools
from dataclasses import dataclass, field
from typing import Any

from energy_tracking.analysis.series import Point
from energy_tracking.record.chart_data import ChartData, TelemetryPoint
from energy_tracking.record.segment import Segment, segments_from_json, segments_to_json


@dataclass
class Report:
    """One message from a rank to rank 0."""

    phase: str
    segments: list[Segment] = field(default_factory=list)
    charts: ChartData = field(default_factory=ChartData)
    label: str | None = None  # of the last moment up to which its sums were whole

    @classmethod
    def from_json(cls, document: dict[str, Any]) -> Report:
        charts = ChartData(
            [(task, Point(*point)) for task, point in document["points"]],
            [TelemetryPoint(*reading) for reading in document["readings"]],
            {name: functools.partial(base64.b64decode, text) for name, text in document["traces"].items()},
            document["worked"],
        )
        return cls(document["phase"], segments_from_json(document["segments"], "A report"), charts, document["label"])

    def to_json(self) -> dict[str, Any]:
        return {
            "phase": self.phase,
            "segments": segments_to_json(self.segments),
            "points": self.charts.points,
            "readings": self.charts.readings,
            "traces": {name: base64.b64encode(render()).decode() for name, render in self.charts.traces.items()},
            "worked": self.charts.worked,
            "label": self.label,
        }
