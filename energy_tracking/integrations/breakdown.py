"""The phases of a training step, as a chain of tasks that runs inside `train`."""

from __future__ import annotations

import math
from collections.abc import Mapping

from energy_tracking.recorder.calls import Call, Probe
from energy_tracking.recorder.timeline import NOTHING

PHASES = ("data", "forward", "backward", "optimizer")


class Breakdown:
    """Each phase is one invocation a batch, however often it is entered, so that the phases add up to the step."""

    def __init__(self, call: Call, probes: Mapping[str, Probe]) -> None:
        """`call` is of the first phase."""
        self._call, self._probes = call, probes
        self._phase = PHASES[0]
        self._counted: set[str] = set()

    def enter(self, phase: str) -> None:
        tally = NOTHING if self._phase in self._counted else (1, math.nan, math.nan, math.nan)
        self._counted.add(self._phase)
        self._call.hand_over(tally, self._probes[phase])
        self._phase = phase

    def end_batch(self) -> None:
        self.enter(PHASES[0])
        self._counted.clear()

    def cancel(self) -> None:
        self._call.cancel()
