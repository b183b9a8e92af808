"""Finds the times at which a GPU was at rest. Waits, pauses and quiet that is seen in passing all use this one rule.

A GPU is at rest once its power has held steady with no work for a moment. If its clocks are higher than any at which
it is known to rest, they may be the plateau that follows work. That is steady too, so it must first be outlasted.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from energy_tracking.analysis.data import Floats, Mask, Rows, between
from energy_tracking.analysis.idle import BUSY_PCT, SURE, UNSETTLED, Idle, is_asleep, measure_idle
from energy_tracking.analysis.readout import Readout, unbroken
from energy_tracking.analysis.samples import updates_of

BIN_S = 0.2  # over which power is judged
READING_GAP_S = 1.0  # between two readings of utilisation, in which power alone tells


@dataclass(frozen=True)
class IdleRule:
    """How long a GPU must be left alone before it shows its idle power, and for how long that is then measured."""

    resting_mhz: float = 0.0  # the highest clock at which this GPU is known to rest
    settle_s: float = 0.3  # an H100 takes 0.2 s
    lingering_s: float = 1.0  # after a call. An RTX 3090 draws 4 to 8% more for that long, whatever its clocks show
    plateau_s: float = 3.5  # an A100's or a GeForce's clocks stay up for 1 to 4 s
    idle_s: float = 1.0  # on real H100s this is as good as 3 s

    @classmethod
    def of(cls, resting_mhz: float) -> IdleRule:
        """Make the rule for a GPU. One that rests at any clock is known to settle at once."""
        return cls(resting_mhz, lingering_s=0.0) if resting_mhz == math.inf else cls(resting_mhz)

    def is_raised(self, telemetry: Rows) -> Mask:
        """Say of each reading whether its clock may be a plateau's. One that is unknown may."""
        return np.asarray(np.nan_to_num(telemetry["graphics_clock_mhz"], nan=np.inf) > self.resting_mhz)

    def having_seen(self, idle: Idle) -> IdleRule:
        """Learn from an idle at which clock the GPU rests when it is awake."""
        if idle.asleep or not idle.is_quiet or not idle.graphics_clock_mhz:
            return self
        return replace(self, resting_mhz=(1 + UNSETTLED) * idle.graphics_clock_mhz)


def find_idles(
    readings: Rows, telemetry: Rows, source: str, rule: IdleRule, start_s: float, end_s: float, in_call: bool = False
) -> list[Idle]:
    """Find each time of rest between two moments, between which no tracked call began or ended.

    A pause `in_call` only stands in for an idle that is lacking, so it may be shorter, and may follow straight on the
    GPU's waking, as when a program has made its context and loads its data.
    """
    idles, least_s = [], rule.idle_s / 2 if in_call else rule.idle_s
    for statuses, has_just_woken in _quiet_statuses(between(telemetry, start_s, end_s)):
        on_plateau = rule.is_raised(statuses).any() and not (in_call and has_just_woken)
        settle_s = rule.plateau_s if on_plateau else rule.settle_s
        first_s, last_s = statuses["time_s"][[0, -1]]
        earliest_s, latest_s = max(start_s, first_s - READING_GAP_S), min(end_s, last_s + READING_GAP_S)
        if latest_s - earliest_s < settle_s + least_s:
            continue
        from_s, until_s = _steady_time(readings, source, statuses, earliest_s, latest_s)
        settled_s = max(from_s + settle_s, start_s + rule.lingering_s)
        if until_s - settled_s >= least_s:
            idle = measure_idle(readings, telemetry, settled_s, until_s, settle_s, source)
            if idle and idle.is_quiet and idle.utilization_pct is not None:
                idles.append(idle)
    return idles


def is_resting(telemetry: Rows) -> bool:
    """Say whether all those readings show no work, and one state."""
    return any(len(statuses) == len(telemetry) for statuses, _ in _quiet_statuses(telemetry))


def _quiet_statuses(telemetry: Rows) -> Iterator[tuple[Rows, bool]]:
    """Yield each series of readings that show no work and one state, and whether the GPU slept until then."""
    unused = telemetry["utilization_pct"] <= BUSY_PCT
    quiet = unused.copy()
    quiet[1:-1] |= unused[:-2] & unused[2:]  # a resting GPU shows some use now and then, so power judges a lone one
    clock_mhz, contexts = (np.nan_to_num(telemetry[name]) for name in ("graphics_clock_mhz", "contexts"))
    asleep = is_asleep(telemetry)
    changes = (np.abs(np.diff(clock_mhz)) > UNSETTLED * clock_mhz[1:]) | (np.diff(contexts) != 0)
    changes |= np.diff(quiet) | np.diff(asleep)
    for rows in np.split(np.arange(len(telemetry)), 1 + np.flatnonzero(changes)):
        if len(rows) > 1 and quiet[rows[0]]:
            yield telemetry[rows], bool(rows[0] and asleep[rows[0] - 1])


def _steady_time(readings: Rows, source: str, statuses: Rows, start_s: float, end_s: float) -> tuple[float, float]:
    """Return the longest time in which power held the level that it had during those readings. It may be empty."""
    nearby = Readout(source).mend(between(readings, start_s - READING_GAP_S, end_s + READING_GAP_S))
    if (updates := updates_of(max(unbroken(nearby, source)[0], key=len), source)) is None:
        return start_s, start_s
    start_s, end_s = max(start_s, updates.time_s[0]), min(end_s, updates.time_s[-1])
    edge_s = np.linspace(start_s, end_s, max(1, round((end_s - start_s) / BIN_S)) + 1)
    during = (edge_s[1:] > statuses["time_s"][0]) & (edge_s[:-1] < statuses["time_s"][-1])
    if end_s <= start_s or not during.any():
        return start_s, start_s
    power_w = np.diff(np.interp(edge_s, updates.time_s, updates.energy_j)) / np.diff(edge_s)
    level_w = np.median(power_w[during])  # not the mean, as a job's set-up makes short bursts
    slack = UNSETTLED + SURE * math.sqrt(2) * updates.error_s / BIN_S * (updates.window_s is None)
    return _longest(edge_s, np.abs(power_w - level_w) <= slack * level_w)


def _longest(edge_s: Floats, steady: Mask) -> tuple[float, float]:
    firsts, ends = np.flatnonzero(np.diff(steady, prepend=False, append=False)).reshape(-1, 2).T
    if not len(firsts):
        return edge_s[0], edge_s[0]
    longest = np.argmax(ends - firsts)
    # A bin next to a later change may hold a little of it. At the start, settling sees to that.
    return float(edge_s[firsts[longest]]), float(edge_s[ends[longest]] - BIN_S / 2 * (ends[longest] < len(steady)))
