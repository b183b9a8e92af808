"""Pools a task's charges into points by step and by epoch."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from energy_tracking.analysis.ledger import Charges

MIN_POINT_S = 1.1  # ten ticks of the slowest counter on record: fewer would chart the counter, not the task


class Point(NamedTuple):
    series: str
    step: int
    value_mj: float


@dataclass
class _Pool:
    energy_j: float = 0.0
    invocations: float = 0.0

    def empty(self, series: str, step: float) -> Point:
        point = Point(series, int(step), 1000 * self.energy_j / self.invocations)
        self.energy_j = self.invocations = 0.0
        return point


class Series:
    """One task on one device. Points are cut by the host's clock, so all of a job's devices cut at the same steps."""

    def __init__(self, every_n_steps: int = 1) -> None:
        self._every_n_steps = every_n_steps
        self._by_step, self._by_epoch = _Pool(), _Pool()
        self._invocations = 0.0
        self._point_start: tuple[float, float] | None = None  # host time and step
        self._epoch = math.nan

    def add(self, charges: Charges) -> list[Point]:
        return self._step_points(charges) + self._epoch_points(charges)

    def end_epoch(self) -> list[Point]:
        return [self._by_epoch.empty("unadjusted_mj_by_epoch", self._epoch)] if self._by_epoch.invocations else []

    def _step_points(self, charges: Charges) -> list[Point]:
        spans, invocations = charges.spans, charges.invocations
        counted = self._invocations + np.cumsum(invocations)
        self._invocations = float(counted[-1])
        # A step is the count of steps done once the span ends. The batches of one accumulated step share it.
        step = np.where(np.isnan(spans["step"]), counted, spans["step"])
        points, first = [], 0
        while first < len(spans):
            if self._point_start is None or step[first] < self._point_start[1]:  # or a new Trainer began at 0
                self._point_start = (spans["host_start_s"][first], max(0, step[first] - 1))
            start_s, start_step = self._point_start
            full = (spans["host_end_s"] >= start_s + MIN_POINT_S) & (step >= start_step + self._every_n_steps)
            ends = first + np.flatnonzero((full & (invocations > 0))[first:])
            last = ends[0] if len(ends) else len(spans) - 1
            self._by_step.energy_j += float(charges.energy_j[first : last + 1].sum())
            self._by_step.invocations += float(invocations[first : last + 1].sum())
            if len(ends):
                points.append(self._by_step.empty("unadjusted_mj_by_step", step[last] - 1))
                self._point_start = (spans["host_end_s"][last], step[last])
            first = last + 1
        return points

    def _epoch_points(self, charges: Charges) -> list[Point]:
        epochs, points = charges.spans["epoch"], []
        for epoch in np.unique(epochs[~np.isnan(epochs)]):
            if epoch != self._epoch:
                points += self.end_epoch()
                self._epoch = epoch
            self._by_epoch.energy_j += float(charges.energy_j[epochs == epoch].sum())
            self._by_epoch.invocations += float(charges.invocations[epochs == epoch].sum())
        return points
