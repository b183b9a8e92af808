"""What one call has cost, for a caller who wants to know. Timelines hold it weakly, so it goes with its handle."""

from __future__ import annotations

from typing import NamedTuple, Protocol

from energy_tracking.recorder.timers import Mark


class Accounting(Protocol):
    """A timeline."""

    def has_accounted(self, end: Mark) -> bool: ...


class Cost(NamedTuple):
    """Of one span."""

    seconds: float
    energy_j: float | None
    idle_j: float | None = None
    error_j: float = 0.0  # its standard deviation
    idle_error_j: float = 0.0

    def plus(self, other: Cost) -> Cost:
        return Cost(*(None if None in both else sum(both) for both in zip(self, other, strict=True)))  # type: ignore[arg-type]


class Account:
    __slots__ = ("__weakref__", "costs", "ends", "is_whole")

    def __init__(self) -> None:
        self.ends: dict[Accounting, Mark] = {}  # of its latest span on each
        self.costs: dict[Accounting, Cost] = {}  # on the boards that count
        self.is_whole = True  # unless a span was lost

    @property
    def is_settled(self) -> bool:
        return not self.is_whole or all(timeline.has_accounted(end) for timeline, end in list(self.ends.items()))
