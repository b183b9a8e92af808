"""A run's total: which tasks it went to, how long it took, and how far a repeat of the run may differ."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from energy_tracking.analysis.data import Z_95
from energy_tracking.record.figures import attribution_error_j
from energy_tracking.record.ranks import board_of, grouped
from energy_tracking.record.segment import Segment

Tasks: TypeAlias = Mapping[str, Mapping[str, Any]]  # as in a record

UNTRACKED = "untracked"
OVERLAP = 0.02  # of the total: tasks that sum to more than this over it ran side by side, and have no shares


class Share(NamedTuple):
    task: str | None  # None for the energy between tasks
    depth: int
    own_j: float | None


def task_totals(
    segments: Sequence[Segment], names: Mapping[str, str], tasks: Tasks, total_j: float | None
) -> dict[str, dict[str, Any]]:
    """Each task's `parent`, `own_j` and `margin_j`. `names` has the stored name of each."""
    shown = {task: name for name, task in names.items()}
    inside = {name: _inside(segments, task, shown) for name, task in names.items()}
    parents = {name: next((outer for outer in inside[name] if inside[name][outer] > 0.5), None) for name in names}
    own_j = {name: figures["energy_j"] or 0.0 for name, figures in tasks.items()}
    scatter_j = {name: _scatter_j(segments, task) for name, task in names.items()}
    inner_scatter_j = defaultdict(list)
    for name, shares in inside.items():
        inner_scatter_j[parents[name]].append(scatter_j[name])
        for outer, share in shares.items():
            own_j[outer] -= share * (tasks[name]["energy_j"] or 0.0)
    adds_up = (_has_usage(segments) or len(tasks) == 1) and sum(own_j.values()) <= (1 + OVERLAP) * (total_j or 0)

    def margin_j(name: str) -> float | None:
        if tasks[name]["energy_j"] is None or not _has_margins(segments):
            return None
        return Z_95 * math.hypot(_sharing_j(segments, names[name]), scatter_j[name], *inner_scatter_j[name])

    return {
        name: {
            "parent": parents[name],
            "own_j": max(0.0, own_j[name]) if adds_up and tasks[name]["energy_j"] is not None else None,
            "margin_j": margin_j(name),
        }
        for name in names
    }


def run_totals(segments: Sequence[Segment], total_j: float | None) -> dict[str, float | None]:
    """The record's `total_margin_j`, `duration_s` and `waits_j`."""
    duration_s, margin_j = covered_s(segments), None
    if total_j and duration_s and _has_margins(segments):
        tasks = {task for segment in segments for task in segment.tasks}
        # However blurred the lines between its tasks, a total is in doubt only at its ends, by less than a reading.
        ends_j = math.hypot(*(total_j / duration_s * (each[0].tick_period_s or 0) / 2 for each in _joints(segments)))
        error_j = min(ends_j, math.hypot(*(_sharing_j(segments, task) for task in tasks)))
        margin_j = Z_95 * math.hypot(error_j, *(_scatter_j(segments, task) for task in tasks))
    return {"total_margin_j": margin_j, "duration_s": duration_s or None, "waits_j": _waits_j(segments)}


def covered_s(segments: Iterable[Segment]) -> float:
    """The time that their totals cover, each moment once."""
    seconds, until_s = 0.0, -math.inf
    for start_s, end_s in sorted(map(_period, segments)):
        seconds, until_s = seconds + max(0.0, end_s - max(start_s, until_s)), max(until_s, end_s)
    return seconds


def duration_s(record: Mapping[str, Any]) -> float | None:
    """A record from before `duration_s` gives the time of its tasks, with no gaps."""
    busy_s = [figures.get("busy_s") or 0.0 for figures in outermost(record).values()]
    return record.get("duration_s") or sum(busy_s) or None


def with_idle_mj_per_sample(figures: Mapping[str, Any]) -> float | None:
    step_mj, samples = figures.get("unadjusted_mj_per_task"), figures.get("samples")
    return step_mj * figures["invocations"] / samples if samples and step_mj is not None else None


