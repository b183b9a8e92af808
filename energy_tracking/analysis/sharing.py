"""Divides each moment among the calls in flight.

The innermost calls get equal parts, and a call that encloses some has theirs. So nesting divides nothing.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from energy_tracking.analysis.data import OUTERMOST, Floats, Mask
from energy_tracking.analysis.states import Pieces, by_task


class Sharing:
    """Of one block. Its arrays by time run from each knot, where a span begins or ends, to the next."""

    def __init__(self, pieces: Pieces, start_s: float, end_s: float) -> None:
        spans = pieces.spans
        self._task, self._outer = pieces.task, spans["outer"]
        self._knot_s, knots = np.unique(
            np.r_[spans["start_s"], spans["end_s"]].clip(start_s, end_s), return_inverse=True
        )
        self._first, self._last = knots.reshape(2, -1)
        self._innermost = self._running(self._outer >= OUTERMOST)  # none, in a trace from before `outer`
        for outer in np.unique(self._outer[self._outer > OUTERMOST]):
            self._innermost -= np.minimum(self._running(self._task == outer), self._running(self._outer == outer))
        self.is_concurrent = bool((self._innermost > 1).any())
        self._is_plain = not self.is_concurrent and bool((pieces.start_s == spans["start_s"]).all())

    def of(self, integral: Callable[[Floats], Floats]) -> Floats:
        """Each span's share of whatever has that running integral."""
        at_knots = integral(self._knot_s)
        shares = at_knots[self._last] - at_knots[self._first]
        for task, rows in () if self._is_plain else by_task(self._task).items():
            weight = np.where(self._innermost > 1, self._under(task) / self._innermost.clip(1), 1)
            each = np.r_[0, np.cumsum(np.diff(at_knots) * weight / self._running(self._task == task).clip(1))]
            shares[rows] = each[self._last[rows]] - each[self._first[rows]]
        return shares

    def _running(self, chosen: Mask) -> Floats:
        begun, ended = (np.bincount(each[chosen], minlength=len(self._knot_s)) for each in (self._first, self._last))
        return np.cumsum(begun - ended, dtype=float)[:-1]

    def _under(self, task: int, above: tuple[int, ...] = ()) -> Floats:
        """How many innermost calls are the task's own, or inside its calls."""
        calls, inside = self._running(self._task == task), self._outer == task
        under = (calls - self._running(inside)).clip(0)
        for inner in set(self._task[inside].tolist()) - {task, *above}:
            its_own = self._task == inner
            part = self._running(its_own & inside) / self._running(its_own & (self._outer != inner)).clip(1)
            under += (calls > 0) * part * self._under(inner, (*above, task))
        return under
