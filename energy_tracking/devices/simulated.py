"""A made-up GPU, for trying the package without a GPU. Its figures follow from time alone."""

from __future__ import annotations

import math
import threading
from collections.abc import Callable

from energy_tracking.devices.base import DeviceInfo

IDLE_W = 60.0
WORK_W = 150.0  # above idle, while any task runs
PERIOD_S = 0.1


class SimulatedDevice:
    """Like a real GPU, it shows its energy only at updates, so the whole method runs on it."""

    info = DeviceInfo(uuid="simulated", source="simulated", name="Simulated GPU", driver="simulated", power_limit_w=300)
    resting_mhz = math.inf

    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._lock = threading.RLock()
        self._running = 0
        self._updated_s = clock()
        self._energy_j = self._latched_j = 0.0

    def load(self, change: int) -> None:
        """Note that so many tasks have begun, or if negative have ended."""
        with self._lock:
            self._update()
            self._running += change

    def energy_mj(self) -> float:
        with self._lock:
            self._update()
            return round(1000 * self._latched_j)

    def telemetry(self) -> dict[str, float]:
        busy = self._running > 0
        return {
            "power_w": self.power_w(),
            "temperature_c": 35,  # its idle power does not follow any warming
            "graphics_clock_mhz": 1400,  # like an H100's, it stays the same at rest
            "memory_clock_mhz": 1200,
            "utilization_pct": 100 if busy else 0,
            "memory_used_bytes": 2**30,
        }

    def power_w(self) -> float:
        return IDLE_W + WORK_W * (self._running > 0)

    def _update(self) -> None:
        now_s = self._clock()
        last_update_s = math.floor(now_s / PERIOD_S) * PERIOD_S
        if last_update_s > self._updated_s:
            self._latched_j = self._energy_j + self.power_w() * (last_update_s - self._updated_s)
        self._energy_j += self.power_w() * (now_s - self._updated_s)
        self._updated_s = now_s
