"""Chooses a run's main task: the one that trains, where the names of its tasks show which that is."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any, TypeAlias

from energy_tracking.record.names import CHECKPOINT, INFERENCE, TRAINING, is_step, kind

Tasks: TypeAlias = Mapping[str, Mapping[str, Any]]  # as in a record


def main_task(tasks: Tasks) -> str | None:
    """Choose the task that the headline figures are about, or return None if there are no tasks."""
    leading = candidates(tasks)
    outermost = [name for name in leading if enclosing(tasks, name).isdisjoint(leading)] or leading
    steps = [name for name in outermost if is_step(name) and tasks[name]["samples"]]
    return _largest(tasks, steps or outermost)


def counting_task(tasks: Tasks) -> str | None:
    """Choose the task whose counts measure the run's work: the main one, or a step inside it that counts samples."""
    main = main_task(tasks)
    if main is None or tasks[main]["samples"]:
        return main
    inner = [name for name in candidates(tasks) if main in enclosing(tasks, name) and tasks[name]["samples"]]
    unnamed = [name for name in _unnamed(tasks) if main in enclosing(tasks, name) and tasks[name]["samples"]]
    return _largest(tasks, inner or unnamed) or main


def candidates(tasks: Tasks) -> list[str]:
    """List the tasks that may be the ones that train. In a run that does not train, any but a checkpoint may lead."""
    if "train" in tasks:
        return ["train"]
    named = [name for name in tasks if kind(name) == TRAINING]
    unnamed = _unnamed(tasks)
    if any(kind(name) == INFERENCE for name in tasks):
        # Predicting may be all that the job does, so a task such as `log` must not take its place.
        unnamed = [name for name in unnamed if is_step(name) or tasks[name]["samples"]]
    return named or unnamed or [name for name in tasks if kind(name) != CHECKPOINT] or list(tasks)


def enclosing(tasks: Tasks, name: str) -> set[str]:
    """Give the tasks that this one ran inside, directly or not."""
    found: set[str] = set()
    outer = tasks[name].get("parent")
    while outer is not None and outer in tasks and outer not in found:
        found.add(outer)
        outer = tasks[outer].get("parent")
    return found - {name}


def _unnamed(tasks: Tasks) -> list[str]:
    """List the tasks whose names say nothing, and that are no part of an evaluation or the like."""
    unnamed = [name for name in tasks if kind(name) is None and not _is_route(name)]
    return [name for name in unnamed if all(kind(outer) in (None, TRAINING) for outer in enclosing(tasks, name))]


def _is_route(name: str) -> bool:
    return name.startswith("/")


def _largest(tasks: Tasks, names: Iterable[str]) -> str | None:
    def size(name: str) -> tuple[float, float]:
        figures = tasks[name]
        return figures["energy_j"] or 0, (figures["wall_ms_per_task"] or 0) * figures["invocations"]

    return max(names, key=size, default=None)
