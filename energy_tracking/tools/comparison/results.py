"""Reads a result of `measure` as a record of one task."""

from __future__ import annotations

from typing import Any

from typing_extensions import NotRequired, TypedDict

from energy_tracking.record.layout import Amount, Figure, checked_record
from energy_tracking.record.merge import Record
from energy_tracking.record.reading import parsed
from energy_tracking.tools.comparison.side import mean

TASK = "task"
_ABSENT = (
    "idle_adjusted_mj_per_sample",
    "cuda_ms_per_task",
    "energy_j",
)


class _Mean(TypedDict):
    """One figure of a stored `measure` result, over its trials."""

    mean: Figure | None


class _MeanWithMargin(_Mean):
    """Such a figure with its margin."""

    margin: Figure | None


class _Summary(TypedDict):
    """The summary of a stored `measure` result."""

    idle_adjusted_mj_per_task: _MeanWithMargin
    unadjusted_mj_per_task: _Mean
    wall_ms_per_task: _Mean


class _Trial(TypedDict):
    """What a comparison needs of each trial."""

    invocations: int
    samples: NotRequired[Amount | None]
    paired_idle_w: Figure | None


class _Result(TypedDict):
    """What a comparison needs of a stored `measure` result."""

    summary: _Summary
    trials: list[_Trial]
    hardware: dict[str, Any]
    unit: NotRequired[str | None]


def as_record(document: Any, origin: object) -> Record:
    """`document` is a record already, or a result."""
    if not isinstance(document, dict) or "summary" not in document:
        return checked_record(document, origin)
    result = parsed(_Result, document, origin)
    summary, gpu = result["summary"], result["hardware"]
    samples = [trial.get("samples") for trial in result["trials"]]
    figures = {
        **dict.fromkeys((*_ABSENT, "state_before", "state_after", "predictions")),
        "idle_adjusted_mj_per_task": summary["idle_adjusted_mj_per_task"]["mean"],
        "margin_mj_per_task": summary["idle_adjusted_mj_per_task"]["margin"],
        "unadjusted_mj_per_task": summary["unadjusted_mj_per_task"]["mean"],
        "wall_ms_per_task": summary["wall_ms_per_task"]["mean"],
        "paired_idle_w": mean(trial["paired_idle_w"] for trial in result["trials"]),
        "invocations": sum(trial["invocations"] for trial in result["trials"]),
        "samples": sum(filter(None, samples)) if samples and all(samples) else None,
        "unit": result.get("unit"),
    }
    record = document | {
        "task": TASK,
        "tasks": {TASK: figures},
        "hardware": [gpu | {"name": gpu.get("gpu")}] if gpu.get("uuid") else [],
        "timed_repeats": True,
        "total_j": None,
        "sensor_gain_error_pct": None,
    }
    return checked_record(record, origin)
