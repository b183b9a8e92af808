"""A comparison as plain data: each side against the first."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import asdict
from typing import Any

from energy_tracking.analysis.flags import spoiling
from energy_tracking.record.table import plural
from energy_tracking.tools.comparison import text
from energy_tracking.tools.comparison.difference import NOT_COMPARABLE, Difference, difference, warmth_w
from energy_tracking.tools.comparison.headline import Basis, Work, contributions
from energy_tracking.tools.comparison.likeness import Likeness, power_limits
from energy_tracking.tools.comparison.side import FIGURES, RUN, SAMPLE, TASK, Figure, Side, mean

FORMAT_VERSION = 1


class Comparison(dict[str, Any]):
    """Differences, margins and verdicts. It prints as tables, and passes `json.dumps`."""

    def __repr__(self) -> str:
        return "\n\n".join(table.text() for table in text.tables(self))

    def _repr_html_(self) -> str:
        return "".join(table.html() for table in text.tables(self))


def compared(
    sides: Sequence[Side], notes: Sequence[str] = (), per: str | None = None, above_idle: bool = False
) -> Comparison:
    """`per` and `above_idle` choose the headline's figure, which by default follows from the work."""
    baseline, *others = sides
    likeness = Likeness(baseline)
    rows = [_rows(baseline, other) for other in others]
    headlines = {other.name: _headline(baseline, other, per, above_idle) for other in others}
    against_pct = {name: each["difference_pct"] for name, each in headlines.items() if each["run_mj"] is not None}
    against_pct = {baseline.name: 0.0} | against_pct if against_pct else {}
    return Comparison(
        format_version=FORMAT_VERSION,
        simulated="simulated" in baseline.sources,
        ranking=sorted(against_pct, key=against_pct.__getitem__),
        baseline=_described(baseline),
        runs=[
            _described(other, headlines[other.name]["run_task"])
            | {
                "headline": headlines[other.name],
                "summary": text.summary(other.name, headlines[other.name], baseline.name),
                "winners": text.winners(its_rows, baseline.name),
                "different_sensors": _unshared(baseline, other) > 0,
                "different_batches": _batches_differ(baseline, other, its_rows[0]["task"]),
                "work": likeness.work(other, its_rows[0]["task"]),
                "machine": likeness.machine(other),
                "software": likeness.software(other),
            }
            for other, its_rows in zip(others, rows, strict=True)
        ],
        comparisons=[its_rows[0] for its_rows in rows] + [row for its_rows in rows for row in its_rows[1:]],
        notes=[*notes, *(note for side in sides for note in _left_out(side))],
    )


def _headline(baseline: Side, other: Side, per: str | None, above_idle: bool) -> dict[str, Any]:
    headline: dict[str, Any] = dict.fromkeys(("task", "run_task", "unit", "baseline_mj", "run_mj"))
    headline |= {"per": per or RUN, "above_idle": above_idle, "same_work": False, "tasks": [], "notes": []}
    if obstacle := _obstacle(baseline, other):
        return headline | asdict(Difference(NOT_COMPARABLE, reason=obstacle))
    basis = Basis.of(baseline, other)
    timed = any(record.get("timed_repeats") for record in baseline.records + other.records)  # a result of `measure`
    figure = Figure(per or (TASK if timed else basis.per), above_idle)
    headline |= {"per": figure.per, "task": basis.ours.task, "run_task": basis.theirs.task, "unit": _unit(basis)}
    ours, theirs = baseline.estimate(basis.ours.task, figure), other.estimate(basis.theirs.task, figure)
    if not basis.counts_agree and set(baseline.tasks).isdisjoint(other.tasks):
        found = Difference(NOT_COMPARABLE, reason=_none_in_common(baseline, other))
    elif figure.per == SAMPLE and len(basis.units) > 1:
        found = Difference(NOT_COMPARABLE, reason=f"{_mixed_units(basis)} Count the same thing in both.")
    elif not (ours and theirs):
        found = Difference(NOT_COMPARABLE, reason=_lacking(other if ours else baseline, figure))
    else:
        found = difference(ours, theirs, _unshared(baseline, other), warmth_w(baseline, other))
    if ours and theirs and found.difference_pct is not None:
        same_work = basis.counts_agree or figure.per == SAMPLE or (figure.per == TASK and timed)
        headline |= {
            "baseline_mj": ours.mean_mj,
            "run_mj": theirs.mean_mj,
            "same_work": same_work and not (figure.per == TASK and basis.batches_differ),
            "tasks": contributions(baseline, other, above_idle),
            "notes": [*_doubts(basis), *power_limits(baseline, other)],
        }
    return headline | asdict(found)


