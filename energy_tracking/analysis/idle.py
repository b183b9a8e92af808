"""Idle power, from whole ticks, and the pairing of one idle with the next."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from energy_tracking.analysis.data import Rows, Stamp, Window, between
from energy_tracking.analysis.ticks import fit_ticks

CONTEXT_S = 8.0  # of stamps on either side, which help to place the window's ticks
UNPAIRED_DRIFT = 0.03  # about 5 K of warming on an A100, as a share of its idle power


@dataclass(frozen=True)
class Idle:
    window: Window
    settle_s: float
    error_w: float  # the standard deviation of the window's average power
    swing_w: float  # how far its most unusual tick is from that average
    power_reading_w: float | None  # what the board's other readout said meanwhile


@dataclass(frozen=True)
class Baseline:
    """The power that is subtracted from a task's, and its standard deviation."""

    power_w: float
    error_w: float = 0.0


def measure_idle(stamps: Rows, telemetry: Rows, start_s: float, end_s: float, settle_s: float) -> Idle | None:
    """The idle between two moments. None if the counter did not tick twice in it."""
    fitted = fit_ticks(between(stamps, start_s - CONTEXT_S, end_s + CONTEXT_S))
    if fitted is None or len((ticks := fitted.between(start_s, end_s)).time_s) < 2:
        return None
    power_w = ticks.power_w
    if power_w.min() <= 0:  # the counter was reset
        return None
    window = Window(*(Stamp(float(ticks.time_s[at]), float(1000 * ticks.energy_j[at])) for at in (0, -1)))
    noise_w = float(power_w.std()) / math.sqrt(len(power_w))
    placement_w = window.average_power_w * math.sqrt(2) * ticks.error_s / window.duration_s
    readings_w = between(telemetry, start_s, end_s)["power_w"]
    readings_w = readings_w[~np.isnan(readings_w)]
    return Idle(
        window,
        settle_s,
        error_w=math.hypot(noise_w, placement_w),
        swing_w=float(np.abs(power_w - window.average_power_w).max()),
        power_reading_w=float(readings_w.mean()) if len(readings_w) else None,
    )


def pair(before: Idle | None, after: Idle | None) -> Baseline | None:
    """Paired idle. The board warms during the work, so neither window alone is its idle power."""
    if before is None or after is None:
        if (only := before or after) is None:
            return None
        power_w = only.window.average_power_w
        return Baseline(power_w, math.hypot(only.error_w, UNPAIRED_DRIFT * power_w))
    before_w, after_w = before.window.average_power_w, after.window.average_power_w
    drift_w = abs(after_w - before_w) / math.sqrt(12)  # the truth lies anywhere between the two
    return Baseline((before_w + after_w) / 2, math.hypot(before.error_w / 2, after.error_w / 2, drift_w))
