"""The most that a run used of any one GPU: all processes together, and its own process tree."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import TypeAlias

from energy_tracking.analysis.data import Rows

Peaks: TypeAlias = dict[str, float | None]  # None is unknown

PEAKS = ("memory_used_bytes", "utilization_pct", "own_memory_bytes", "own_sm_pct")


def raised(peaks: Mapping[str, float | None], telemetry: Rows) -> Peaks:
    """Those peaks, with more telemetry taken into account."""
    rows = [{name: None if math.isnan(row[name]) else float(row[name]) for name in PEAKS} for row in telemetry]
    return highest([peaks, *rows])


def highest(many: Iterable[Mapping[str, float | None]]) -> Peaks:
    """Empty if they all are."""
    read = [peaks for peaks in many if peaks]
    return {name: _peak([peaks.get(name) for peaks in read]) for name in PEAKS} if read else {}


def _peak(values: Sequence[float | None]) -> float | None:
    # A job reads 0 until it reaches the GPU. If it is hidden from then on, that 0 is not its peak.
    return max(filter(None, values), default=None if None in values else 0.0)
