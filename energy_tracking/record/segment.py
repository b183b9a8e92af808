"""The unit of storage: what one process measured on one device between two idles."""

from __future__ import annotations

from dataclasses import asdict, dataclass, field
from typing import Any

from energy_tracking.analysis.flags import Flags
from energy_tracking.analysis.idle import Baseline, Idle, pair
from energy_tracking.analysis.ledger import Totals
from energy_tracking.devices.base import DeviceInfo
from energy_tracking.errors import InputError
from energy_tracking.record.reading import parsed

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Checks:
    """The hashes taken around one task."""

    state_before: str | None = None
    state_after: str | None = None
    state_must_repeat: bool = False
    predictions: str | None = None


@dataclass(frozen=True)
class Process:
    """The process that measured a segment."""

    id: str
    clock_zero_unix_s: float  # add it to a time in the segment for the time of day
    rank: int = 0
    ranks: int = 1


@dataclass(frozen=True)
class Attempt:
    """One call of fit. A resume is a further attempt at the same training."""

    training_id: str
    started_unix_s: float
    # By segment and task, the earlier attempts' sums at the checkpoint that this one began from.
    kept: dict[str, dict[str, Totals]] = field(default_factory=dict)
    earlier_run_id: str | None = None  # the MLflow run that wrote that checkpoint


@dataclass(frozen=True)
class Segment:
    """What one process measured on one device between two idles."""

    id: str
    pair_id: str  # shared by the segments that saw the same invocations on different devices
    device: DeviceInfo | None
    clock: str  # "cuda" or "host"
    opened_s: float
    closed_s: float
    idle_before: Idle | None
    idle_after: Idle | None
    given_idle_w: float | None
    opening_idle_w: float | None  # as the ledger knew it, which recomputing from the trace needs
    tick_period_s: float | None
    total_j: float
    tasks: dict[str, Totals]
    checks: dict[str, Checks]
    flags: Flags
    scope: str | None
    trial: int | None
    environment: dict[str, Any]
    # Each later field needs a default, for the segments that were stored before it.
    finished: bool = True  # if not, these are the sums so far, and a later version may replace them
    process: Process | None = None
    joint_id: str | None = None  # shared by the segments that the ranks of one job measured together
    attempt: Attempt | None = None
    aliases: dict[str, str] = field(default_factory=dict)  # the task behind a name that a second set of devices got
    readings: dict[str, float] = field(default_factory=dict)  # the means of its telemetry
    peaks: dict[str, float | None] = field(default_factory=dict)

    @classmethod
    def from_json(cls, document: Any, origin: object = "The segment") -> Segment:
        """`origin` names the document in an InputError."""
        check_version(document.get("format_version") if isinstance(document, dict) else None, origin)
        return parsed(cls, document, origin)

    @property
    def source(self) -> str:
        return self.device.source if self.device else "none"

    @property
    def baseline(self) -> Baseline | None:
        return pair(self.idle_before, self.idle_after) if self.given_idle_w is None else Baseline(self.given_idle_w)

    @property
    def rank(self) -> int:
        return self.process.rank if self.process else 0

    def unix_s(self, time_s: float) -> float:
        """One of its times as a time of day. A segment that does not name its process comes before all that do."""
        return time_s + (self.process.clock_zero_unix_s if self.process else 0.0)

    def to_json(self) -> dict[str, Any]:
        return {"format_version": FORMAT_VERSION, **asdict(self)}


def check_version(version: object, origin: object) -> None:
    if type(version) is not int:
        raise InputError(f"{origin} has no format_version, so energy-tracking did not write it. Check the path.")
    if version > FORMAT_VERSION:
        raise InputError(
            f"{origin} has format version {version}, and this release reads up to {FORMAT_VERSION}. Upgrade "
            "energy-tracking."
        )
