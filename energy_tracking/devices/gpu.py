"""What every GPU back end gives, beyond its energy: its state, and the processes on it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import NamedTuple

from energy_tracking.devices.base import DeviceError, DeviceInfo
from energy_tracking.devices.processes import Process, contexts, others_working, own_share, own_use
from energy_tracking.devices.values import Readings

CHARTED = (
    "power_w",
    "temperature_c",
    "graphics_clock_mhz",
    "memory_clock_mhz",
    "utilization_pct",
    "memory_used_bytes",
)
STATE = ("pstate", "power_limit_w")  # which many GPUs lack, so that goes unremarked


class Taken(NamedTuple):
    """When a program took its readings."""

    time_s: float
    latency_s: float  # of the time around that in which it may have done so


class Gpu(ABC):
    """A Device. A back end need only give `readings` and `processes`; the rest follows from them."""

    vendor: str
    backend: str
    info: DeviceInfo
    resting_mhz = 0.0
    stand_in: Gpu | None = None  # what is measured in its place, if another's sensor covers it

    @abstractmethod
    def readings(self) -> Readings:
        """What is cheap enough to read every second. DeviceError if nothing can be."""

    @abstractmethod
    def processes(self) -> list[Process] | None:
        """None if they cannot be listed."""

    def status(self) -> Readings:
        """All that can be read."""
        return self.readings()

    def start(self) -> None:  # noqa: B027
        """Called before the device is sampled. A back end that reads a program starts it here."""

    def stop(self) -> None:  # noqa: B027
        """Ends what `start` began."""

    def energy_mj(self) -> float:
        raise DeviceError(f"{self.backend} gives no energy counter for {self.info}")

    def power_w(self) -> float:
        return self._known(self.readings().get("power_w"))

    def relayed_power(self) -> tuple[Taken, float] | None:
        """A program's latest power reading, with its time, since it is not of now. None if power is read directly."""
        return None

    def telemetry(self) -> dict[str, float]:
        try:
            readings = self.readings()
        except DeviceError:
            return {}
        telemetry = {name: float(readings[name]) for name in (*CHARTED, *STATE) if name in readings}
        if (reasons := readings.get("throttle_reasons")) is not None:
            telemetry["power_throttled"] = float(any("power" in reason for reason in reasons))
            telemetry["thermal_throttled"] = float(any("thermal" in reason for reason in reasons))
        if (processes := self.processes()) is not None:
            telemetry |= own_use(processes, busy=bool(readings.get("utilization_pct")))
            telemetry["contexts"] = contexts(processes)
            if (others := others_working(processes, readings.get("utilization_pct"))) is not None:
                telemetry["others_working"] = others
            if others and (share := own_share(processes)) is not None:
                telemetry["own_share"] = share
        return telemetry

    def _known(self, power_w: float | None) -> float:
        if power_w is None:
            raise DeviceError(f"{self.backend} gives no power reading for {self.info}")
        return float(power_w)
