"""What the ledger gives out. It stands apart, so that a stored run can be read without the fit."""

from __future__ import annotations

import math
from dataclasses import dataclass, field

from energy_tracking.analysis.conditions import Conditions
from energy_tracking.analysis.data import Floats, Rows, Stamp


@dataclass
class Totals:
    """One task's sums."""

    invocations: int = 0
    samples: float | None = 0.0  # None once an invocation has gone uncounted
    wall_s: float = 0.0
    device_s: float = 0.0
    busy_s: float = 0.0  # `device_s`, with each moment shared among the calls in flight
    measured_s: float = 0.0  # the part of `busy_s` that the sensor covered, to which the rest refers
    energy_j: float = 0.0
    variance_j2: float = 0.0
    bias_j: float = 0.0
    first: Stamp | None = None
    conditions: Conditions = field(default_factory=Conditions)
    running_s: float = 0.0  # the part of `busy_s`, and the joules in it, of calls that have yet to be counted
    running_j: float = 0.0

    def count(self, spans: Rows) -> None:
        samples = float(spans["samples"].sum())
        self.invocations += int(spans["invocations"].sum())
        self.samples = None if self.samples is None or math.isnan(samples) else self.samples + samples
        self.wall_s += float((spans["host_end_s"] - spans["host_start_s"]).sum())
        self.device_s += float((spans["end_s"] - spans["start_s"]).sum())


@dataclass(frozen=True)
class Charges:
    """What one task was charged in one block, span by span. A span counts as invoked in the block where it ends."""

    task: int
    spans: Rows
    invocations: Floats
    energy_j: Floats
    ticks: Floats  # each span's length, in periods of the counter
