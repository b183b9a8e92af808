"""What is sent to a tracker, and the interface that each one offers."""

from __future__ import annotations

from collections.abc import Callable, Container
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from energy_tracking.record.segment import Attempt, Segment

RUNNING = "RUNNING"  # the other statuses end a run: "FINISHED", "FAILED" and "KILLED"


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
    status: str | None = None  # which is set only on a run that the package started
    status_ms: int | None = None  # since when
    # The whole-run figures are made from these as they are sent, together with whatever the run holds by then.
    segments: list[Segment] = field(default_factory=list)  # that have closed
    unfinished: list[Segment] | None = None  # in place of the last
    resumed: Attempt | None = None
    fallback: list[Segment] | None = None  # what to send if the process is killed, in place of the last

    @property
    def ends_run(self) -> bool:
        return self.status not in (None, RUNNING)

    @property
    def can_wait(self) -> bool:
        """Whether it only adds to charts."""
        return not (self.status or self.tags or self.segments or self.unfinished or self.resumed)

    def absorb(self, newer: Batch) -> None:
        self.metrics += newer.metrics
        self.tags |= newer.tags
        self.artifacts |= newer.artifacts
        self.segments += newer.segments
        for name in ("status", "status_ms", "unfinished", "resumed", "fallback"):
            if (value := getattr(newer, name)) is not None:
                setattr(self, name, value)


class TrackerError(Exception):
    """The message gives the cause and the remedy."""

    def __init__(self, message: str, *, passing: bool) -> None:
        super().__init__(message)
        self.passing = passing  # whether trying again soon may help


@dataclass(frozen=True)
class Address:
    """How any process finds a run, or starts it. It holds no credentials."""

    uri: str
    run_id: str | None
    key: str | None = None  # of a run that the package starts: its tag, so that it is started only once
    experiment_id: str | None = None
    experiment_name: str | None = None
    started_ms: int | None = None
    tags: dict[str, str] = field(default_factory=dict)


class Logged(NamedTuple):
    values: dict[str, float | str]  # of each metric and tag
    last_steps: dict[str, int]


class Tracker(Protocol):
    """Its methods may block for minutes, or raise TrackerError."""

    @property
    def uri(self) -> str:
        """With any credentials."""

    @property
    def run_id(self) -> str | None:
        """None until a run that it starts is there."""

    def address(self) -> Address:
        """Never asks the store."""

    def send(self, batch: Batch) -> None:
        """Its metrics, tags, artifacts and status. Sending a batch twice does no harm."""

    def logged(self) -> Logged: ...

    def segments(self, known: Container[str], run_id: str | None = None) -> list[Segment]:
        """Those of this run or another. It may leave out the files that `known` names."""

    def __str__(self) -> str:
        """Where the figures go, with no credentials."""


class Mirror(Protocol):
    """It gets a copy of the figures, with no journal behind it."""

    def submit(self, batch: Batch) -> None:
        """Returns at once, on any thread, and leaves the batch as it is."""

    def wait(self, deadline_s: float) -> None:
        """Until what was submitted has arrived, or `perf_counter` reaches the deadline."""
