"""Divides each moment among the calls in flight.

The innermost calls get equal parts, and a call that encloses some has theirs. So nesting divides nothing. If
`request` encloses two calls of `decode` while `save` runs beside it, there are three innermost calls: `save` and each
`decode` get a third, and `request` gets two thirds, none of which is its own.
"""

from __future__ import annotations

import numpy as np

from energy_tracking.analysis.data import OUTERMOST, Floats, Indices, Mask
from energy_tracking.analysis.states import Pieces, by_task

ROUNDING = 1e-9


class Sharing:
    """The calls in flight during one window. Arrays by time run from each knot, where a span has an edge, to the next.

    What is shared is given as running integrals at the knots, one to a row.
    """

    def __init__(self, pieces: Pieces, start_s: float, end_s: float) -> None:
        spans = pieces.spans
        self._task, self._outer, self._end_s = pieces.task, spans["outer"], spans["end_s"]
        edges_s = np.r_[spans["start_s"], spans["end_s"], start_s, end_s].clip(start_s, end_s)
        self.knot_s, knots = np.unique(edges_s, return_inverse=True)
        self._first, self._last = knots[:-2].reshape(2, -1)
        self._innermost = self._running(self._outer >= OUTERMOST)
        for outer in np.unique(self._outer[self._outer > OUTERMOST]):
            self._innermost -= np.minimum(self._running(self._task == outer), self._running(self._outer == outer))
        self._in_gap = self._running(np.ones(len(spans), bool)) == 0
        self.is_concurrent = bool((self._innermost > 1).any())
        if not self.is_concurrent:
            # Time then tells best, as a Trainer's loop ends and begins again inside a block around its epoch.
            self._outer = _enclosing_tasks(pieces)
        self._is_plain = not self.is_concurrent and bool((pieces.start_s == spans["start_s"]).all())

    @property
    def parents(self) -> Indices:
        """The task of the span around each, or OUTERMOST."""
        return np.asarray(np.nan_to_num(self._outer, nan=OUTERMOST), np.intp)

    def whole(self, integrals: Floats) -> Floats:
        """Give each span all that there was while it ran."""
        return integrals[..., self._last] - integrals[..., self._first]

    def in_next_gap(self, integrals: Floats, longest_s: float) -> Floats:
        """Give each span what there was in the gap after it, if that gap is short and ends within the window."""
        is_short = self._in_gap & (np.diff(self.knot_s) < longest_s)
        is_short[[0, -1]] = False
        return np.append(np.diff(integrals) * is_short, 0)[self._last]

    def by_span(self, integrals: Floats) -> Floats:
        """Give each span its share."""
        shares = self.whole(integrals)
        for task, rows in () if self._is_plain else by_task(self._task).items():
            calls = self._running(self._task == task).clip(1)
            shares[:, rows] = self._weighted(integrals, self._part(self._under(task)) / calls, rows)
        return shares

    def beside_s(self) -> Floats:
        """Give each span the time in which its task had to share with another."""
        seconds = np.zeros(len(self._task))
        for task, rows in by_task(self._task).items() if self.is_concurrent else ():
            is_shared = self._part(self._under(task)) < 1 - ROUNDING
            seconds[rows] = self._weighted(self.knot_s, is_shared.astype(float), rows)
        return seconds

    def own(self, integral: Floats, run: Indices) -> Floats:
        """Give each span its share without that of the spans of its run inside it. `run` has each span's."""
        if self._is_plain and not (self._outer > OUTERMOST).any():
            return self.whole(integral)
        shares = np.empty(len(run))
        for task, rows in by_task(self._task).items():
            same_run = tuple(np.unique(self._task[run == run[rows][0]]).tolist())
            weight = self._under(task, same_run) / self._innermost.clip(1) / self._running(self._task == task).clip(1)
            shares[rows] = self._weighted(integral, weight, rows)
        return shares

    def by_run(self, integrals: Floats, run: Indices, last_run: int | None) -> dict[int, Floats]:
        """Give each run's share, as running integrals. `run` has each span's.

        A gap goes to the run whose call ended last, which was `last_run` before any of these spans.
        """
        in_order = np.argsort(self._end_s, kind="stable")
        ended = np.searchsorted(self._end_s[in_order], self.knot_s[:-1], side="right")
        gap_run = np.r_[-1 if last_run is None else last_run, run[in_order]][ended]
        runs = {*run.tolist(), *gap_run[self._in_gap].tolist()} - {-1}
        shares = {}
        for each in runs:
            weight = (self._running(run == each) > 0).astype(float)
            if self.is_concurrent and len(runs) > 1:
                weight *= self._part(self._under_run(run == each))
            shares[each] = _accumulated(integrals, weight + (self._in_gap & (gap_run == each)))
        return shares

    def _weighted(self, integrals: Floats, weight: Floats, rows: slice) -> Floats:
        """Give those spans what there was while they ran, with each moment counted by its weight."""
        weighted = _accumulated(integrals, weight)
        return weighted[..., self._last[rows]] - weighted[..., self._first[rows]]

    def _part(self, calls: Floats) -> Floats:
        """Return the part of each moment that falls to so many of the innermost calls."""
        return np.where(self._innermost > 1, calls / self._innermost.clip(1), 1).clip(max=1)

    def _running(self, chosen: Mask) -> Floats:
        begun, ended = (np.bincount(each[chosen], minlength=len(self.knot_s)) for each in (self._first, self._last))
        return np.cumsum(begun - ended, dtype=float)[:-1]

    def _under(self, task: int, left_out: tuple[int, ...] = ()) -> Floats:
        """Count the innermost calls that are the task's own, or inside its calls and of no task that is left out."""
        calls, inside = self._running(self._task == task), self._outer == task
        under = (calls - self._running(inside)).clip(0)
        for inner in set(self._task[inside].tolist()) - {task, *left_out}:
            its_own = self._task == inner
            part = self._running(its_own & inside) / self._running(its_own & (self._outer != inner)).clip(1)
            under += (calls > 0) * part * self._under(inner, (*left_out, task))
        return under

    def _under_run(self, in_run: Mask) -> Floats:
        """Count the innermost calls that are a run's own, or inside its calls."""
        tasks = np.unique(self._task[in_run])
        outermost = ~np.isin(self._outer, tasks)
        under = np.zeros(len(self.knot_s) - 1)
        for task in tasks.tolist():
            its_own = self._task == task
            part = self._running(its_own & outermost) / self._running(its_own & (self._outer != task)).clip(1)
            under += part * self._under(task)
        return under


def _enclosing_tasks(pieces: Pieces) -> Floats:
    """Give the task of the latest earlier span that still runs at each span's middle, or OUTERMOST."""
    spans = pieces.spans
    rows = np.lexsort((spans["host_start_s"], -spans["end_s"], spans["start_s"]))
    end_s, middle_s = spans["end_s"][rows], (spans["start_s"] + spans["end_s"])[rows] / 2
    outer = np.arange(len(rows)) - 1
    while (over := (outer != OUTERMOST) & (end_s[outer] <= middle_s) & np.isfinite(end_s[outer])).any():
        outer[over] = outer[outer[over]]
    tasks = np.empty(len(rows))
    tasks[rows] = np.r_[pieces.task[rows], OUTERMOST][outer]
    return tasks


def _accumulated(integrals: Floats, weight: Floats) -> Floats:
    return np.cumsum(np.diff(integrals, prepend=integrals[..., :1]) * np.r_[0, weight], axis=-1)
