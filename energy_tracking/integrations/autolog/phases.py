"""The phases of a plain loop's steps, under `breakdown=True`."""

from __future__ import annotations

from dataclasses import replace

from energy_tracking.integrations.breakdown import PHASES, Breakdown
from energy_tracking.recorder.calls import Call, CallFactory
from energy_tracking.runs.session import Session
from energy_tracking.runs.task import Task


class Phases:
    """Runs a breakdown from the end of one step, until the loop turns to something other than training."""

    def __init__(self, current: Session, train: Task | None) -> None:
        """With no task, it does nothing."""
        self._session = current
        self._tasks = {phase: replace(train, name=f"{train.name}.{phase}") for phase in PHASES} if train else {}
        self._factories: dict[str, CallFactory] = {}
        self._outer: Call | None = None
        self._breakdown: Breakdown | None = None

    def follow(self, outer: Call) -> None:
        """Put later phases inside that call."""
        self._outer = outer
        for phase, task in self._tasks.items():
            if phase not in self._factories and (factory := self._session.prepare(task)):
                self._factories[phase] = factory

    def end_step(self, has_loader: bool) -> None:
        if self._breakdown:
            self._breakdown.end_batch()
        elif self._outer and len(self._factories) == len(PHASES):
            self._start(self._outer)
        if not has_loader:  # nothing else shows where the forward pass begins
            self.enter("forward")

    def enter(self, phase: str) -> None:
        if self._breakdown:
            self._breakdown.enter(phase)

    def stop(self) -> None:
        if self._breakdown:
            self._breakdown.cancel()
        self._breakdown = None

    def _start(self, outer: Call) -> None:
        give_way, outer.give_way = outer.give_way, None  # it would do so for this call too
        try:
            if call := self._session.start_call(self._tasks[PHASES[0]]):
                call.give_way = give_way
                self._breakdown = Breakdown(call, self._factories)
        finally:
            outer.give_way = give_way
