"""One task's sums as they are stored. They stand apart, so that a stored run can be read without the fit."""

from __future__ import annotations

from dataclasses import dataclass, field

from energy_tracking.analysis.data import CounterValue

MAX_MISSED = 0.05  # of a task's time. So much goes wholly into its margin, and more spoils its figure


@dataclass(frozen=True)
class Conditions:
    """The state of the GPU during a task. They are means over its time, so they hold however its sums are scaled."""

    asleep_share: float = 0.0
    temperature_c: float | None = None  # while the GPU was awake
    idle_share: float = 1.0  # of its idle power that is this program's, and not that of others at work there


@dataclass
class Totals:
    """One task's sums on one GPU."""

    invocations: int = 0
    samples: float | None = 0.0  # None once an invocation has gone uncounted
    wall_s: float = 0.0
    device_s: float = 0.0
    busy_s: float = 0.0  # `device_s`, with each moment shared among the calls in flight
    measured_s: float = 0.0  # the part of `busy_s` that the sensor covered, to which the rest refers
    energy_j: float = 0.0
    variance_j2: float = 0.0  # of the error that averages out over a run
    bias_j: float = 0.0  # the standard deviation of the error that does not
    first: CounterValue | None = None
    conditions: Conditions = field(default_factory=Conditions)
    running_s: float = 0.0  # the part of `busy_s`, and the joules in it, of calls that have yet to be counted
    running_j: float = 0.0
    others_j: float = 0.0  # what the GPU drew for other programs meanwhile
    share_error_j: float = 0.0  # the standard deviation that sharing with them, or with other tasks, gives its energy

    @property
    def whole_j(self) -> float:
        """The energy, with any time that the sensor missed taken at the same power."""
        return self.energy_j * self.busy_s / self.measured_s if self.measured_s else 0.0


@dataclass(frozen=True)
class Usage:
    """Where one task ran, and how evenly."""

    inside: dict[str, float] = field(default_factory=dict)  # the share of its energy that each task directly encloses
    scatter_j: float = 0.0  # the standard deviation of its energy, gaps included, if the same work were run again
    own_share: float | None = None  # of its energy, which no task inside it has too. If None, their `inside` tells
    scatter_above_idle_j: float | None = None  # like `scatter_j`, but without the gaps and without idle power
