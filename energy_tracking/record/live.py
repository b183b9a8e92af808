"""Sums that are read while calls are still running."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from energy_tracking.analysis.totals import Totals
from energy_tracking.record.ranks import board_of
from energy_tracking.record.segment import Segment

_SUMS = ("invocations", "wall_s", "device_s", "busy_s", "measured_s", "energy_j", "variance_j2", "bias_j")


def finished_calls(segments: Sequence[Segment]) -> list[Segment]:
    """Without what unfinished calls have used, so that a task's energy and its counts cover the same calls.

    A later segment of the task holds such a call's end. A task with no finished call has nothing else to show.
    """
    counted = {task for each in segments for task, totals in each.tasks.items() if totals.invocations}
    last = {
        (each.process, board_of(each), task): each.id
        for each in sorted(segments, key=lambda each: each.opened_s)
        for task in counted & each.tasks.keys()
    }
    return [
        replace(
            each,
            tasks={
                task: _finished(totals) if last.get((each.process, board_of(each), task)) == each.id else totals
                for task, totals in each.tasks.items()
            },
        )
        for each in segments
    ]


def since(segments: Sequence[Segment], earlier: Mapping[str, Segment]) -> list[Segment]:
    """What they hold beyond those earlier versions, by id. A call that was running then counts here, whole."""
    later = [_less(each, earlier[each.id]) if each.id in earlier else each for each in segments]
    return [each for each in later if each.tasks or each.id not in earlier]


def _less(segment: Segment, earlier: Segment) -> Segment:
    tasks = {}
    for task, totals in segment.tasks.items():
        before = _finished(earlier.tasks.get(task, Totals()))
        if totals.invocations > before.invocations or totals.running_s:
            samples = None if totals.samples is None else totals.samples - (before.samples or 0)
            sums: dict[str, Any] = {name: max(0, getattr(totals, name) - getattr(before, name)) for name in _SUMS}
            first = totals.first and replace(totals.first, time_s=earlier.busy_until_s or earlier.closed_s)
            tasks[task] = replace(totals, samples=samples, first=first, **sums)
    # Nested tasks hold the same joules, and those of tasks side by side add up.
    running_j = sum(
        each.running_j * (1 - sum(earlier.usage_of(task).inside.values())) for task, each in earlier.tasks.items()
    )
    return replace(segment, tasks=tasks, total_j=max(0.0, segment.total_j - earlier.total_j) + running_j)


def _finished(totals: Totals) -> Totals:
    if not totals.running_s:
        return totals
    covered = totals.measured_s / totals.busy_s
    busy_s, energy_j = (
        max(0.0, totals.busy_s - totals.running_s),
        max(0.0, totals.energy_j - covered * totals.running_j),
    )
    return replace(totals, busy_s=busy_s, measured_s=covered * busy_s, energy_j=energy_j, running_s=0.0, running_j=0.0)
