"""The conditions in which each task ran: how warm the board was, and whether it was asleep."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from energy_tracking.analysis.data import Floats, Rows
from energy_tracking.analysis.idle import SURE, Idle, is_asleep, measure_idle
from energy_tracking.analysis.samples import ticks_of
from energy_tracking.analysis.states import Pieces, by_task

STEP_S = 0.05  # at which a block's conditions are laid out
WAKING_RISE = 0.15  # of a sleeping board's power; waking adds 70% or more on the boards on record
STEADY = 0.05  # of a pause's power
BIN_S, MIN_PAUSE_S = 0.25, 0.5


@dataclass(frozen=True)
class Conditions:
    """Means over a task's time, so that they hold however its sums are scaled."""

    asleep_share: float = 0.0
    temperature_c: float | None = None  # while the board was awake


class ConditionTracker:
    """Follows one board from block to block."""

    def __init__(self, source: str, settle_s: float | None, quiet_pct: float, lacks_idle: bool) -> None:
        """With no `settle_s`, no idle power is wanted. `quiet_pct` is the board's utilisation when it is idle.

        On a board that shows no P-state, a pause can only stand in for an idle that it lacks.
        """
        self._lacks_idle = lacks_idle
        self.pauses: dict[bool, Idle] = {}  # the latest in each state
        self._source, self._settle_s, self._quiet_pct = source, settle_s, quiet_pct
        self._sums: dict[int, Floats] = {}  # by task: seconds in all, asleep, awake at a known temperature; degrees
        self._worked_s = -math.inf

    def of(self, task: int) -> Conditions:
        if (sums := self._sums.get(task)) is None or not sums[0]:
            return Conditions()
        busy_s, asleep_s, known_s, degree_s = sums.tolist()
        return Conditions(asleep_s / busy_s, degree_s / known_s if known_s > 0 else None)

    def add(self, stamps: Rows, telemetry: Rows, pieces: Pieces, start_s: float, end_s: float) -> None:
        """One block. The rows reach beyond it on either side."""
        if self._settle_s is None or not len(telemetry):
            return
        self._find_pauses(stamps, telemetry, pieces.end_s, end_s, self._settle_s)
        pieces = pieces.clipped(start_s, end_s)
        if not pieces.duration_s.any():
            return
        edge_s = np.linspace(start_s, end_s, math.ceil((end_s - start_s) / STEP_S) + 1)
        middle_s = (edge_s[1:] + edge_s[:-1]) / 2
        asleep = self._asleep(stamps, telemetry, middle_s)
        known = telemetry[~np.isnan(telemetry["temperature_c"])]
        awake = (1 - asleep) * bool(len(known))
        degrees = awake * np.interp(middle_s, known["time_s"], known["temperature_c"]) if len(known) else awake
        running = [np.r_[0, np.cumsum(rate * np.diff(edge_s))] for rate in (1, asleep, awake, degrees)]
        by_piece = np.array([np.diff(np.interp([pieces.start_s, pieces.end_s], edge_s, each).T) for each in running])
        for task, rows in by_task(pieces.task).items():
            self._sums[task] = self._sums.get(task, 0) + by_piece[:, rows].sum(axis=(1, 2))

    def _asleep(self, stamps: Rows, telemetry: Rows, time_s: Floats) -> Floats:
        """1 or 0 at each time. Clocks are read once a second, so power tells when they changed."""
        asleep = np.interp(time_s, telemetry["time_s"], is_asleep(telemetry))
        changing = (asleep > 0) & (asleep < 1)
        if not changing.any() or (ticks := ticks_of(stamps, self._source)) is None:
            return np.asarray(asleep == 1, float)
        tick_s, power_w = ticks.time_s[1:], ticks.power_w
        sleep_w = np.median(np.interp(telemetry["time_s"][is_asleep(telemetry)], tick_s, power_w))
        # A reading that lags shows a rise only at the next tick.
        low = np.maximum(power_w, np.r_[power_w[1:], 0] * bool(ticks.window_s)) < (1 + WAKING_RISE) * sleep_w
        return np.asarray(np.where(changing, low[np.searchsorted(tick_s[:-1], time_s)], asleep), float)

    def _find_pauses(self, stamps: Rows, telemetry: Rows, ends_s: Floats, until_s: float, settle_s: float) -> None:
        """Measures the board wherever it has settled with no work, once after each stretch of work and each change."""
        time_s, asleep = telemetry["time_s"], is_asleep(telemetry)
        quiet = telemetry["utilization_pct"] <= self._quiet_pct
        work_s = np.sort(np.r_[self._worked_s, time_s[~quiet], ends_s])
        worked_s = work_s[np.searchsorted(work_s, time_s, side="right") - 1]
        self._worked_s = float(work_s[work_s <= until_s].max())
        settled = np.flatnonzero((time_s > worked_s + settle_s) & (~np.isnan(telemetry["pstate"]) | self._lacks_idle))
        for run in np.split(settled, 1 + np.flatnonzero((np.diff(settled) > 1) | np.diff(asleep[settled]))):
            if not len(run) or time_s[run[0]] > until_s:
                continue
            state, since_s = bool(asleep[run[0]]), worked_s[run[0]] + settle_s
            if state not in self.pauses or self.pauses[state].window.end.time_s < since_s:
                pause = self._steady(stamps, telemetry[run], since_s)
                self.pauses |= {state: pause} if pause else {}

    def _steady(self, stamps: Rows, readings: Rows, since_s: float) -> Idle | None:
        """The idle around the middle one of those readings, for as long as power holds."""
        if (ticks := ticks_of(stamps, self._source)) is None:
            return None
        first_s, middle_s, last_s = readings["time_s"][[0, len(readings) // 2, -1]]
        edge_s = np.arange(max(first_s - 1, since_s, ticks.time_s[0]), min(last_s + 1, ticks.time_s[-1]), BIN_S)
        power_w = np.diff(np.interp(edge_s, ticks.time_s, ticks.energy_j)) / BIN_S
        if not len(inside_w := power_w[(edge_s[1:] > first_s) & (edge_s[:-1] < last_s)]):
            return None
        off = np.abs(power_w / np.median(inside_w) - 1) > STEADY + SURE * math.sqrt(2) * ticks.error_s / BIN_S
        # A bin next to a change may hold a little of it.
        start_s = float((edge_s[1:][off & (edge_s[1:] < middle_s)] + BIN_S / 2).max(initial=edge_s[0]))
        end_s = float((edge_s[:-1][off & (edge_s[1:] >= middle_s)] - BIN_S / 2).min(initial=edge_s[-1]))
        return (
            measure_idle(stamps, readings, start_s, end_s, 0, self._source) if end_s - start_s > MIN_PAUSE_S else None
        )
