"""Energy counters that wrap."""

from __future__ import annotations

import time

MAX_POWER_W = 5000.0  # beyond any package or GPU


class WrappingCounter:
    """Gives a count that goes on rising. It must be read more often than it wraps, which takes minutes."""

    def __init__(self, range_counts: int | None, j_per_count: float) -> None:
        self._range, self._j_per_count = range_counts, j_per_count
        self._carried = 0
        self._last: tuple[int, float] | None = None

    def energy_mj(self, count: int) -> float:
        now_s = time.perf_counter()
        last, last_s = self._last or (count, now_s)
        if self._range and count < last <= self._range:
            # A fall that no wrap could explain is a reset. It is passed on, and the analysis flags it.
            rise_j = (count + self._range - last) * self._j_per_count
            self._carried += self._range if rise_j <= MAX_POWER_W * max(1.0, now_s - last_s) else 0
        self._last = count, now_s
        return 1000 * (count + self._carried) * self._j_per_count
