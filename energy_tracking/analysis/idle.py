"""Idle power, from whole ticks, and the pairing of one idle with the next."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from energy_tracking.analysis.data import Floats, Rows, Stamp, Window, between
from energy_tracking.analysis.readout import COUNTER, Readout, unbroken
from energy_tracking.analysis.samples import ticks_of
from energy_tracking.analysis.ticks import Ticks

CONTEXT_S = 8.0  # of stamps on either side, which help to place the window's ticks
UTILIZATION_LAG_S = 0.5  # it reads above 0 for so long after work ends
RANDOM_WALK = 3.0  # how much further the sum of true noise ends than it strays from its own line
SURE = 3.0  # standard errors
UNPAIRED_DRIFT = 0.03  # about 5 K of warming on an A100, as a share of its idle power


@dataclass(frozen=True)
class Idle:
    window: Window
    settle_s: float
    error_w: float  # the standard deviation of the window's average power
    swing_w: float  # how far its most unusual tick is from that average
    power_reading_w: float | None  # what the board's other readout said meanwhile
    source: str = COUNTER
    unsteady_w: float = 0.0  # how far the power of its thirds differs, beyond their noise
    utilization_pct: float | None = None
    graphics_clock_mhz: float | None = None


@dataclass(frozen=True)
class Baseline:
    """The power that is subtracted from a task's."""

    power_w: float
    idles: tuple[Idle, ...] = ()  # of which it is the mean
    drift_w: float = 0.0  # the standard deviation that drift adds, with the sign of the drift


def measure_idle(
    stamps: Rows, telemetry: Rows, start_s: float, end_s: float, settle_s: float, source: str = COUNTER
) -> Idle | None:
    """The idle between two moments. None if the sensor did not tick twice in it, or the counter was reset."""
    stamps = (readout := Readout(source)).mend(between(stamps, start_s - CONTEXT_S, end_s + CONTEXT_S))
    stretch = max(unbroken(stamps, source)[0], key=lambda stretch: len(between(stretch, start_s, end_s)))
    fitted = ticks_of(stretch, source)
    if fitted is None or len((ticks := fitted.between(start_s, end_s)).time_s) < 2:
        return None
    if ticks.power_w.min() <= 0 or any(start_s <= reset.time_s <= end_s for reset in readout.resets):
        return None
    window = Window(*(Stamp(float(ticks.time_s[at]), float(1000 * ticks.energy_j[at])) for at in (0, -1)))
    power_w, telemetry = ticks.power_w, between(telemetry, start_s, end_s)
    # Most of a tick's misplacement is common to both ends, and the rest shows as noise, if there are ticks enough.
    placement_w = window.average_power_w * ticks.error_s / 2 / window.duration_s if source == COUNTER else 0
    return Idle(
        window,
        settle_s,
        error_w=max(_noise_w(ticks), placement_w),
        swing_w=float(np.abs(power_w - window.average_power_w).max()),
        power_reading_w=_mean(telemetry["power_w"]),
        source=source,
        unsteady_w=_unsteady_w(ticks),
        utilization_pct=_mean(between(telemetry, start_s - settle_s + UTILIZATION_LAG_S, end_s)["utilization_pct"]),
        graphics_clock_mhz=_mean(telemetry["graphics_clock_mhz"]),
    )


def _mean(readings: Floats) -> float | None:
    return None if np.isnan(readings).all() else float(np.nanmean(readings))


def _noise_w(ticks: Ticks) -> float:
    """Of the mean power. Scatter that comes from misplaced ticks cancels, but for the two at the ends."""
    time_s, energy_j = ticks.time_s - ticks.time_s[0], ticks.energy_j - ticks.energy_j[0]
    ends_w = math.sqrt(2) * np.std(energy_j - np.polyval(np.polyfit(time_s, energy_j, 1), time_s)) / time_s[-1]
    return float(min(ticks.power_w.std() / math.sqrt(len(time_s) - 1), RANDOM_WALK * ends_w))


def _unsteady_w(ticks: Ticks) -> float:
    if len(ticks.time_s) < 7:
        return 0.0
    edges = np.linspace(0, len(ticks.time_s) - 1, 4).round().astype(int)
    duration_s = np.diff(ticks.time_s[edges])
    power_w = np.diff(ticks.energy_j[edges]) / duration_s
    # From one tick to the next, so that a step in the power does not pass for noise.
    noise_w = np.median(np.abs(np.diff(ticks.power_w))) / math.sqrt(np.diff(edges).min())
    placement_w = power_w.mean() * math.sqrt(2) * ticks.error_s / duration_s.min() if ticks.window_s is None else 0
    return max(0.0, float(np.ptp(power_w) - SURE * math.sqrt(2) * math.hypot(noise_w, placement_w)))


def pair(before: Idle | None, after: Idle | None) -> Baseline | None:
    """Paired idle. The board warms during the work, so neither window alone is its idle power."""
    if before is None or after is None:
        if (only := before or after) is None:
            return None
        power_w = only.window.average_power_w
        return Baseline(power_w, (only,), UNPAIRED_DRIFT * power_w)
    before_w, after_w = before.window.average_power_w, after.window.average_power_w
    drift_w = (after_w - before_w) / math.sqrt(12)  # the truth lies anywhere between the two
    return Baseline((before_w + after_w) / 2, (before, after), drift_w)


def subtracted_error_j(baselines: Sequence[tuple[Baseline, float]]) -> float:
    """The standard deviation of the energy subtracted, given each baseline and the seconds to which it applies."""
    seconds: defaultdict[Idle, float] = defaultdict(float)  # neighbouring pairs share an idle, and so its error
    for baseline, busy_s in baselines:
        for idle in baseline.idles:
            seconds[idle] += busy_s / len(baseline.idles)
    drifts_j = [baseline.drift_w * busy_s for baseline, busy_s in baselines]
    # Drift that keeps one direction adds up. Where it comes and goes, it averages out.
    drift_j = max(abs(sum(drifts_j)), math.hypot(*drifts_j))
    return math.hypot(drift_j, *(idle.error_w * its_s for idle, its_s in seconds.items()))
