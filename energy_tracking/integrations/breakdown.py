"""The phases of a training step, as a chain of tasks that runs inside `train`."""

from __future__ import annotations

from collections.abc import Mapping

from energy_tracking.recorder.calls import Call, CallFactory
from energy_tracking.recorder.timeline import NOTHING, Counts

PHASES = ("data", "forward", "backward", "optimizer")


class Breakdown:
    """A step's phases. Each is one invocation a batch, however often it is entered, so that they add up to the step."""

    def __init__(self, call: Call, factories: Mapping[str, CallFactory]) -> None:
        """`call` is of the first phase."""
        self._call, self._factories = call, factories
        self._phase = PHASES[0]
        self._counted: set[str] = set()

    def enter(self, phase: str) -> None:
        counts = NOTHING if self._phase in self._counted else Counts()
        self._counted.add(self._phase)
        self._call.lap(counts, self._factories[phase])
        self._phase = phase

    def end_batch(self) -> None:
        self.enter(PHASES[0])
        self._counted.clear()

    def cancel(self) -> None:
        self._call.cancel()
