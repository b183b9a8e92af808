"""What is sent to a tracker, and the `Exporter` that takes it there."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Container, Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from energy_tracking.record.segment import Attempt, Segment

RUNNING = "RUNNING"  # the other statuses end a run: "FINISHED", "FAILED" and "KILLED"


class Metric(NamedTuple):
    """One point of a tracker's series."""

    key: str
    value: float
    step: int
    timestamp_ms: int  # from when it was measured, so that sending it twice stores it once


@dataclass
class Batch:
    """Things to send to a run. Batches can be joined."""

    metrics: list[Metric] = field(default_factory=list)
    tags: dict[str, str] = field(default_factory=dict)
    artifacts: dict[str, Callable[[], bytes]] = field(default_factory=dict)  # rendered off the job's thread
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


class ExportError(Exception):
    """A tracker did not take what it was sent."""

    def __init__(self, exporter: Exporter, cause: str, remedy: str = "", *, retryable: bool = False) -> None:
        super().__init__(f"Could not log to {exporter} ({cause}). {remedy}".rstrip())
        self.cause, self.retryable = cause, retryable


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
    """What a run already holds in its tracker."""

    values: dict[str, float | str]  # of each metric and tag
    last_steps: dict[str, int]
    newest_ms: int


class Exporter(ABC):
    """One run in one tracker. Its methods run on a thread of ours, and may block for minutes or raise ExportError.

    Only `export` is needed. The others let a second process, a resume or `sync` add to the run.
    """

    uri = ""  # of the server or store, with any credentials
    gather_s = 0.0  # how long points may wait for more
    quiet = False  # whether to leave out "Logged to ...", which names it by its str()
    keeps_unfinished = False  # whether it takes the sums so far as a file, for the case that the process is killed

    @abstractmethod
    def export(self, batch: Batch) -> None:
        """Sends the metrics, tags, artifacts and status. After an error, they come again."""

    def conclude(self) -> None:  # noqa: B027
        """Does what is slow, and is not needed to keep the figures, once a run has ended. It must not raise."""

    def logged(self) -> Logged:
        return Logged({}, {}, 0)

    def segments(self, known: Container[str], run_id: str | None = None) -> list[Segment]:
        """Those that this run or another holds. It may leave out the files that `known` names."""
        return []

    def address(self) -> Address | None:
        """With none, its journal stays in memory."""
        return None


class RunExporter(Exporter):
    """For a tracker that `trackers=` can name, and whose library keeps a run open in the job's process."""

    lightning_logger = ""  # the name of Lightning's class for it, which then gets no second copy of the points

    def __init__(self, run: Any, ours: bool) -> None:
        self.run, self.ours = run, ours  # ours: from `start_run`

    @staticmethod
    @abstractmethod
    def active_run() -> Hashable | None:
        """Asked at nearly every tracked call, so it must be cheap, and import nothing."""

    @staticmethod
    @abstractmethod
    def start_run() -> Hashable:
        """It must not become the `active_run`, which is the user's. Nothing here finishes it, so its library must."""

    @staticmethod
    def logger_run(trainer: Any) -> Hashable | None:
        """The run of a Lightning Trainer's logger for this tracker."""
        return None

    def before_finish(self, call: Callable[[], None]) -> None:
        """Has `call` made before the user finishes the run, if a finished run takes nothing more."""
