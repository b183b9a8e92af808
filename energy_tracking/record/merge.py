"""The record: a pure merge of a run's segments."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from energy_tracking.analysis.flags import Flags, flag
from energy_tracking.record.figures import Z_95, attribution_error_j, task_figures
from energy_tracking.record.names import shown_name
from energy_tracking.record.segment import FORMAT_VERSION, Segment
from energy_tracking.record.text import record_text

SENSOR_GAIN_ERROR_PCT = 5.0  # in no margin: it cancels on one board, and not between two
MINOR_SHARE = 0.05  # of the run's energy; a wide margin on a smaller task is no reason to doubt the run
UNRESOLVED_SHARE = 0.25
WHOLLY_MEASURED = 0.99


class Record(dict[str, Any]):
    """A run's figures, hardware, software, hashes and flags. It prints as a short table."""

    def __repr__(self) -> str:
        return record_text(self)


def merge(segments: Sequence[Segment]) -> Record:
    stored = dict.fromkeys(task for segment in segments for task in segment.tasks)
    tasks = {shown_name(task, stored): task_figures(segments, task) | _checks(segments, task) for task in stored}
    devices = list({segment.device.uuid: segment.device for segment in segments if segment.device}.values())
    measured = [segment for segment in segments if any(totals.measured_s for totals in segment.tasks.values())]
    total_j = sum(segment.total_j for segment in measured) if measured else None
    main = "train" if "train" in tasks else max(tasks, key=lambda name: _size(tasks[name]), default=None)

    flags = {name: message for segment in segments for name, message in segment.flags.items()}
    for task in stored:
        name = shown_name(task, stored)
        minor = name != main and (tasks[name]["energy_j"] or 0) < MINOR_SHARE * (total_j or 0)
        flags = _coverage_flags(segments, task, name) | flags
        flags = flags if minor else _figure_flags(segments, task, name, tasks[name]) | flags
    sources = {segment.source for segment in segments} - {"none"}
    return Record(
        format_version=FORMAT_VERSION,
        source="simulated" if "simulated" in sources else min(sources, default="none"),
        quality=",".join(sorted(flags)) or "ok",
        flags=dict(sorted(flags.items())),
        task=main,
        tasks=tasks,
        total_j=total_j,
        idle_source=_idle_source(measured),
        sensor_gain_error_pct=SENSOR_GAIN_ERROR_PCT if "counter" in sources else None,
        scope=" ".join(dict.fromkeys(segment.scope for segment in segments if segment.scope)) or None,
        hardware=[asdict(device) for device in devices],
        **(segments[-1].environment if segments else {}),
        segments=[segment.id for segment in segments],
    )


def _size(figures: dict[str, Any]) -> tuple[float, float]:
    return figures["energy_j"] or 0, (figures["wall_ms_per_task"] or 0) * figures["invocations"]


def _idle_source(segments: Sequence[Segment]) -> str:
    if any(segment.given_idle_w is not None for segment in segments):
        return "given"
    return "measured" if any(segment.baseline for segment in segments) else "none"


def _checks(segments: Sequence[Segment], task: str) -> dict[str, Any]:
    checks = [segment.checks[task] for segment in segments if task in segment.checks]
    compared = [check for check in checks if check.state_must_repeat and check.state_before and check.state_after]
    return {
        "state_before": next((check.state_before for check in checks if check.state_before), None),
        "state_after": next((check.state_after for check in reversed(checks) if check.state_after), None),
        "state_unchanged": all(check.state_before == check.state_after for check in compared) if compared else None,
        "predictions": next((check.predictions for check in reversed(checks) if check.predictions), None),
    }


def _coverage_flags(segments: Sequence[Segment], task: str, name: str) -> Flags:
    totals = [segment.tasks[task] for segment in segments if segment.source != "none" and task in segment.tasks]
    busy_s, measured_s = sum(each.busy_s for each in totals), sum(each.measured_s for each in totals)
    return (
        flag("partly_measured", task=name, share=measured_s / busy_s) if measured_s < WHOLLY_MEASURED * busy_s else {}
    )


def _figure_flags(segments: Sequence[Segment], task: str, name: str, figures: dict[str, Any]) -> Flags:
    sharing_j = Z_95 * attribution_error_j([segment.tasks[task] for segment in segments if task in segment.tasks])
    if figures["energy_j"] and sharing_j > UNRESOLVED_SHARE * figures["energy_j"]:
        return flag("tasks_unresolved", task=name, share=sharing_j / figures["energy_j"])
    energy_mj, margin_mj = figures["idle_adjusted_mj_per_task"], figures["margin_mj_per_task"]
    if energy_mj is not None and energy_mj <= margin_mj:
        return flag("not_above_idle", task=name, energy_mj=energy_mj, margin_mj=margin_mj)
    return {}
