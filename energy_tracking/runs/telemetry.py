"""A device's readings: as points by time, and as their means over a run's work."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence

import numpy as np

from energy_tracking.analysis.data import TELEMETRY, Floats, Rows, Window
from energy_tracking.record import gpus
from energy_tracking.record.chart_data import CHARTED_READINGS, TelemetryPoint
from energy_tracking.record.provenance.environment import clock_zero_unix_s

AT_WORK = ("power_throttled",)  # readings that mean nothing at rest
MIN_READINGS, MAX_UNCLAIMED = 3, 3600
LOOKS_BACK_S = 1.0  # a reading of utilisation may cover so long before it
TELEMETRY_GAP_SHARE = 0.01  # of the run's age, so a short run gets every reading and a week about 1,000


class _Odometer:
    """A counter's rise, summed over a run's segments."""

    def __init__(self) -> None:
        self.energy_j = 0.0
        self._counter_mj: float | None = None

    def add(self, readings: Rows) -> Floats:
        """The energy so far at each."""
        counter_mj = readings["energy_mj"]
        if not len(readings):
            return counter_mj
        rise_mj = np.diff(counter_mj, prepend=counter_mj[0] if self._counter_mj is None else self._counter_mj)
        energy_j: Floats = self.energy_j + np.cumsum(rise_mj) / 1000
        self._counter_mj, self.energy_j = float(counter_mj[-1]), float(energy_j[-1])
        return energy_j

    def restart(self) -> None:
        """Leave out the time until the next segment."""
        self._counter_mj = None


class TelemetryChart:
    """One device's points. They hold the cumulative energy too, which stays true however they are thinned."""

    def __init__(self, gpu: str) -> None:
        self._gpu = gpu
        self._step = 0
        self._first_s, self._due_s = math.inf, -math.inf
        self._odometer = _Odometer()

    def add(self, readings: Rows, telemetry: Rows, closing: bool) -> list[TelemetryPoint]:
        energy_j, points = self._odometer.add(readings), []
        for index, time_s in enumerate(telemetry["time_s"].tolist()):
            if time_s < self._due_s and not (closing and index == len(telemetry) - 1):
                continue
            self._first_s = min(self._first_s, time_s)
            self._due_s = time_s + TELEMETRY_GAP_SHARE * (time_s - self._first_s)
            values = {name: float(telemetry[name][index]) for name in CHARTED_READINGS}
            if len(readings):
                values["energy_j"] = float(np.interp(time_s, readings["time_s"], energy_j))
            at_ms = round(1000 * (clock_zero_unix_s() + time_s))
            known = {name: value for name, value in values.items() if not math.isnan(value)}
            points += [TelemetryPoint(self._gpu, name, value, self._step, at_ms) for name, value in known.items()]
            self._step += 1
        if closing:
            self._odometer.restart()
        return points


class TelemetryMeans:
    """The means of one device's readings while a run's work went on: with its gaps, and without our waits for idle."""

    def __init__(self) -> None:
        self._unclaimed: Rows = np.empty(0, TELEMETRY)  # since the work last went on. They count if more follows
        self._sums: dict[str, float] = {}
        self._counts: Counter[str] = Counter()

    @property
    def values(self) -> dict[str, float]:
        """Work that was too short for any reading has the next one's temperature and clock, but no utilisation."""
        after = {name: float(column[0]) for name, column in _columns(self._unclaimed[:1]).items() if len(column)}
        after.pop("utilization_pct", None)
        means = after | {name: total / self._counts[name] for name, total in self._sums.items()}
        if self._counts["utilization_pct"] >= MIN_READINGS:
            means["working_pct"] = means["utilization_pct"]  # which findings may rely on
        return means

    def add(self, telemetry: Rows) -> None:
        self._unclaimed = np.concatenate([self._unclaimed[-MAX_UNCLAIMED:], telemetry])

    def claim(self, start_s: float, end_s: float, waits: Sequence[Window]) -> None:
        """Count the readings of work that began at one moment, and has gone on until another."""
        is_claimed = self._unclaimed["time_s"] <= end_s
        claimed, self._unclaimed = self._unclaimed[is_claimed], self._unclaimed[~is_claimed]
        rests_s = [(-math.inf, start_s), *((wait.start.time_s, wait.end.time_s) for wait in waits)]
        columns = _columns(_outside(claimed, rests_s))
        columns["utilization_pct"] = _columns(_outside(claimed, rests_s, LOOKS_BACK_S))["utilization_pct"]
        for name, column in columns.items():
            if len(column):
                self._sums[name] = self._sums.get(name, 0.0) + float(column.sum())
                self._counts[name] += len(column)


class LimitInForce:
    """The power limit under which most of a run's work was done. A mean could be a limit that was never set."""

    def __init__(self) -> None:
        self._unclaimed: Rows = np.empty(0, TELEMETRY)
        self._at_work: Counter[float] = Counter()
        self._latest_w: float | None = None

    @property
    def values(self) -> dict[str, float]:
        """Work that was too short for a reading of its own has the last one before its end."""
        limit_w = self._at_work.most_common(1)[0][0] if self._at_work else self._latest_w
        return {} if limit_w is None else {"power_limit_w": limit_w}

    def add(self, telemetry: Rows) -> None:
        known = telemetry[~np.isnan(telemetry["power_limit_w"])]
        self._unclaimed = np.concatenate([self._unclaimed[-MAX_UNCLAIMED:], known])

    def claim(self, start_s: float, end_s: float) -> None:
        """Count the readings of work that began at one moment, and has gone on until another."""
        is_claimed = self._unclaimed["time_s"] <= end_s
        claimed, self._unclaimed = self._unclaimed[is_claimed], self._unclaimed[~is_claimed]
        if len(claimed):
            self._latest_w = float(claimed["power_limit_w"][-1])
        is_at_work = (claimed["time_s"] > start_s) & (claimed["utilization_pct"] != 0)
        self._at_work.update(claimed["power_limit_w"][is_at_work].tolist())


def _outside(telemetry: Rows, periods_s: Sequence[tuple[float, float]], lasting_s: float = 0.0) -> Rows:
    """Leave out the readings of those periods, and of so long after each."""
    for start_s, end_s in periods_s:
        telemetry = telemetry[(telemetry["time_s"] < start_s) | (telemetry["time_s"] > end_s + lasting_s)]
    return telemetry


def _columns(telemetry: Rows) -> dict[str, Floats]:
    working = telemetry[telemetry["utilization_pct"] != 0]
    columns = {name: telemetry[name] for name in gpus.READINGS} | {name: working[name] for name in AT_WORK}
    return {name: column[~np.isnan(column)] for name, column in columns.items()}
