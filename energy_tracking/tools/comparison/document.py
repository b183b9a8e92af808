"""A comparison as plain data: each side against the first."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from energy_tracking.analysis.flags import quality_of
from energy_tracking.tools.comparison import obstacles, text, tokens
from energy_tracking.tools.comparison.difference import NOT_COMPARABLE, Difference, difference, unshared, warmth_w
from energy_tracking.tools.comparison.headline import Measure, headline
from energy_tracking.tools.comparison.likeness import Likeness
from energy_tracking.tools.comparison.quality import Metrics, last_values, trade_off
from energy_tracking.tools.comparison.race import Race
from energy_tracking.tools.comparison.side import FIGURES, SAMPLE, Figure, Side, ending, mean
from energy_tracking.tools.comparison.work import Basis, Work

FORMAT_VERSION = 1


class Comparison(dict[str, Any]):
    """Differences, margins and verdicts. It prints as tables, and is what `compare --json` prints.

    `ranking` has the names of the ranked runs, cheapest first. `baseline` and each of `runs` have a `name`, `repeats`,
    `run_ids`, `source`, `quality`, `ending`, `total_j`, `duration_s`, the last values of their `metrics`, and with
    `until` a `target`: whether it was `reached`, its `energy_j`, `margin_j` and `seconds`, and the `best` value.

    Each of `runs` also has a `summary` in words, and a `headline`, by which it is ranked. `comparisons` has a row for
    every other figure of each `run` and `task`. A headline and a row have `baseline_mj`, `run_mj`, `difference_pct`,
    `margin_pct`, a `reason`, and a `verdict`: "lower", "higher", "cannot_tell", "not_reached" or "not_comparable".

    With `fail_above`, `passed` says whether the check passed, and `failures` and `unjudged` say why not. `notes` names
    the runs that were left out. What does not apply is None.
    """

    prints_details = False

    def __repr__(self) -> str:
        return "\n\n".join(table.text() for table in text.tables(self, self.prints_details))

    def _repr_html_(self) -> str:
        return "".join(table.html() for table in text.tables(self, self.prints_details))


def compared(
    sides: Sequence[Side], left_out: Sequence[str], measure: Measure, metrics: Metrics, race: Race | None
) -> Comparison:
    """Hold each side against the first. `left_out` has a sentence on each run that is in no side."""

    def described(side: Side, task: str) -> dict[str, Any]:
        return _described(side, task) | {"metrics": last_values(side, metrics), "target": race and race.described(side)}

    baseline, *others = sides
    likeness, first = Likeness(baseline), described(baseline, measure.task)
    runs, rows = [], []
    for other in others:
        basis = Basis.of(baseline, other, measure.task)
        rows.append(its_rows := _rows(baseline, other, basis))
        run = described(other, basis.theirs.task if basis.theirs.figures else other.work_task)
        run["headline"] = race.headline(baseline, other) if race else headline(baseline, other, measure)
        summary = text.summary(run, first, str(race.target) if race else None)
        runs.append(
            run
            | {
                "summary": " ".join(filter(None, [summary, trade_off(run, first, metrics)])),
                "winners": text.winners(its_rows, baseline.name),
                "tokens": [] if obstacles.between_measurements(baseline, other) else tokens.token_rows(baseline, other),
                "different_sensors": unshared(baseline, other) > 0,
                "different_batches": basis.batches_differ,
                "work": likeness.work(other, basis),
                "machine": likeness.machine(other),
                "software": likeness.software(other),
            }
        )
    return Comparison(
        format_version=FORMAT_VERSION,
        simulated="simulated" in baseline.sources,
        ranking=race.ranking(sides) if race else _ranking(baseline.name, runs),
        per_is_given=measure.per_is_given,
        until=race and race.target._asdict(),
        metrics={key: {"higher_is_better": direction} for key, direction in metrics.items()},
        baseline=first,
        runs=runs,
        comparisons=[its_rows[0] for its_rows in rows] + [row for its_rows in rows for row in its_rows[1:]],
        notes=[*left_out, *(note for side in sides for note in _left_out(side))],
    )


def _ranking(baseline: str, runs: Sequence[dict[str, Any]]) -> list[str]:
    """List the sides that have the headline's figure, cheapest first."""
    ranked = [run for run in runs if run["headline"]["run_mj"] is not None]
    against_pct = {baseline: 0.0} | {run["name"]: run["headline"]["difference_pct"] for run in ranked}
    return sorted(against_pct, key=against_pct.__getitem__) if ranked else []


def _rows(baseline: Side, other: Side, main: Basis) -> list[dict[str, Any]]:
    """Compare each task's figures. There is always a first row: the main task's idle-adjusted energy per task."""
    if obstacle := obstacles.between(baseline, other, main):
        return [_row(other, main, FIGURES[0], Difference(NOT_COMPARABLE, reason=obstacle))]
    their_tasks = set(other.tasks)
    common = [task for task in baseline.tasks if task in their_tasks and task != main.ours.task]
    rows, unshared_runs, warmer_w = [], unshared(baseline, other), warmth_w(baseline, other)
    for basis in [main, *(Basis(Work.of(baseline, task), Work.of(other, task)) for task in common)]:
        for figure in FIGURES:
            ours, theirs = baseline.estimate(basis.ours.task, figure), other.estimate(basis.theirs.task, figure)
            if ours and theirs and figure.per == SAMPLE and len(basis.units) > 1:
                rows.append(_row(other, basis, figure, Difference(NOT_COMPARABLE, reason=obstacles.mixed_units(basis))))
            elif ours and theirs:
                row = _row(other, basis, figure, difference(ours, theirs, unshared_runs, warmer_w))
                rows.append(row | {"baseline_mj": ours.mean_mj, "run_mj": theirs.mean_mj})
            elif not rows:
                reason = obstacles.lacking(other if ours else baseline, figure)
                rows.append(_row(other, basis, figure, Difference(NOT_COMPARABLE, reason=reason)))
    return rows


def _row(side: Side, basis: Basis, figure: Figure, found: Difference) -> dict[str, Any]:
    return {
        "run": side.name,
        "task": basis.ours.task or None,
        "figure": figure.key,
        "unit": basis.unit,
        "baseline_mj": None,
        "run_mj": None,
    } | asdict(found)


def _described(side: Side, task: str) -> dict[str, Any]:
    work = Work.of(side, task)
    return {
        "name": side.name,
        "repeats": len(side.runs),
        "run_ids": [run.run_id for run in side.runs if run.run_id],
        "source": ",".join(sorted(side.sources)),
        "quality": quality_of(side.flags),
        "ending": ending(side.runs[0]),
        "total_j": mean(record["total_j"] for record in side.records),
        "duration_s": mean(record.get("duration_s") for record in side.records),
        "task": work.task or None,
        "invocations": work.mean_of("invocations"),
        "samples": work.mean_of("samples"),
        "unit": ",".join(sorted(work.units)) or None,
    }


def _left_out(side: Side) -> list[str]:
    return [f"Left out of {side.name}: {run.name}, which {defect}" for run, defect in side.left_out.items()]
