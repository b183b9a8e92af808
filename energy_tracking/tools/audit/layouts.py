"""The three layouts in which results of the paired-idle protocol are published. `measure` returns the first."""

from __future__ import annotations

from typing import Annotated, Any

from pydantic import AliasChoices, BaseModel, ConfigDict, Field, model_validator

from energy_tracking.analysis.data import CounterValue, Window
from energy_tracking.record.layout import Figure

# Each key under which a layout states a figure: our name for that figure, and the key's unit in ours.
TRIAL_KEYS = {
    "idle_adjusted_mj_per_task": ("adjusted_mj", 1),
    "idle_adjusted_j_per_invocation": ("adjusted_mj", 1000),
    "adjusted_mj": ("adjusted_mj", 1),
    "unadjusted_mj_per_task": ("unadjusted_mj", 1),
    "unadjusted_j_per_invocation": ("unadjusted_mj", 1000),
    "gross_mj": ("unadjusted_mj", 1),
    "idle_adjusted_energy_j": ("net_j", 1),
    "paired_idle_w": ("idle_w", 1),
    "paired_idle_power_w": ("idle_w", 1),
    "idle_before_w": ("before_w", 1),
    "idle_after_w": ("after_w", 1),
    "average_power_w": ("active_w", 1),
}
WINDOW_KEYS = {
    "duration_s": "duration_s",
    "energy_j": "energy_j",
    "average_power_w": "average_power_w",
    "power_w": "average_power_w",
}


class _Open(BaseModel):
    """A part of a published result whose further keys are kept, as they hold the stated figures."""

    model_config = ConfigDict(extra="allow")

    @property
    def stated(self) -> dict[str, Any]:
        return self.model_extra or {}


class StoredCounterValue(BaseModel):
    """The counter at one end of a published window."""

    energy_mj: Figure
    time_s: Figure
    inferred: bool = False


class StoredWindow(_Open):
    """An idle, or the work, in a published trial."""

    start: StoredCounterValue
    end: StoredCounterValue

    @model_validator(mode="after")
    def _runs_forward(self) -> StoredWindow:
        if self.end.time_s - self.start.time_s < 1e-9:
            raise ValueError("the window does not end after it starts")
        return self

    @property
    def window(self) -> Window:
        return Window(*(CounterValue(reading.time_s, reading.energy_mj) for reading in (self.start, self.end)))


class Telemetry(BaseModel):
    """What a published trial says of the GPU's state."""

    power_w: Figure | None = None
    throttle_reasons_mask: Annotated[int, Field(ge=0, lt=2**64)] | None = None


class StoredTrial(_Open):
    """One trial of a published result."""

    invocations: Annotated[int, Field(gt=0, lt=2**63, validation_alias=AliasChoices("invocations", "repeats"))]
    idle_before: StoredWindow | None
    active: StoredWindow | None
    idle_after: StoredWindow | None
    telemetry_before: Telemetry | None = None
    telemetry_after: Telemetry | None = None

    @model_validator(mode="before")
    @classmethod
    def _with_active_window(cls, trial: Any) -> Any:
        if isinstance(trial, dict) and "active" not in trial and "measurement_start" in trial:
            return trial | {"active": {"start": trial["measurement_start"], "end": trial.get("measurement_end")}}
        return trial


class Hardware(BaseModel):
    """What a published result says of the GPU and its other users."""

    compute_processes: list[Any] | None = None
    mig_mode: list[int] | None = None


class Monitor(BaseModel):
    """The interference that a published result's own monitor saw."""

    interference_observations: list[Any] = []


class StoredResult(BaseModel):
    """A result of the paired-idle protocol, as `measure` or others have stored it."""

    trials: Annotated[list[StoredTrial], Field(min_length=1, validation_alias=AliasChoices("trials", "rounds"))]
    summary: dict[str, Any] | None = None
    hardware: Hardware | None = None
    concurrency_monitor: Monitor | None = None
    # Only ours have the rest.
    format_version: Any = None
    source: str | None = None
    idle_source: str | None = None
    flags: Any = None
