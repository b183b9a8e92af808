"""The figure that decides between two sides: their energy for the same work."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from energy_tracking.tools.comparison.side import RUN, SAMPLE, TASK, Side

SAME_COUNT = 0.001  # counts within this share of each other agree
SAME_BATCH = 0.01  # a short last batch moves the mean a little


class Work(NamedTuple):
    """What one side's repeats did in the task that measures their work."""

    task: str
    figures: list[Mapping[str, Any]]

    @classmethod
    def of(cls, side: Side, task: str) -> Work:
        return cls(task, [record["tasks"][task] for record in side.records if task in record["tasks"]])

    @property
    def has_samples(self) -> bool:
        return bool(self.figures) and all(figures["samples"] for figures in self.figures)

    @property
    def units(self) -> set[str]:
        return {figures["unit"] for figures in self.figures if figures.get("unit")}


class Basis(NamedTuple):
    """How two sides' work can be held against each other."""

    ours: Work
    theirs: Work

    @classmethod
    def of(cls, baseline: Side, other: Side) -> Basis:
        """A main task that the other side lacks is taken to have been renamed."""
        task = baseline.work_task
        renamed = (name for name in (other.work_task, *other.tasks) if name not in baseline.tasks)
        theirs = task if task in other.tasks else next(renamed, other.work_task)
        return cls(Work.of(baseline, task), Work.of(other, theirs))

    @property
    def units(self) -> set[str]:
        return self.ours.units | self.theirs.units

    @property
    def has_samples(self) -> bool:
        """In one unit. A record that names none matches any."""
        return self.ours.has_samples and self.theirs.has_samples and len(self.units) <= 1

    @property
    def counts_agree(self) -> bool:
        count = "samples" if self.has_samples else "invocations"
        return _agree((each[count] for each in self.ours.figures + self.theirs.figures), SAME_COUNT)

    @property
    def batches_differ(self) -> bool:
        """False where they are not known."""
        figures = self.ours.figures + self.theirs.figures
        sizes = (each["samples"] / each["invocations"] for each in figures if each["invocations"])
        return self.has_samples and not _agree(sizes, SAME_BATCH)

    @property
    def per(self) -> str:
        return RUN if self.counts_agree else SAMPLE if self.has_samples else TASK


def contributions(baseline: Side, other: Side, adjusted: bool) -> list[dict[str, Any]]:
    """Each task's part of the two totals, the largest change first. A task that a side lacks is None there."""
    ours, theirs = baseline.parts_j(adjusted), other.parts_j(adjusted)
    if not (ours and theirs):
        return []
    rows: list[dict[str, Any]] = [
        {
            "task": task,
            "baseline_j": ours.get(task),
            "run_j": theirs.get(task),
            "difference_j": theirs.get(task, 0) - ours.get(task, 0),
        }
        for task in ours | theirs
    ]
    return sorted(rows, key=lambda row: -abs(row["difference_j"]))


def _agree(values: Iterable[float], share: float) -> bool:
    listed = list(values)
    return math.isclose(min(listed, default=0), max(listed, default=0), rel_tol=share)
