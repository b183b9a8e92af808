"""The raw readings behind a segment, in parts of a bounded size."""

from __future__ import annotations

import io
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from energy_tracking.analysis.data import Rows
from energy_tracking.record.segment import FORMAT_VERSION

MAX_STAMPS = 5_000  # about five minutes
MAX_SPANS = 100_000


@dataclass
class TracePart:
    segment_id: str
    number: int = 0
    _stamps: list[Rows] = field(default_factory=list)
    _spans: list[Rows] = field(default_factory=list)
    _telemetry: list[Rows] = field(default_factory=list)

    def add(self, stamps: Rows, spans: Rows, telemetry: Rows) -> None:
        self._stamps.append(stamps)
        self._spans.append(spans)
        self._telemetry.append(telemetry)

    @property
    def is_full(self) -> bool:
        return sum(map(len, self._stamps)) >= MAX_STAMPS or sum(map(len, self._spans)) >= MAX_SPANS

    @property
    def file_name(self) -> str:
        return f"{self.segment_id}-{self.number:04d}.npz"

    def to_bytes(self, task_names: Sequence[str]) -> bytes:
        output = io.BytesIO()
        np.savez_compressed(
            output,
            format_version=FORMAT_VERSION,
            stamps=np.concatenate(self._stamps),
            spans=np.concatenate(self._spans),
            telemetry=np.concatenate(self._telemetry),
            tasks=np.array(task_names, dtype=str),
        )
        return output.getvalue()
