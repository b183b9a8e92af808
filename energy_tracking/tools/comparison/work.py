"""How much work each side did, and how two sides' counts can be held against each other."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from energy_tracking.record.main_task import Tasks, candidates, enclosing
from energy_tracking.record.merge import MINOR_SHARE
from energy_tracking.record.names import is_evaluation, is_step, is_training
from energy_tracking.tools.comparison.side import Side, mean

SAME_COUNT = 0.001  # counts within this share of each other agree
SAME_BATCH = 0.01  # a short last batch moves the mean a little
SAME_PROPORTION = 0.05  # a task that runs at every so many steps keeps pace with them only roughly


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

    def mean_of(self, name: str) -> float | None:
        """Give the mean of its `samples` or its `invocations`."""
        return mean(figures[name] for figures in self.figures)


class Basis(NamedTuple):
    """How two sides' work can be held against each other."""

    ours: Work
    theirs: Work

    @classmethod
    def of(cls, baseline: Side, other: Side, task: str) -> Basis:
        """Pair the baseline's task with the other side's. A main task that the other lacks may have been renamed."""
        theirs, ours = other.work_task, Work.of(baseline, task)
        if task == baseline.work_task and task not in other.tasks and theirs not in baseline.tasks:
            renamed = cls(ours, Work.of(other, theirs))
            both_train = is_training(task) and is_training(theirs)
            if both_train or (renamed.counts_agree and is_evaluation(task) == is_evaluation(theirs)):
                return renamed
        return cls(ours, Work.of(other, task))

    @property
    def unit(self) -> str | None:
        """What the samples are. It is None if that is not said, or if the sides disagree."""
        return min(self.units) if len(self.units) == 1 else None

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
        return self.has_samples and batches_differ(self)

    @property
    def ratio(self) -> float:
        """How many samples, or with no samples calls, the other side did for each of the baseline's."""
        count = "samples" if self.has_samples else "invocations"
        return (self.theirs.mean_of(count) or 0) / (self.ours.mean_of(count) or 1)


def rival(baseline: Side, other: Side, basis: Basis) -> str | None:
    """Name a task that might as well be the one that trains, and whose count changed in another proportion."""
    tasks, main = baseline.records[0]["tasks"], basis.ours.task
    if not basis.has_samples or main not in tasks:
        return None
    for name in candidates(tasks):
        its = Basis(Work.of(baseline, name), Work.of(other, name))
        is_apart = name not in enclosing(tasks, main) and main not in enclosing(tasks, name)
        keeps_pace = its.counts_agree == basis.counts_agree and _agree([its.ratio, basis.ratio], SAME_PROPORTION)
        if is_apart and _is_as_likely(tasks, name, main) and not keeps_pace:
            return name
    return None


def _is_as_likely(tasks: Tasks, name: str, main: str) -> bool:
    """Say whether a task has as good a claim to count the work as the main one. A small chore has none."""
    figures = tasks[name]
    if is_step(main):
        return is_step(name) and bool(figures["samples"])
    is_large = (figures["energy_j"] or 0) >= MINOR_SHARE * (tasks[main]["energy_j"] or 0)
    return figures["invocations"] > 1 and (bool(figures["samples"]) or is_large)


def batches_differ(works: Iterable[Work]) -> bool:
    """Say whether the samples show that a step is not the same thing in all of those."""
    counted = [each for work in works for each in work.figures if each["samples"] and each["invocations"]]
    return not _agree((each["samples"] / each["invocations"] for each in counted), SAME_BATCH)


def _agree(values: Iterable[float], share: float) -> bool:
    listed = list(values)
    return math.isclose(min(listed, default=0), max(listed, default=0), rel_tol=share)
