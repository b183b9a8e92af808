"""Updates from power readings, for a GPU whose counter is missing or unfit.

A reading is the mean power over a window that ends at its update. The window may be a quarter of the time between
updates, or ten times that time, so attribution learns it.
"""

from __future__ import annotations

import math

import numpy as np

from energy_tracking.analysis.data import Rows
from energy_tracking.analysis.readout import COUNTER, USUAL_PERIOD_S
from energy_tracking.analysis.updates import JITTER_S, Changes, SensorUpdates, fit_updates, periodic_changes

WINDOWS_S = np.geomspace(0.01, 1.0, 21).tolist()  # from the shortest on record to the longest
STATED = 3.0  # the log likelihood that a device's own word for its window is worth
MAX_PERIOD_S = 1.0
RELAYED_S = 0.098  # the sampler's own gaps are all shorter
MIN_CHANGES = 8  # from which to learn the period
MAX_UNPLACED_PERIODS = 4
LATE = 0.3  # of a period: how overdue a change must be before the reading is taken to have repeated


def possible_windows(stated_s: float | None) -> dict[float, float]:
    """Give the log likelihood of each length of window, before any reading is seen."""
    return dict.fromkeys(WINDOWS_S, 0.0) | ({stated_s: STATED} if stated_s else {})


def updates_of(readings: Rows, source: str) -> SensorUpdates | None:
    return fit_updates(readings) if source == COUNTER else sample_updates(readings)


def sample_updates(readings: Rows) -> SensorUpdates | None:
    """None if there are not three."""
    if len(readings) < 2:
        return None
    changes = _relayed(readings) or periodic_changes(readings, readings["power_w"])
    if changes is None or _has_dropped_repeats(changes, readings):
        changes = _changes(readings)
    update_s, power_w, period_s, error_s = changes
    energy_j = np.r_[0, np.cumsum(power_w[1:] * np.diff(update_s))]
    return SensorUpdates(update_s, energy_j, period_s, error_s, window_s=period_s) if len(update_s) > 2 else None


def _has_dropped_repeats(changes: Changes, readings: Rows) -> bool:
    """Say whether a rhythm leaves some of the time out. It places only new values, and a resting GPU repeats one."""
    gaps_s = np.diff(np.r_[readings["time_s"][0], changes.time_s, readings["time_s"][-1]])
    read_gap_s = float(np.diff(readings["time_s"]).max())
    return bool(gaps_s.max() > MAX_UNPLACED_PERIODS * max(changes.period_s, read_gap_s))


def _relayed(readings: Rows) -> Changes | None:
    """Readings that come no faster than a GPU updates are a program's, and each is a reading of its own."""
    if (period_s := float(np.median(np.diff(readings["time_s"])))) < RELAYED_S:
        return None
    # The GPU took it at its last update, and the program at some moment of its run.
    error_s = math.hypot(USUAL_PERIOD_S, float(readings["query_latency_s"].mean())) / math.sqrt(12)
    return Changes(readings["time_s"], readings["power_w"], period_s, error_s)


def _changes(readings: Rows) -> Changes:
    """For readings that repeat or keep no rhythm: an update for each new one, and for each period that it lasts."""
    time_s, power_w = readings["time_s"], readings["power_w"]
    changed, gap_s = np.r_[True, np.diff(power_w) != 0], np.diff(time_s, prepend=time_s[0])
    learned = changed.sum() > MIN_CHANGES
    period_s = min(float(np.median(np.diff(time_s[changed]))), MAX_PERIOD_S) if learned else USUAL_PERIOD_S
    bracket_s = np.minimum(gap_s, period_s)[changed]
    changed_s = (time_s[changed] - bracket_s / 2)[np.cumsum(changed) - 1]
    repeats = np.floor((time_s - changed_s) / period_s - LATE).clip(0)
    update_s, first = np.unique(changed_s + repeats * period_s, return_index=True)
    return Changes(update_s, power_w[first], period_s, max(JITTER_S, math.sqrt(np.mean(bracket_s**2) / 12)))