def _rows(baseline: Side, other: Side) -> list[dict[str, Any]]:
    """There is always a first: the main task's idle-adjusted energy per task."""
    their_tasks = set(other.tasks)
    common = [task for task in baseline.tasks if task in their_tasks]
    if obstacle := _obstacle(baseline, other) or (None if common else _none_in_common(baseline, other)):
        task = next(iter(common or baseline.tasks), None)
        return [_row(other, task, FIGURES[0], None, None, Difference(NOT_COMPARABLE, reason=obstacle))]
    rows, unshared, warmer_w = [], _unshared(baseline, other), warmth_w(baseline, other)
    for task in common:
        basis = Basis(Work.of(baseline, task), Work.of(other, task))
        for figure in FIGURES:
            ours, theirs = baseline.estimate(task, figure), other.estimate(task, figure)
            if ours and theirs and figure.per == SAMPLE and len(basis.units) > 1:
                rows.append(
                    _row(other, task, figure, None, None, Difference(NOT_COMPARABLE, reason=_mixed_units(basis)))
                )
            elif ours and theirs:
                found = difference(ours, theirs, unshared, warmer_w)
                rows.append(_row(other, task, figure, ours.mean_mj, theirs.mean_mj, found) | {"unit": _unit(basis)})
            elif not rows:
                reason = _lacking(other if ours else baseline, figure)
                rows.append(_row(other, task, figure, None, None, Difference(NOT_COMPARABLE, reason=reason)))
    return rows


def _row(
    side: Side, task: str | None, figure: Figure, baseline_mj: float | None, run_mj: float | None, found: Difference
) -> dict[str, Any]:
    return {
        "run": side.name,
        "task": task,
        "figure": figure.key,
        "unit": None,
        "baseline_mj": baseline_mj,
        "run_mj": run_mj,
    } | asdict(found)


def _obstacle(baseline: Side, other: Side) -> str | None:
    for side in (baseline, other):
        if spoiled := spoiling(side.flags):
            return f"{side.name} is flagged {', '.join(spoiled)}, which spoils its figures. {side.flags[spoiled[0]]}"
        if "none" in side.sources:
            return f"{side.name} ran with no energy sensor. Measure it on a GPU that has one."
        if not side.tasks:
            return f"{side.name} has no task. Give a run in which one has ended."
    sources = baseline.sources | other.sources
    if "simulated" in sources and len(sources) > 1:
        simulated = baseline if "simulated" in baseline.sources else other
        return f"{simulated.name} has simulated figures, which say nothing about measured ones."
    if "gpu" in baseline.kinds ^ other.kinds:
        return "One measured a GPU and the other a CPU. Measure the same kind of device in both."
    return None


def _none_in_common(baseline: Side, other: Side) -> str:
    return (
        f"They have no task in common: {baseline.name} has {_some(baseline.tasks)}, and {other.name} has "
        f"{_some(other.tasks)}. Give the same work the same name."
    )


def _lacking(side: Side, figure: Figure) -> str:
    if figure.per == SAMPLE and not Work.of(side, side.work_task).has_samples:
        return f"{side.name} has no count of samples. Track it with samples=."
    if figure.per == RUN and any(record.get("timed_repeats") for record in side.records):
        return f"{side.name} is a result of measure(), which has no total. Compare it per task."
    if figure.adjusted:
        return f"{side.name} has no figure above idle. Measure it with idle_s above 0."
    return f"{side.name} has no energy figure. See its flags."


def _unit(basis: Basis) -> str | None:
    return min(basis.units) if len(basis.units) == 1 else None


def _mixed_units(basis: Basis) -> str:
    return f"Their samples are in different units, {' and '.join(sorted(basis.units))}, and are not compared."


def _doubts(basis: Basis) -> Iterator[str]:
    if basis.ours.task != basis.theirs.task:
        yield f"{basis.theirs.task!r} is taken to be {basis.ours.task!r} under another name."
    if len(basis.units) > 1:
        yield _mixed_units(basis)
    elif basis.has_samples and (unit := _unit(basis)) and not (basis.ours.units and basis.theirs.units):
        yield f"One names no unit for its samples, which are taken to be {plural(unit)} too."


def _batches_differ(baseline: Side, other: Side, task: str | None) -> bool:
    return task is not None and Basis(Work.of(baseline, task), Work.of(other, task)).batches_differ


def _unshared(baseline: Side, other: Side) -> float:
    shared = sum(min(share, baseline.sensors.get(sensor, 0)) for sensor, share in other.sensors.items())
    return round(1 - shared, 9)


def _described(side: Side, task: str | None = None) -> dict[str, Any]:
    work = Work.of(side, task or (side.work_task if side.tasks else ""))
    return {
        "name": side.name,
        "repeats": len(side.runs),
        "run_ids": [run.run_id for run in side.runs if run.run_id],
        "source": ",".join(sorted(side.sources)),
        "quality": ",".join(sorted(side.flags)) or "ok",
        "total_j": mean(record["total_j"] for record in side.records),
        "duration_s": mean(record.get("duration_s") for record in side.records),
        "task": work.task or None,
        **{count: mean(figures[count] for figures in work.figures) for count in ("invocations", "samples")},
        "unit": ",".join(sorted(work.units)) or None,
    }


def _left_out(side: Side) -> list[str]:
    return [
        f"Left out of {side.name}: {run.name}, which is flagged {', '.join(spoiling(run.record['flags']))}."
        for run in side.left_out
    ]


def _some(tasks: Sequence[str]) -> str:
    return ", ".join(map(repr, tasks[:3])) + (" and more" if len(tasks) > 3 else "") or "none"
