"""Makes one unbroken series of a sensor's raw readings, from its counter or from its power readings."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from energy_tracking.analysis.data import READING, Rows

COUNTER, POWER_SAMPLES = "counter", "power_samples"
RECENT_READINGS = 32  # about two seconds, whose power bridges a reset
USUAL_PERIOD_S = 0.1
STALL_S = 0.125  # between two reads, which is more than any that is planned: the job held the interpreter
FROZEN_S = 2.0
BRIEFLY_FROZEN_UPDATES = 3
MAX_POWER_GAP_S = 2.0  # unlike a counter, a power reading remembers nothing of the time between reads


class Reset(NamedTuple):
    """A moment at which the counter fell, and what was put in its place."""

    time_s: float
    fall_j: float
    error_j: float  # the standard deviation of the energy that was put in its place


class Readout:
    """Turns a sensor's raw readings, as they come, into a count of energy that never falls."""

    def __init__(self, source: str) -> None:
        self.source = source
        self.resets: list[Reset] = []
        self._recent: Rows = np.empty(0, READING)
        self._offset_mj = 0.0

    def mend(self, raw: Rows) -> Rows:
        """Give the readings that succeeded, with an `energy_mj` that carries on from the last ones and never falls."""
        column = "energy_mj" if self.source == COUNTER else "power_w"
        known, raw = len(self._recent), raw.compress(~np.isnan(raw[column]))
        if not len(raw):
            return raw
        readings = np.concatenate([self._recent, raw])
        if self.source == COUNTER:
            readings["energy_mj"][known:] += self._offset_mj
            for at in np.flatnonzero(np.diff(readings["energy_mj"]) < 0):
                self._bridge(readings[max(0, at - RECENT_READINGS + 1) : at + 1], readings[at + 1 :])
        else:
            rise_mj = 1000 * readings["power_w"][1:] * np.diff(readings["time_s"]).clip(max=MAX_POWER_GAP_S)
            readings["energy_mj"] = (readings["energy_mj"][0] if known else 0) + np.r_[0, np.cumsum(rise_mj)]
        self._recent = readings[-RECENT_READINGS:].copy()
        return readings[known:]

    def _bridge(self, before: Rows, after: Rows) -> None:
        power_w = np.ptp(before["energy_mj"]) / 1000 / max(np.ptp(before["time_s"]), USUAL_PERIOD_S)
        gap_s, fall_mj = after["time_s"][0] - before["time_s"][-1], before["energy_mj"][-1] - after["energy_mj"][0]
        after["energy_mj"] += (shift_mj := fall_mj + 1000 * power_w * gap_s)
        self._offset_mj += shift_mj
        self.resets.append(Reset(after["time_s"][0], fall_mj / 1000, power_w * max(gap_s, USUAL_PERIOD_S) / 2))


def unbroken(readings: Rows, source: str) -> tuple[list[Rows], float]:
    """The stretches in which the sensor kept count, and the longest time for which a counter stood still."""
    time_s = readings["time_s"]
    if source == POWER_SAMPLES or len(readings) < 2:
        return np.split(readings, np.flatnonzero(np.diff(time_s) > MAX_POWER_GAP_S) + 1), 0.0
    first = np.flatnonzero(np.r_[True, np.diff(readings["energy_mj"]) != 0])  # the first and last read of each value
    last = np.r_[first[1:], len(readings)] - 1
    still_s, rise_mj = time_s[last] - time_s[first], np.diff(readings["energy_mj"][first])
    frozen = still_s > FROZEN_S
    if len(rise_mj) > 1:
        # A brief stop loses nothing if the next update makes up for it.
        usual_s = max(float(np.median(np.diff(time_s[first]))), USUAL_PERIOD_S)
        frozen[1:-1] |= (still_s[1:-1] > BRIEFLY_FROZEN_UPDATES * usual_s) & (rise_mj[1:] < 2 * rise_mj[:-1])
    bounds = zip(np.r_[0, last[frozen] + 1], np.r_[first[frozen] + 1, len(readings)], strict=True)
    return [readings[start:end] for start, end in bounds], float(still_s[frozen].max(initial=0))
