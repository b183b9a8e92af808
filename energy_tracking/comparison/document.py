"""A comparison as plain data: each side against the first."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from energy_tracking.analysis.flags import spoiling
from energy_tracking.comparison import text
from energy_tracking.comparison.difference import NOT_COMPARABLE, Difference, difference
from energy_tracking.comparison.likeness import Likeness
from energy_tracking.comparison.side import FIGURES, Figure, Side

FORMAT_VERSION = 1


class Comparison(dict[str, Any]):
    """Differences, margins and verdicts. It prints as tables, and passes `json.dumps`."""

    def __repr__(self) -> str:
        return "\n\n".join(sheet.text() for sheet in text.sheets(self))

    def _repr_html_(self) -> str:
        return "".join(sheet.html() for sheet in text.sheets(self))


def compared(sides: Sequence[Side], notes: Sequence[str] = ()) -> Comparison:
    baseline, *others = sides
    likeness = Likeness(baseline)
    rows = [_rows(baseline, other) for other in others]
    return Comparison(
        format_version=FORMAT_VERSION,
        simulated="simulated" in baseline.sources,
        baseline=_described(baseline),
        runs=[
            _described(other)
            | {
                "summary": text.summary(its_rows[0], baseline.name),
                "winners": text.winners(its_rows, baseline.name),
                "different_sensors": _unshared(baseline, other) > 0,
                "work": likeness.work(other, its_rows[0]["task"]),
                "machine": likeness.machine(other),
                "software": likeness.software(other),
            }
            for other, its_rows in zip(others, rows, strict=True)
        ],
        comparisons=[its_rows[0] for its_rows in rows] + [row for its_rows in rows for row in its_rows[1:]],
        notes=[*notes, *(note for side in sides for note in _left_out(side))],
    )


def _rows(baseline: Side, other: Side) -> list[dict[str, Any]]:
    """There is always a first: the main task's idle-adjusted energy per task."""
    their_tasks = set(other.tasks)
    common = [task for task in baseline.tasks if task in their_tasks]
    if obstacle := _obstacle(baseline, other, common):
        task = next(iter(common or baseline.tasks), None)
        return [_row(other, task, FIGURES[0], None, None, Difference(NOT_COMPARABLE, reason=obstacle))]
    rows, unshared = [], _unshared(baseline, other)
    for task in common:
        for figure in FIGURES:
            ours, theirs = baseline.estimate(task, figure), other.estimate(task, figure)
            if ours and theirs:
                rows.append(_row(other, task, figure, ours.mean_mj, theirs.mean_mj, difference(ours, theirs, unshared)))
            elif not rows:
                reason = (
                    f"{(other if ours else baseline).name} has no figure above idle. Measure it with idle_s above 0."
                )
                rows.append(_row(other, task, figure, None, None, Difference(NOT_COMPARABLE, reason=reason)))
    return rows


def _row(
    side: Side, task: str | None, figure: Figure, baseline_mj: float | None, run_mj: float | None, found: Difference
) -> dict[str, Any]:
    return {
        "run": side.name,
        "task": task,
        "figure": figure.key,
        "baseline_mj": baseline_mj,
        "run_mj": run_mj,
    } | asdict(found)


def _obstacle(baseline: Side, other: Side, common: Sequence[str]) -> str | None:
    for side in (baseline, other):
        if spoiled := spoiling(side.flags):
            return f"{side.name} is flagged {', '.join(spoiled)}, which spoils its figures. {side.flags[spoiled[0]]}"
        if "none" in side.sources:
            return f"{side.name} ran with no energy sensor. Measure it on a GPU that has one."
    sources = baseline.sources | other.sources
    if "simulated" in sources and len(sources) > 1:
        simulated = baseline if "simulated" in baseline.sources else other
        return f"{simulated.name} has simulated figures, which say nothing about measured ones."
    if "gpu" in baseline.kinds ^ other.kinds:
        return "One measured a GPU and the other a CPU. Measure the same kind of device in both."
    if not common:
        return (
            f"They have no task in common: {baseline.name} has {_some(baseline.tasks)}, and {other.name} has "
            f"{_some(other.tasks)}. Give the same work the same name."
        )
    return None


def _unshared(baseline: Side, other: Side) -> float:
    shared = sum(min(share, baseline.sensors.get(sensor, 0)) for sensor, share in other.sensors.items())
    return round(1 - shared, 9)


def _described(side: Side) -> dict[str, Any]:
    return {
        "name": side.name,
        "repeats": len(side.runs),
        "run_ids": [run.run_id for run in side.runs if run.run_id],
        "source": ",".join(sorted(side.sources)),
        "quality": ",".join(sorted(side.flags)) or "ok",
    }


def _left_out(side: Side) -> list[str]:
    return [
        f"Left out of {side.name}: {run.name}, which is flagged {', '.join(spoiling(run.record['flags']))}."
        for run in side.left_out
    ]


def _some(tasks: Sequence[str]) -> str:
    return ", ".join(map(repr, tasks[:3])) + (" and more" if len(tasks) > 3 else "") or "none"