def outermost(record: Mapping[str, Any]) -> Tasks:
    """The tasks that are inside no other. A record from before `parent` shows nesting only by summing too high."""
    tasks = {name: figures for name, figures in record["tasks"].items() if not figures.get("parent")}
    sum_j = sum(figures["energy_j"] or 0 for figures in tasks.values())
    if any("parent" in figures for figures in tasks.values()) or sum_j <= (1 + OVERLAP) * (record["total_j"] or sum_j):
        return tasks
    largest = max(tasks, key=lambda name: tasks[name]["energy_j"] or 0)
    return {largest: tasks[largest]}


def shares(record: Mapping[str, Any]) -> list[Share]:
    """Each task under the one that encloses it, the main one first. Where they add up, what is left comes last."""
    tasks = record["tasks"]
    order = sorted(tasks, key=lambda name: (name != record.get("task"), -(tasks[name]["energy_j"] or 0)))
    children, rows = grouped(order, lambda name: tasks[name].get("parent")), {}
    pending = [(name, 0) for name in reversed([*children.get(None, ()), *order])]  # all, should parents form a ring
    while pending:
        name, depth = pending.pop()
        if name not in rows:
            rows[name] = Share(name, depth, tasks[name].get("own_j"))
            pending += [(child, depth + 1) for child in reversed(children.get(name, ()))]
    known_j = [row.own_j for row in rows.values() if row.own_j is not None]
    rest = [Share(None, 0, max(0.0, record["total_j"] - sum(known_j)))] if known_j and record["total_j"] else []
    return [*rows.values(), *rest]


def _has_usage(segments: Sequence[Segment]) -> bool:
    return all(segment.usage is not None for segment in segments)


def _has_margins(segments: Sequence[Segment]) -> bool:
    """The trials of `measure` have a spread of their own, which is in the task's margin."""
    return _has_usage(segments) and all(segment.trial is None for segment in segments)


def _joints(segments: Sequence[Segment]) -> Iterable[list[Segment]]:
    return grouped(segments, lambda each: each.joint).values()


def _inside(segments: Sequence[Segment], task: str, shown: Mapping[str, str]) -> dict[str, float]:
    whole_j, inside_j = 0.0, defaultdict[str, float](float)
    for segment in segments:
        if totals := segment.tasks.get(task):
            whole_j += totals.energy_j
            inside = segment.usage_of(task).inside
            for alias, share in ({segment.within or "": 1 - sum(inside.values())} | inside).items():
                if (outer := segment.aliases.get(alias, alias)) != task and outer in shown:
                    inside_j[shown[outer]] += share * totals.energy_j
    return {outer: energy_j / whole_j for outer, energy_j in inside_j.items() if whole_j}


def _scatter_j(segments: Sequence[Segment], task: str) -> float:
    """A stall holds up all of a job's boards at once, so their scatters add."""
    return math.hypot(*(sum(each.usage_of(task).scatter_j for each in joint) for joint in _joints(segments)))


def _sharing_j(segments: Sequence[Segment], task: str) -> float:
    return attribution_error_j([segment.tasks[task] for segment in segments if task in segment.tasks])


def _period(segment: Segment) -> tuple[float, float]:
    tasks = segment.tasks.values()
    start_s = min((totals.first.time_s for totals in tasks if totals.first), default=segment.opened_s)
    end_s = segment.busy_until_s or start_s + max((totals.busy_s for totals in tasks), default=0.0)
    return segment.unix_s(start_s), segment.unix_s(end_s)


def _waits_j(segments: Sequence[Segment]) -> float | None:
    """One wait may close a pair and open the next, and every rank on a board sees the same one."""
    waits_j = []
    for board in grouped(segments, board_of).values():
        own = [each for each in board if each.rank == board[0].rank]
        idles = [idle for each in own for idle in (each.idle_before, each.idle_after) if idle]
        waits_j += [wait.energy_j for wait in {idle.wait for idle in idles} if wait]
    return math.fsum(waits_j) if waits_j else None
