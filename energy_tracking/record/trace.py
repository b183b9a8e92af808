"""The raw readings behind a segment, in parts of a bounded size.

A part is a NumPy archive that opens without pickle. Its tables `stamps`, `spans` and `telemetry` have the columns that
`analysis/data.py` names, and NaN is a missing value. A span's `task` indexes the array `tasks`.
"""

from __future__ import annotations

import io
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from energy_tracking.analysis.data import Rows
from energy_tracking.record.segment import FORMAT_VERSION

MAX_READINGS = 5_000  # about five minutes
MAX_SPANS = 30_000


@dataclass
class TracePart:
    """One file's worth of a segment's raw readings, spans and telemetry."""

    segment_id: str
    number: int = 0
    _readings: list[Rows] = field(default_factory=list)
    _spans: list[Rows] = field(default_factory=list)
    _telemetry: list[Rows] = field(default_factory=list)

    def add(self, readings: Rows, spans: Rows, telemetry: Rows) -> None:
        for held, rows in ((self._readings, readings), (self._spans, spans), (self._telemetry, telemetry)):
            if len(rows) or not held:  # with no sensor, a part can stay open and empty for days
                held.append(rows)

    @property
    def is_full(self) -> bool:
        return sum(map(len, self._readings)) >= MAX_READINGS or sum(map(len, self._spans)) >= MAX_SPANS

    @property
    def file_name(self) -> str:
        return f"{self.segment_id}-{self.number:04d}.npz"

    @property
    def size_bytes(self) -> int:
        return sum(rows.nbytes for rows in (*self._readings, *self._spans, *self._telemetry))

    def rows(self) -> tuple[Rows, Rows, Rows]:
        """The readings, spans and telemetry."""
        return np.concatenate(self._readings), np.concatenate(self._spans), np.concatenate(self._telemetry)

    def to_bytes(self, task_names: Sequence[str]) -> bytes:
        return to_bytes(*self.rows(), task_names)


def to_bytes(readings: Rows, spans: Rows, telemetry: Rows, task_names: Sequence[str], thinned: bool = False) -> bytes:
    output = io.BytesIO()
    np.savez_compressed(
        output,
        format_version=FORMAT_VERSION,
        stamps=readings,
        spans=spans,
        telemetry=telemetry,
        tasks=np.array(task_names, dtype=str),
        thinned=thinned,
    )
    return output.getvalue()
