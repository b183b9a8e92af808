"""What each call cost as a whole, though it ran through several blocks."""

from __future__ import annotations

from collections.abc import Container
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from energy_tracking.analysis.curve import Curve
from energy_tracking.analysis.data import Floats, Rows

SpanKey: TypeAlias = tuple[float, float]  # its task and its start

MAX_MISSED = 0.05  # of a task's time. So much goes wholly into its margin, and more spoils its figure
BUSY_S, MEASURED_S, ENERGY_J, ERROR_J = range(4)  # the columns of a span's cost


@dataclass(frozen=True)
class Finished:
    """The spans that ended in one block."""

    spans: Rows
    costs: Floats
    curve: Curve | None  # None where the sensor gave nothing
    start_s: float  # these two are of the time that the curve covers
    end_s: float


class Carry:
    """What the spans that outlast a block have cost so far."""

    def __init__(self) -> None:
        self._costs: dict[SpanKey, Floats] = {}

    def add(self, spans: Rows, costs: Floats, start_s: float, end_s: float, paused: Container[SpanKey]) -> None:
        """Adds the earlier blocks' to this one's `costs`."""
        for row in np.flatnonzero((spans["start_s"] < start_s) & (spans["end_s"] > start_s)):
            costs[row] += self._costs.get(_key(spans[row]), 0)
        going_on = (spans["start_s"] < end_s) & (spans["end_s"] > end_s)
        self._costs = {key: cost for key, cost in self._costs.items() if key in paused}
        for row in np.flatnonzero((spans["end_s"] > start_s) & (going_on | (spans["invocations"] == 0) & bool(paused))):
            if going_on[row] or _key(spans[row]) in paused:
                self._costs[_key(spans[row])] = costs[row]

    def by_task(self) -> dict[int, tuple[float, float]]:
        """The seconds and the joules."""
        sums: dict[int, Floats] = {}
        for (task, _), cost in self._costs.items():
            sums[int(task)] = sums.get(int(task), 0) + cost
        return {task: (float(cost[BUSY_S]), whole_j(cost, 1) or 0.0) for task, cost in sums.items()}


def whole_j(cost: Floats, max_missed: float = MAX_MISSED) -> float | None:
    """What the sensor missed is taken at the same power. None if that is too much."""
    busy_s, measured_s, energy_j, _ = cost.tolist()
    if measured_s <= (1 - max_missed) * busy_s:
        return None if busy_s else 0.0
    return float(energy_j * busy_s / measured_s)


def _key(span: np.void) -> SpanKey:
    return float(span["task"]), float(span["start_s"])
