"""Tells which of a run's tasks are chores of its training, which could be done less often."""

from __future__ import annotations

from collections.abc import Mapping

from energy_tracking.record.names import is_checkpoint, is_evaluation, is_step, is_training
from energy_tracking.record.totals import Tasks

EVALUATION, CHECKPOINTS = "evaluation", "checkpoints"
_WORK = "work"  # which the job was run for
_PREDICTING = ("predict", "infer")


def chore_shares(tasks: Tasks, stored_names: Mapping[str, str], chore: str) -> dict[str, float]:
    """Give each task that belongs to the chore, with the share of its own energy that does.

    A task whose name says nothing belongs where it ran. A run that trains nothing has no chores.
    """

    def share_of(name: str, inner: tuple[str, ...]) -> float:
        if kind := _kind(stored_names[name]):
            return float(kind == chore)
        around = tasks[name]["inside"].items()
        return sum(part * share_of(outer, (*inner, name)) for outer, part in around if outer not in inner)

    if not any(is_training(name) or (is_step(name) and not _kind(name)) for name in tasks):
        return {}
    return {name: share for name in tasks if (share := share_of(name, ())) > 0}


def _kind(name: str) -> str | None:
    if name == "test":  # a Trainer call of its own. A function of that name is stored under another
        return _WORK
    if is_evaluation(name):
        return _WORK if any(word in name.lower() for word in _PREDICTING) else EVALUATION
    if is_checkpoint(name):
        return CHECKPOINTS
    return _WORK if is_training(name) else None
