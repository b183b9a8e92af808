"""The one interface behind which every kind of sensor sits."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Protocol

UUID_START = len("GPU-1a2b3c4d")


def gpu_name(uuid: str, index: int | None, host: str | None, kind: str = "gpu") -> str:
    """Call a GPU what nvidia-smi calls it, with its host. One that was stored without those goes by its UUID."""
    if kind != "gpu":
        return kind.upper()
    if index is None:
        return uuid[:UUID_START]
    return f"GPU {index} on {host}" if host else f"GPU {index}"


class DeviceError(Exception):
    """A device cannot be found or read. The message is the cause, as a clause."""


@dataclass(frozen=True)
class DeviceInfo:
    """What does not change about a device, as it is stored."""

    uuid: str
    source: str  # where its energy comes from: "counter", "power_samples", "simulated" or "none"
    name: str | None = None
    pci_address: str | None = None
    driver: str | None = None
    power_limit_w: float | None = None
    memory_bytes: int | None = None
    mig: bool = False
    power_window_s: float | None = None  # what its power reading averages over, where that is known
    kind: str = "gpu"  # or "cpu" or "dram", whose energy is never added to a GPU's
    caveat: str | None = None  # the flag that says what else its sensor covers
    index: int | None = None  # its number in nvidia-smi and in `energy-tracking gpus`, which is not CUDA's ordinal
    host: str | None = None  # the name of its machine, without the domain

    def __str__(self) -> str:
        """Say which device it is, and of what model."""
        if self.index is None:
            return self.shown_name
        return f"{gpu_name(self.uuid, self.index, self.host)} ({self.shown_name})"

    @property
    def shown_name(self) -> str:
        """Its model's name for a message, which it has even if the driver gives none."""
        return self.name or f"an unnamed {self.kind.upper()}"


class Device(Protocol):
    """A GPU, a CPU or its memory, as far as its energy can be read."""

    resting_mhz: float  # up to this clock it is known to rest. A higher one may only be left from work, and still fall

    @property
    def info(self) -> DeviceInfo: ...

    def energy_mj(self) -> float:
        """The cumulative counter. May be slow, or raise DeviceError, as it does on a device that has none."""

    def power_w(self) -> float:
        """The latest power reading, which checks the counter and stands in for it. May raise DeviceError."""

    def telemetry(self) -> dict[str, float]:
        """Whichever readings are available, under the names of the telemetry columns."""
