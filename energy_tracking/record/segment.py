"""The unit of storage: what one process measured on one device between two idles."""

from __future__ import annotations

from dataclasses import asdict, dataclass
from typing import Any

from energy_tracking.analysis.flags import Flags
from energy_tracking.analysis.idle import Baseline, Idle, pair
from energy_tracking.analysis.ledger import Totals
from energy_tracking.devices.base import DeviceInfo

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Checks:
    """The hashes taken around one task."""

    state_before: str | None = None
    state_after: str | None = None
    state_must_repeat: bool = False
    predictions: str | None = None


@dataclass(frozen=True)
class Segment:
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

    @property
    def source(self) -> str:
        return self.device.source if self.device else "none"

    @property
    def baseline(self) -> Baseline | None:
        return pair(self.idle_before, self.idle_after) if self.given_idle_w is None else Baseline(self.given_idle_w)

    def to_json(self) -> dict[str, Any]:
        return {"format_version": FORMAT_VERSION, **asdict(self)}
