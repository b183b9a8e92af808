"""A made-up GPU, for trying the package without a GPU. Its figures follow from time alone.

It works during any tracked call, except while that call waits for data. Under a power limit it works more slowly, and
the job has to wait for it.
"""

from __future__ import annotations

import math
import threading

from energy_tracking.devices.base import DeviceInfo
from energy_tracking.runtime.clock import Clock

IDLE_W = 60.0
WORK_W = 150.0  # above idle, while any task runs
PERIOD_S = 0.1
LOWEST_LIMIT_W, HIGHEST_LIMIT_W = 100.0, 300.0
# The curve is made up, in the shape that real ones have: the first watts cost little time, and the last save nothing.
STANDSTILL_W, SPEED_EXPONENT = 90.0, 0.25


class SimulatedDevice:
    """Like a real GPU, it shows its energy only at updates, so the whole method runs on it."""

    info = DeviceInfo(
        uuid="simulated", source="simulated", name="Simulated GPU", driver="simulated", power_limit_w=HIGHEST_LIMIT_W
    )
    resting_mhz = math.inf

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._lock = threading.RLock()
        self._running = self._stalled = 0  # tasks, and those of them that wait for data
        self._limit_w = HIGHEST_LIMIT_W
        self._behind_s = 0.0  # what it needs to finish the work that the job has given it
        self._is_catching_up = False
        self._updated_s = clock.now()
        self._energy_j = self._latched_j = 0.0
        self._running_s = self._working_s = 0.0  # since the last telemetry

    def load(self, change: int) -> None:
        """Note that so many tasks have begun, or if negative have ended."""
        with self._lock:
            self._update()
            self._running += change

    def stall(self, change: int) -> None:
        """Note that so many tasks have begun to wait for data, or if negative have got it."""
        with self._lock:
            self._update()
            self._stalled += change

    def set_limit(self, limit_w: float) -> None:
        with self._lock:
            self._update()
            self._limit_w = limit_w

    def catch_up(self) -> None:
        """Sleep for the time that the power limit has cost so far. A sleep that overruns shortens the next one."""
        with self._lock:
            self._update()
            if self._behind_s <= 0 or self._is_catching_up:
                return
            self._is_catching_up = True
        try:
            self._clock.sleep(self._behind_s)
        finally:
            with self._lock:
                self._update()
                self._is_catching_up = False

    def energy_mj(self) -> float:
        with self._lock:
            self._update()
            return round(1000 * self._latched_j)

    def telemetry(self) -> dict[str, float]:
        """During tasks, power and utilisation are means since the last call, so that short waits for data show."""
        with self._lock:
            self._update()
            busy_share = self._working_s / self._running_s if self._running and self._running_s else self._is_working
            self._running_s = self._working_s = 0.0
        return {
            "power_w": IDLE_W + busy_share * (self._working_w - IDLE_W),
            "temperature_c": 35,  # its idle power does not follow any warming
            "graphics_clock_mhz": 1400,  # like an H100's, it stays the same at rest
            "memory_clock_mhz": 1200,
            "utilization_pct": round(100 * busy_share),
            "memory_used_bytes": 2**30,
            "power_limit_w": self._limit_w,
            "power_throttled": float(busy_share > 0 and self._speed < 1),
        }

    def power_w(self) -> float:
        return self._working_w if self._is_working else IDLE_W

    @property
    def _is_working(self) -> bool:
        return self._running > self._stalled

    @property
    def _working_w(self) -> float:
        return min(IDLE_W + WORK_W, self._limit_w)

    @property
    def _speed(self) -> float:
        """As a share of its speed with no limit."""
        return math.pow((self._working_w - STANDSTILL_W) / (IDLE_W + WORK_W - STANDSTILL_W), SPEED_EXPONENT)

    def _update(self) -> None:
        now_s = self._clock.now()
        passed_s, last_update_s = now_s - self._updated_s, math.floor(now_s / PERIOD_S) * PERIOD_S
        if last_update_s > self._updated_s:
            self._latched_j = self._energy_j + self.power_w() * (last_update_s - self._updated_s)
        self._energy_j += self.power_w() * passed_s
        self._updated_s = now_s
        if self._running:
            self._running_s += passed_s
        if self._is_working:
            self._working_s += passed_s
        if self._is_catching_up:
            self._behind_s -= passed_s
        elif self._is_working:
            self._behind_s += passed_s * (1 / self._speed - 1)
