"""A device's readings: as points by time, and as their means over a pair."""

from __future__ import annotations

import math
from collections import Counter

import numpy as np

from energy_tracking.analysis.data import Floats, Rows
from energy_tracking.record import boards
from energy_tracking.record.chart_data import CHARTED_READINGS, Reading
from energy_tracking.record.provenance.environment import clock_zero_unix_s

AT_WORK = ("power_limit_w", "power_throttled")  # readings that mean nothing at rest
MIN_READINGS, MAX_UNCLAIMED = 3, 3600
TELEMETRY_GAP_SHARE = 0.01  # of the run's age, so a short run gets every reading and a week about 1,000


class _Odometer:
    def __init__(self) -> None:
        self.energy_j = 0.0
        self._counter_mj: float | None = None

    def add(self, stamps: Rows) -> Floats:
        """The energy so far at each."""
        counter_mj = stamps["energy_mj"]
        if not len(stamps):
            return counter_mj
        rise_mj = np.diff(counter_mj, prepend=counter_mj[0] if self._counter_mj is None else self._counter_mj)
        energy_j: Floats = self.energy_j + np.cumsum(rise_mj) / 1000
        self._counter_mj, self.energy_j = float(counter_mj[-1]), float(energy_j[-1])
        return energy_j

    def restart(self) -> None:
        """Each pair has a count of its own."""
        self._counter_mj = None


class TelemetryChart:
    """It holds the cumulative energy too, which stays true however the points are thinned."""

    def __init__(self, board: str) -> None:
        self._board = board
        self._step = 0
        self._first_s, self._due_s = math.inf, -math.inf
        self._odometer = _Odometer()

    def add(self, stamps: Rows, telemetry: Rows, closing: bool) -> list[Reading]:
        energy_j, readings = self._odometer.add(stamps), []
        for index, time_s in enumerate(telemetry["time_s"].tolist()):
            if time_s < self._due_s and not (closing and index == len(telemetry) - 1):
                continue
            self._first_s = min(self._first_s, time_s)
            self._due_s = time_s + TELEMETRY_GAP_SHARE * (time_s - self._first_s)
            values = {name: float(telemetry[name][index]) for name in CHARTED_READINGS}
            if len(stamps):
                values["energy_j"] = float(np.interp(time_s, stamps["time_s"], energy_j))
            at_ms = round(1000 * (clock_zero_unix_s() + time_s))
            known = {name: value for name, value in values.items() if not math.isnan(value)}
            readings += [Reading(self._board, name, value, self._step, at_ms) for name, value in known.items()]
            self._step += 1
        if closing:
            self._odometer.restart()
        return readings


class Gauge:
    """One pair's. Its total is rough, but fresh: the ledger's lags by a block, or by the whole of a long call."""

    def __init__(self) -> None:
        self.total_j = 0.0
        self.busy_until_s: float | None = None
        self._odometer = _Odometer()
        self._began_s = math.inf
        self._unclaimed: Rows | None = None  # readings since a task last ran, which count if another follows
        self._sums: dict[str, float] = {}
        self._counts: Counter[str] = Counter()

    @property
    def means(self) -> dict[str, float]:
        means = {name: total / self._counts[name] for name, total in self._sums.items()}
        return {
            name: mean for name, mean in means.items() if name != "working_pct" or self._counts[name] >= MIN_READINGS
        }

    def add(self, stamps: Rows, telemetry: Rows, busy_until_s: float | None) -> None:
        """`busy_until_s` is None if no task has run since the last time."""
        energy_j = self._odometer.add(stamps)
        if busy_until_s is not None and len(stamps):
            self.total_j = max(self.total_j, float(np.interp(busy_until_s, stamps["time_s"], energy_j)))
        self.busy_until_s = busy_until_s or self.busy_until_s
        working = telemetry[telemetry["utilization_pct"] != 0]
        columns = {name: telemetry[name] for name in boards.READINGS} | {name: working[name] for name in AT_WORK}
        for name, column in (columns | {"working_pct": self._during_work(telemetry, busy_until_s)}).items():
            if len(values := column[~np.isnan(column)]):
                self._sums[name] = self._sums.get(name, 0.0) + float(values.sum())
                self._counts[name] += len(values)

    def _during_work(self, telemetry: Rows, busy_until_s: float | None) -> Floats:
        """Utilisation between the first task and the latest. A reading looks back, so the first ones are left out."""
        rows = telemetry if self._unclaimed is None else np.concatenate([self._unclaimed[-MAX_UNCLAIMED:], telemetry])
        if busy_until_s is not None:
            self._began_s = min(self._began_s, busy_until_s)
        claimed = rows["time_s"] <= (busy_until_s or -math.inf)
        self._unclaimed = rows[~claimed]
        return rows["utilization_pct"][claimed & (rows["time_s"] > self._began_s)]
