"""Keeps the energy of the CPU and its memory apart from the GPUs'."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from energy_tracking.record.segment import Segment

HOST_KINDS = ("cpu", "dram")
_SECTION = ("source", "quality", "flags", "tasks", "total_j", "hardware")


def kind(segment: Segment) -> str:
    return segment.device.kind if segment.device else "gpu"


def headline(segments: Sequence[Segment]) -> list[Segment]:
    """Those that the main figures come from: the GPUs', or the host's where no GPU was asked for."""
    gpus = [segment for segment in segments if kind(segment) == "gpu"]
    # Some processors list a DRAM counter that never moves, which must not cost them the figure.
    return gpus or [segment for segment in segments if kind(segment) == "cpu" or segment.total_j > 0]


def host_sections(
    segments: Sequence[Segment], merge: Callable[[Sequence[Segment]], Mapping[str, Any]]
) -> dict[str, Any]:
    """The record's `cpu` and `dram`, where they were asked for."""
    by_kind = {name: [segment for segment in segments if kind(segment) == name] for name in HOST_KINDS}
    records = {name: merge(its_own) for name, its_own in by_kind.items() if its_own}
    return {name: {key: record[key] for key in _SECTION} for name, record in records.items()}
