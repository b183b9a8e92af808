"""Which task runs inside which, and how much each one's energy scatters from one stretch of a run to the next."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from energy_tracking.analysis.curve import Curve
from energy_tracking.analysis.data import OUTERMOST, Floats, Indices
from energy_tracking.analysis.states import Pieces

MAX_STRETCHES = 64  # then neighbours are joined, so a long run has from half as many to this


@dataclass(frozen=True)
class Usage:
    """One task's."""

    inside: dict[str, float] = field(default_factory=dict)  # the share of its energy that each task directly encloses
    scatter_j: float = 0.0  # the standard deviation of its energy, gaps included, if the same work were run again


class UsageSums:
    """One device's, block by block."""

    def __init__(self) -> None:
        self._inside_j: defaultdict[int, defaultdict[int, float]] = defaultdict(lambda: defaultdict(float))
        self._stretches: defaultdict[int, _Stretches] = defaultdict(_Stretches)
        self._unclaimed_j = 0.0  # since a span last began or ended

    def add(
        self, curve: Curve, pieces: Pieces, start_s: float, end_s: float, energy_j: Floats, concurrent: bool
    ) -> None:
        """`pieces` are clipped to that time, and `energy_j` is each one's share."""
        self._add_nesting(pieces, energy_j, concurrent)
        # Each joule goes to the task whose span next begins or ends, so a stall counts wherever it falls.
        time_s = np.r_[pieces.spans["start_s"], pieces.spans["end_s"]]
        edges = np.flatnonzero((time_s > start_s) & (time_s <= end_s))
        edges = edges[np.argsort(time_s[edges], kind="stable")]
        tasks = np.tile(pieces.task, 2)[edges]
        calls = np.r_[np.zeros(len(pieces.task)), pieces.spans["invocations"]][edges]
        energy_j = np.diff(curve.energy_j(np.r_[start_s, time_s[edges], end_s]))
        energy_j[0] += self._unclaimed_j
        self._unclaimed_j = float(energy_j[-1])
        for task in np.unique(tasks).tolist():
            self._stretches[task].add(calls[tasks == task], energy_j[:-1][tasks == task])

    def by_name(self, names: Sequence[str]) -> dict[str, Usage]:
        usage = {}
        for task, inside_j in self._inside_j.items():
            whole_j = sum(inside_j.values())
            shares = {names[outer]: j / whole_j for outer, j in inside_j.items() if outer != OUTERMOST and j > 0}
            usage[names[task]] = Usage(shares, self._stretches[task].scatter_j)
        return usage

    def _add_nesting(self, pieces: Pieces, energy_j: Floats, concurrent: bool) -> None:
        spans = pieces.spans
        rows = np.lexsort((spans["host_start_s"], -spans["end_s"], spans["start_s"]))
        rows = rows[energy_j[rows] > 0]
        tasks, outer = pieces.task[rows], spans["outer"][rows].astype(np.intp) if concurrent else None
        if outer is None:  # time tells best, as a Trainer's loop ends and begins again inside a block around its epoch
            outer = np.r_[tasks, OUTERMOST][_enclosing(pieces.start_s[rows], pieces.end_s[rows])]
        pairs, pair = np.unique(np.c_[tasks, outer], axis=0, return_inverse=True)
        sums_j = np.bincount(pair.ravel(), energy_j[rows])
        for (task, outer_task), sum_j in zip(pairs.tolist(), sums_j.tolist(), strict=True):
            self._inside_j[task][outer_task] += sum_j


def _enclosing(start_s: Floats, end_s: Floats) -> Indices:
    """For spans in the order of their starts, the latest earlier one that still runs at each one's middle."""
    middle_s, outer = (start_s + end_s) / 2, np.arange(len(start_s)) - 1
    while (over := (outer != OUTERMOST) & (end_s[outer] < middle_s)).any():
        outer[over] = outer[outer[over]]
    return outer


class _Stretches:
    """A task's energy in stretches of equally many calls. The first call, which holds any start-up, is in none."""

    def __init__(self) -> None:
        self._size = 1
        self._marks: list[tuple[float, float]] = []  # the calls and joules so far, as each stretch began
        self._ended = (0.0, 0.0)  # likewise, as the latest call ended
        self._energy_j = 0.0

    def add(self, calls: Floats, energy_j: Floats) -> None:
        so_far = np.c_[self._ended[0] + np.cumsum(calls), self._energy_j + np.cumsum(energy_j)]
        self._energy_j = float(so_far[-1, 1])
        if not len(ended := so_far[calls > 0]):
            return
        self._ended = tuple(ended[-1].tolist())
        while self._ended[0] > MAX_STRETCHES * self._size:
            self._size, self._marks = 2 * self._size, self._marks[::2]
        due = np.arange(1 + self._size * len(self._marks), self._ended[0] + 1, self._size)
        self._marks += map(tuple, ended[np.searchsorted(ended[:, 0], due)].tolist())

    @property
    def scatter_j(self) -> float:
        # The last stretch takes in the calls that are left over. A packed span may have made several marks.
        calls, energy_j = np.diff(np.unique([*self._marks[:-1], self._ended], axis=0), axis=0).T
        if len(calls) < 2:
            return 0.0
        # From the differences between neighbours, so that a board's steady warming does not count.
        return float(calls.sum() * math.sqrt(np.mean(np.diff(energy_j / calls) ** 2) / 2 / len(calls)))
