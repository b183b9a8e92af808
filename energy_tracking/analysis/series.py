"""Pools a task's charges into points by step and by epoch."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from energy_tracking.analysis.data import Floats, Rows

MIN_UPDATES = 10  # in a point; fewer would chart the counter, not the task
POOLED_SHARE = 0.002  # of all the updates, or epochs, so far: a run ten times as long has 1,150 more points


class Point(NamedTuple):
    """One point of a chart of energy."""

    series: str
    step: int
    value_mj: float


class Steps(NamedTuple):
    """One task's spans that ended in a window, in the order of their ends."""

    spans: Rows
    energy_j: Floats
    updates: Floats  # each one's length, in periods of the counter

    @property
    def invocations(self) -> Floats:
        return self.spans["invocations"]


@dataclass
class _Pool:
    """The calls that will make a series' next point."""

    series: str
    energy_j: float = 0.0
    invocations: float = 0.0
    updates: float = 0.0

    def fill(self, charges: Steps, rows: slice) -> None:
        self.energy_j += float(charges.energy_j[rows].sum())
        self.invocations += float(charges.invocations[rows].sum())
        self.updates += float(charges.updates[rows].sum())

    def empty(self, step: float) -> Point:
        point = Point(self.series, int(step), 1000 * self.energy_j / self.invocations)
        self.energy_j = self.invocations = self.updates = 0.0
        return point


class Series:
    """One task's. A span's step is the number of steps done when it ends, or else the task's own count."""

    def __init__(self, every_n_steps: int = 1, invocations_before: float = 0.0) -> None:
        self._every_n_steps = every_n_steps
        self._by_step, self._by_epoch = _Pool("unadjusted_mj_by_step"), _Pool("unadjusted_mj_by_epoch")
        self._invocations = invocations_before
        self._charted_updates = 0.0
        self._epochs = self._pooled_epochs = 0
        self._pooled_from = math.inf  # the step
        self._step = self._epoch = math.nan

    def add(self, charges: Steps) -> list[Point]:
        return self._step_points(charges) + self._epoch_points(charges)

    def close(self) -> list[Point]:
        """The steps since the last point make one more, however few they are, so that a series runs to the end."""
        if not (self._charted_updates and self._by_step.invocations and self._step > self._pooled_from):
            return self.end_epoch()
        self._pooled_from = self._step
        return [self._by_step.empty(self._step - 1), *self.end_epoch()]

    def end_epoch(self) -> list[Point]:
        self._pooled_epochs = 0
        return [self._by_epoch.empty(self._epoch)] if self._by_epoch.invocations else []

    def _step_points(self, charges: Steps) -> list[Point]:
        counted = self._invocations + np.cumsum(charges.invocations)
        self._invocations = float(counted[-1])
        step = np.where(np.isnan(charges.spans["step"]), counted, charges.spans["step"])
        # A point ends where the step moves on, so the batches of one accumulated step stay together.
        ends_step = charges.invocations > 0
        if len(steps := step[ends_step]):
            ends_step[ends_step.copy()] = np.diff(steps, prepend=self._step) != 0
            self._step = steps[-1]
            if steps[0] < self._pooled_from:  # the first, or a new Trainer has begun at 0
                self._pooled_from = max(0, steps[0] - 1)
        points: list[Point] = []
        first = 0
        while True:
            least_updates = max(MIN_UPDATES, POOLED_SHARE * self._charted_updates)
            enough_updates = self._by_step.updates + np.cumsum(charges.updates[first:]) >= least_updates
            enough_steps = step[first:] >= self._pooled_from + self._every_n_steps
            if not len(ends := first + np.flatnonzero(enough_updates & enough_steps & ends_step[first:])):
                self._by_step.fill(charges, slice(first, None))
                return points
            self._by_step.fill(charges, slice(first, ends[0] + 1))
            first, self._pooled_from = ends[0] + 1, step[ends[0]]
            self._charted_updates += self._by_step.updates
            points.append(self._by_step.empty(self._pooled_from - 1))

    def _epoch_points(self, charges: Steps) -> list[Point]:
        epochs, points = charges.spans["epoch"], []
        for epoch in np.unique(epochs[~np.isnan(epochs)]):
            if epoch != self._epoch:
                if self._pooled_epochs >= POOLED_SHARE * self._epochs:
                    points += self.end_epoch()
                self._epoch, self._epochs, self._pooled_epochs = epoch, self._epochs + 1, self._pooled_epochs + 1
            rows = np.flatnonzero(epochs == epoch)
            self._by_epoch.fill(charges, slice(rows[0], rows[-1] + 1))
        return points
