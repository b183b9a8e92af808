"""A device's readings, as points by time."""

from __future__ import annotations

import math
import time

import numpy as np

from energy_tracking.analysis.data import Rows
from energy_tracking.trackers.base import Metric
from energy_tracking.trackers.keys import READINGS, reading_key

MAX_TELEMETRY_GAP_S = 60.0
TELEMETRY_GAP_SHARE = 0.01  # of the run's age, so a short run gets every reading and a long one few


class TelemetryChart:
    """It holds the cumulative energy too, which stays true however the points are thinned."""

    def __init__(self, gpu: int) -> None:
        self._gpu = gpu
        self._step = 0
        self._first_s, self._due_s = math.inf, -math.inf
        self._counter_mj: float | None = None
        self._energy_j = 0.0

    def add(self, stamps: Rows, telemetry: Rows) -> list[Metric]:
        energy_j = self._accumulate(stamps)
        metrics = []
        for row in telemetry:
            if (time_s := float(row["time_s"])) < self._due_s:
                continue
            self._first_s = min(self._first_s, time_s)
            self._due_s = time_s + min(MAX_TELEMETRY_GAP_S, TELEMETRY_GAP_SHARE * (time_s - self._first_s))
            values = {name: float(row[name]) for name in READINGS if not math.isnan(row[name])}
            if len(stamps):
                values["energy_j"] = float(np.interp(time_s, stamps["time_s"], energy_j))
            timestamp_ms = round(1000 * (time.time() - time.perf_counter() + time_s))
            metrics += [Metric(reading_key(self._gpu, name), values[name], self._step, timestamp_ms) for name in values]
            self._step += 1
        return metrics

    def _accumulate(self, stamps: Rows) -> list[float]:
        if not len(stamps):
            return []
        counter_mj = stamps["energy_mj"]
        rise_mj = np.diff(counter_mj, prepend=counter_mj[0] if self._counter_mj is None else self._counter_mj)
        energy_j: list[float] = (self._energy_j + np.cumsum(rise_mj.clip(0)) / 1000).tolist()  # a fall is a reset
        self._counter_mj, self._energy_j = float(counter_mj[-1]), energy_j[-1]
        return energy_j
