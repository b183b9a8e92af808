"""A run's total: which tasks it went to, how long it took, and how far a repeat of the run may differ."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeAlias

from energy_tracking.analysis.data import Z_95
from energy_tracking.record.figures import attribution_error_j, share_error_j
from energy_tracking.record.ranks import gpu_of, grouped
from energy_tracking.record.segment import Segment

Tasks: TypeAlias = Mapping[str, Mapping[str, Any]]  # as in a record

UNTRACKED = "untracked"
OVERLAP = 0.02  # of the total: tasks that sum to more than this over it ran side by side, and have no shares
LEAST_PART = 0.001  # of a task's energy, below which a place where it ran gets no row
WHOLLY = 0.99  # of a task's energy, which another must enclose to be its parent


class Share(NamedTuple):
    """A part of a run's total: what one task used."""

    task: str | None  # None for the energy between tasks
    depth: int
    own_j: float | None  # without the tasks inside it
    whole_j: float | None  # with them


def task_totals(
    segments: Sequence[Segment], names: Mapping[str, str], tasks: Tasks, total_j: float | None
) -> dict[str, dict[str, Any]]:
    """Give each task's `inside`, `parent`, `own_j` and `margin_j`. `names` has the stored name of each."""
    segments, shown = _within_on_its_gpus(segments), {task: name for name, task in names.items()}
    inside = {name: _inside(segments, task, shown) for name, task in names.items()}
    parents = {name: next((outer for outer in inside[name] if inside[name][outer] >= WHOLLY), None) for name in names}
    own_j = _own_j(segments, shown, tasks)
    scatter_j = {name: _scatter_j(segments, task) for name, task in names.items()}
    inner_scatter_j = defaultdict(list)
    for name, shares in inside.items():
        for outer, share in shares.items():
            inner_scatter_j[outer].append(share * scatter_j[name])
    adds_up = (_has_usage(segments) or len(tasks) == 1) and sum(own_j.values()) <= (1 + OVERLAP) * (total_j or 0)

    def margin_j(name: str) -> float | None:
        if tasks[name]["energy_j"] is None or not _has_margins(segments):
            return None
        task = names[name]
        reading_j = sum(each.reading_error_w * each.tasks[task].busy_s for each in segments if task in each.tasks)
        shared_j = share_error_j([each.tasks[task] for each in segments if task in each.tasks])
        errors_j = _sharing_j(segments, task), shared_j, reading_j, scatter_j[name], *inner_scatter_j[name]
        return Z_95 * math.hypot(*errors_j)

    return {
        name: {
            "inside": inside[name],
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
        reading_j = sum(each.reading_error_w * covered_s([each]) for each in segments)
        shared_j = sum(map(_total_share_error_j, segments))
        margin_j = Z_95 * math.hypot(error_j, shared_j, reading_j, *(_scatter_j(segments, task) for task in tasks))
        # A total lacks the time that the sensor missed.
        margin_j += sum(abs(totals.whole_j - totals.energy_j) for each in segments for totals in each.tasks.values())
    return {"total_margin_j": margin_j, "duration_s": duration_s or None, "waits_j": _waits_j(segments)}


def total_margin_j(record: Mapping[str, Any]) -> float | None:
    """Give the margin to show beside a record's total.

    A record of trials or of a command's executions stores none, as their spread is in their task's margin.
    """
    if (stored_j := record.get("total_margin_j")) is not None:
        return float(stored_j)
    tasks = outermost(record).values()
    if not tasks or any(figures["margin_mj_per_task"] is None for figures in tasks):
        return None
    return math.fsum(figures["margin_mj_per_task"] * figures["invocations"] for figures in tasks) / 1000


def covered_s(segments: Iterable[Segment]) -> float:
    """The time that their totals cover, each moment once."""
    seconds, until_s = 0.0, -math.inf
    for start_s, end_s in sorted(map(_period, segments)):
        seconds, until_s = seconds + max(0.0, end_s - max(start_s, until_s)), max(until_s, end_s)
    return seconds


def with_idle_mj_per_sample(figures: Mapping[str, Any]) -> float | None:
    step_mj, samples = figures.get("unadjusted_mj_per_task"), figures.get("samples")
    return step_mj * figures["invocations"] / samples if samples and step_mj is not None else None


def untracked_name(tasks: Container[str]) -> str:
    """Give a name for the energy between those tasks, which none of them has."""
    name = "between tasks" if UNTRACKED in tasks else UNTRACKED
    while name in tasks:
        name = f"({name})"
    return name


def outermost(record: Mapping[str, Any]) -> Tasks:
    """Pick the tasks that ran mostly inside no other."""
    return {name: figures for name, figures in record["tasks"].items() if sum(figures["inside"].values()) <= 0.5}


def shares(record: Mapping[str, Any]) -> list[Share]:
    """Give each task's share once, in the order of `task_tree`."""
    first_rows: dict[str | None, Share] = {}
    for row in task_tree(record):
        first_rows.setdefault(row.task, row if row.task is None else _share(record["tasks"], row.task, row.depth))
    return list(first_rows.values())


def task_tree(record: Mapping[str, Any]) -> list[Share]:
    """Put each task under every one that encloses it, with the part of its energy that it used there.

    The main task comes first. Where the shares add up, what is left of the total comes last.
    """
    tasks = record["tasks"]
    order = sorted(tasks, key=lambda name: (name != record.get("task"), -(tasks[name]["energy_j"] or 0)))
    known = {None, *tasks}
    inner: defaultdict[str | None, list[tuple[str, float]]] = defaultdict(list)
    for name in order:
        places = tasks[name]["inside"] | {None: 1 - sum(tasks[name]["inside"].values())}
        notable = {outer: part for outer, part in places.items() if part > LEAST_PART and outer in known}
        for outer, part in (notable or {None: 1.0}).items():
            inner[outer].append((name, part / (sum(notable.values()) or 1)))

    def rows_under(outer: str | None, weight: float, above: tuple[str, ...]) -> Iterator[Share]:
        for name, part in inner[outer]:
            if name not in above and weight * part > LEAST_PART:
                yield _share(tasks, name, len(above), weight * part)
                yield from rows_under(name, weight * part, (*above, name))

    rows = list(rows_under(None, 1.0, ()))
    shown = {row.task for row in rows}  # all, unless tasks enclose each other in a ring
    rows += [_share(tasks, name, 0) for name in order if name not in shown]
    known_j = [each["own_j"] for each in tasks.values() if each.get("own_j") is not None]
    if known_j and record["total_j"]:
        rest_j = max(0.0, record["total_j"] - sum(known_j))
        rows.append(Share(None, 0, rest_j, rest_j))
    return rows


def _share(tasks: Tasks, name: str, depth: int, part: float = 1.0) -> Share:
    """Make the row for that part of a task's energy."""
    own_j, whole_j = tasks[name].get("own_j"), tasks[name]["energy_j"]
    return Share(name, depth, None if own_j is None else own_j * part, None if whole_j is None else whole_j * part)


def _within_on_its_gpus(segments: Sequence[Segment]) -> list[Segment]:
    """Take work out of an enclosing command that did not measure its GPU, as on another node of the job."""
    measured = {(gpu_of(each), task) for each in segments for task in each.tasks}
    return [
        replace(each, within=None)
        if each.within and each.device and (gpu_of(each), each.within) not in measured
        else each
        for each in segments
    ]


def _has_usage(segments: Sequence[Segment]) -> bool:
    return all(segment.usage is not None for segment in segments)


def _has_margins(segments: Sequence[Segment]) -> bool:
    """The trials of `measure` have a spread of their own, which is in the task's margin."""
    return _has_usage(segments) and all(segment.trial is None for segment in segments)


def _joints(segments: Sequence[Segment]) -> Iterable[list[Segment]]:
    return grouped(segments, lambda each: each.joint).values()


def _inside(segments: Sequence[Segment], task: str, shown: Mapping[str, str]) -> dict[str, float]:
    inside: defaultdict[str, float] = defaultdict(float)
    for segment, weight in _weights(segments, task):
        for outer, share in _places(segment, task):
            if outer in shown:
                inside[shown[outer]] += weight * share
    return {outer: share for outer, share in inside.items() if share > 0}


def _own_j(segments: Sequence[Segment], shown: Mapping[str, str], tasks: Tasks) -> dict[str, float]:
    """Give each task's energy without that of the tasks inside it."""
    own_j = dict.fromkeys(tasks, 0.0)
    for task, name in shown.items():
        for segment, weight in _weights(segments, task):
            energy_j, own_share = weight * (tasks[name]["energy_j"] or 0.0), segment.usage_of(task).own_share
            own_j[name] += energy_j * (1.0 if own_share is None else own_share)
            for outer, share in _places(segment, task):
                # A task's own share leaves out what its process ran inside it, but not what another process did.
                if outer in shown and (own_share is None or outer == segment.within):
                    own_j[shown[outer]] -= share * energy_j
    return own_j


def _weights(segments: Sequence[Segment], task: str) -> list[tuple[Segment, float]]:
    """Give each segment that has some of a task's energy, with its share of that energy."""
    holding = [each for each in segments if task in each.tasks]
    whole_j = sum(each.tasks[task].energy_j for each in holding)
    return [(each, each.tasks[task].energy_j / whole_j) for each in holding] if whole_j else []


def _places(segment: Segment, task: str) -> list[tuple[str, float]]:
    """Give each other task that directly encloses this one in a segment, with the share that it encloses."""
    inside = segment.usage_of(task).inside
    places = {segment.within or "": 1 - sum(inside.values())} | inside
    named = [(segment.aliases.get(alias, alias), share) for alias, share in places.items()]
    return [(outer, share) for outer, share in named if outer != task]


def _scatter_j(segments: Sequence[Segment], task: str) -> float:
    """A stall holds up all of a job's GPUs at once, so their scatters add."""
    return math.hypot(*(sum(each.usage_of(task).scatter_j for each in joint) for joint in _joints(segments)))


def _sharing_j(segments: Sequence[Segment], task: str) -> float:
    return attribution_error_j([segment.tasks[task] for segment in segments if task in segment.tasks])


def _total_share_error_j(segment: Segment) -> float:
    """Give the error of a total that is only a share of its GPU. Among its own tasks, such errors cancel."""
    tasks = list(segment.tasks.values())
    tasks_j = sum(totals.energy_j for totals in tasks)
    return min(segment.shared_j, segment.total_j * share_error_j(tasks) / tasks_j) if tasks_j else 0.0


def _period(segment: Segment) -> tuple[float, float]:
    tasks = segment.tasks.values()
    start_s = first.time_s if (first := segment.first) else segment.opened_s
    end_s = segment.busy_until_s or start_s + max((totals.busy_s for totals in tasks), default=0.0)
    return segment.unix_s(start_s), segment.unix_s(end_s)


def _waits_j(segments: Sequence[Segment]) -> float | None:
    """Sum the waits that are apart from the total. One that fell in another process's work is in that one's total."""
    waits_j = []
    for gpu in grouped(segments, gpu_of).values():
        own = [each for each in gpu if each.rank == gpu[0].rank]  # every rank on a GPU sees the same waits
        by_process = grouped(own, lambda each: each.process)
        for process, its_own in by_process.items():
            counted_s = [_period(each) for each in own if each.process != process]
            for wait in {wait for each in its_own for wait in each.waits}:
                middle_s = its_own[0].unix_s(wait.start.time_s + wait.duration_s / 2)
                if not any(start_s < middle_s < end_s for start_s, end_s in counted_s):
                    waits_j.append(wait.energy_j)
    return math.fsum(waits_j) if waits_j else None
