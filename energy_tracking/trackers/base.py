"""What is sent to a tracker, and the interface that each one offers."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol


class Metric(NamedTuple):
    key: str
    value: float
    step: int
    timestamp_ms: int  # from when it was measured, so that sending it twice stores it once


@dataclass
class Batch:
    metrics: list[Metric] = field(default_factory=list)
    tags: dict[str, str] = field(default_factory=dict)
    artifacts: dict[str, Callable[[], bytes]] = field(default_factory=dict)  # rendered by the writer
    status: str | None = None  # "RUNNING", "FINISHED" or "FAILED"; only for a run that the package started

    def absorb(self, newer: Batch) -> None:
        self.metrics += newer.metrics
        self.tags |= newer.tags
        self.artifacts |= newer.artifacts
        self.status = newer.status or self.status


class TrackerError(Exception):
    """The message gives the cause and the remedy."""

    def __init__(self, message: str, *, passing: bool) -> None:
        super().__init__(message)
        self.passing = passing  # whether trying again may help


class Tracker(Protocol):
    def send(self, batch: Batch) -> None:
        """May block for minutes, or raise TrackerError. Sending a batch twice does no harm."""

    def __str__(self) -> str:
        """Where the figures go, with no credentials."""
