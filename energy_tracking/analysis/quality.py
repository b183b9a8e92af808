"""The checks on a board's state: during its idles, and all through the work."""

from __future__ import annotations

import math
from collections import Counter

import numpy as np

from energy_tracking.analysis.data import Rows, between
from energy_tracking.analysis.flags import Flags, flag
from energy_tracking.analysis.idle import Idle
from energy_tracking.analysis.readout import COUNTER
from energy_tracking.analysis.sensor import LEFT_OUT

BUSY_IDLE_PCT = 5.0  # a desktop keeps its GPU at 1 to 3
UNSETTLED = 0.05  # of idle power, or of a clock; raised clocks add a quarter to an A100's power
LOADED_PCT = 80.0
MIN_LOADED_READINGS = 3
LEAST_RISE = 0.05  # of idle power, under load; the broken sensor on record rose by 3%
THROTTLED_SHARE = 0.1  # of the readings; a sound board touches its power cap now and then
FAILING_S = 0.5  # a counter loses nothing to a failed read or two
HANGING_S = 2.0
SELDOM_S, MIN_READINGS = 0.2, 3


def idle_faults(before: Idle | None, after: Idle | None) -> Flags:
    if before is None and after is None:
        return flag("idle_missing")
    flags = {} if before and after else flag("idle_unpaired")
    for idle in filter(None, (before, after)):
        power_w = idle.window.average_power_w
        if (idle.utilization_pct or 0) > BUSY_IDLE_PCT:
            flags |= flag("idle_busy", utilization_pct=idle.utilization_pct, power_w=power_w)
        elif idle.unsteady_w > UNSETTLED * power_w:
            flags |= unsettled(power_w - idle.unsteady_w / 2, power_w + idle.unsteady_w / 2)
    if before and after and before.graphics_clock_mhz and after.graphics_clock_mhz and "idle_busy" not in flags:
        # Warming raises idle power too, and the margin covers that. It does not raise the clock.
        low, high = sorted((before, after), key=lambda idle: idle.graphics_clock_mhz or 0)
        low_w, high_w = low.window.average_power_w, high.window.average_power_w
        if min((high.graphics_clock_mhz or 0) / (low.graphics_clock_mhz or 1), high_w / low_w) > 1 + UNSETTLED:
            flags |= unsettled(low_w, high_w)
    return flags


def too_few_readings(source: str, period_s: float | None, busy_s: float) -> Flags:
    """Unlike a counter, a power reading knows nothing of work that fell between it and the last."""
    if source == COUNTER or not period_s or period_s < SELDOM_S or not 0 < busy_s < MIN_READINGS * period_s:
        return {}
    return flag("too_few_readings", busy_s=busy_s, period_s=period_s)


def unsettled(low_w: float, high_w: float) -> Flags:
    return flag("idle_unsettled", low_w=low_w, high_w=high_w)


def unresponsive(load_w: float, idle_w: float) -> Flags:
    return flag("sensor_unresponsive", load_w=load_w, idle_w=idle_w) if load_w < (1 + LEAST_RISE) * idle_w else {}


class Watch:
    """Running tallies of one board's readings, from the moment that a pair opens."""

    def __init__(self, opened_s: float, source: str) -> None:
        self._opened_s, self._column = opened_s, "energy_mj" if source == COUNTER else "power_w"
        self._raised: Flags = {}
        self._heard_s = self._read_s = opened_s  # when the driver last answered, and when it last gave a reading
        self._looked_s = opened_s
        self._counts: Counter[str] = Counter()
        self._loaded_sum_w = self._loaded_peak_w = 0.0
        self._quiet_w = math.inf

    @property
    def flags(self) -> Flags:
        flags, counts = dict(self._raised), self._counts
        for kind in ("thermal", "power"):
            if (throttled := counts[f"{kind}_throttled"]) > THROTTLED_SHARE * counts["working"]:
                flags |= flag(f"{kind}_throttling", throttled=throttled, readings=counts["working"])
        # A reading that lags can miss a short burst, so the highest one must be low too.
        if counts["loaded"] >= MIN_LOADED_READINGS and self._loaded_peak_w / (1 + 3 * LEAST_RISE) < self._quiet_w:
            flags |= unresponsive(self._loaded_sum_w / counts["loaded"], self._quiet_w) if counts["quiet"] else {}
        return flags

    def add(self, stamps: Rows, telemetry: Rows, now_s: float, closing: bool) -> None:
        quiet_w = telemetry["power_w"][(telemetry["utilization_pct"] == 0) & (telemetry["power_w"] > 0)]
        self._quiet_w = min(self._quiet_w, quiet_w.min(initial=math.inf))
        self._counts["quiet"] += len(quiet_w)
        self._add_telemetry(between(telemetry, self._opened_s, math.inf))
        self._add_stamps(between(stamps, self._opened_s, math.inf))
        # A job that holds the interpreter silences the sampler too, but only until this thread's next look.
        if (now_s if closing else self._looked_s) - self._heard_s > HANGING_S:
            self._raised |= flag("driver_hanging", silent_s=now_s - self._heard_s)
        self._looked_s = now_s

    def _add_stamps(self, stamps: Rows) -> None:
        if not len(stamps):
            return
        time_s, failed = stamps["time_s"], np.isnan(stamps[self._column])
        read_s = np.maximum.accumulate(np.where(failed, self._read_s, time_s))
        self._heard_s, self._read_s = time_s[-1], read_s[-1]
        if (silent_s := time_s - read_s).max() > FAILING_S:
            worst = silent_s.argmax()
            if np.isnan(stamps["power_w"][worst]):
                self._raised |= flag("device_lost", silent_s=silent_s[worst])
            else:
                self._raised |= flag("counter_failing", silent_s=silent_s[worst], then=LEFT_OUT)

    def _add_telemetry(self, telemetry: Rows) -> None:
        # Contexts are counted, not named: inside a container, NVML's process ids are not ours.
        if (contexts := np.nan_to_num(telemetry["contexts"]).max(initial=0)) > 1:
            self._raised |= flag("gpu_shared", contexts=contexts)
        working = telemetry[telemetry["utilization_pct"] != 0]  # or unknown, as under MIG
        loaded_w = working["power_w"][(working["utilization_pct"] >= LOADED_PCT) & (working["power_w"] > 0)]
        self._counts.update(
            working=len(working),
            loaded=len(loaded_w),
            **{name: int(np.nansum(working[name])) for name in ("thermal_throttled", "power_throttled")},
        )
        self._loaded_sum_w += loaded_w.sum()
        self._loaded_peak_w = max(self._loaded_peak_w, loaded_w.max(initial=0))
