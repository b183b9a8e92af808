"""Keeps a long run's trace small. The sums in its segments are made from every reading, whatever is stored."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import numpy as np

from energy_tracking.analysis.data import Rows
from energy_tracking.record.trace import TracePart, to_bytes

WHOLE_BYTES = 25 * 10**6  # of a job's readings, before compression, are stored as they came
READING_EVERY_S = 10.0
POOL_S = 60.0  # for spans and telemetry
THINNED_PART_S = 6 * 3600.0


class TraceFiles:
    """Turns one process's parts into files: whole until its share is spent, and thinned from then on."""

    def __init__(self) -> None:
        self._bytes = 0
        self._growing: dict[str, TracePart] = {}  # by segment

    def add(self, part: TracePart, task_names: Sequence[str], ranks: int = 1) -> tuple[str, Callable[[], bytes]]:
        """The file's name and content. A thinned file is written again, longer, with each part that joins it."""
        self._bytes += part.size_bytes
        if self._bytes * ranks <= WHOLE_BYTES:
            return part.file_name, functools.partial(part.to_bytes, task_names)
        readings, spans, telemetry = part.rows()
        thinned = self._growing.pop(part.segment_id, None) or TracePart(part.segment_id, part.number)
        thinned.add(_sparse(readings, READING_EVERY_S), _pooled(spans), _sparse(telemetry, POOL_S))
        rows = thinned.rows()
        age_s = max(np.ptp(each) if len(each) else 0 for each in (rows[0]["time_s"], rows[1]["end_s"]))
        if part.is_full and age_s < THINNED_PART_S:  # a part that is not full is its segment's last
            self._growing[part.segment_id] = joined = TracePart(thinned.segment_id, thinned.number)
            joined.add(*rows)
        return thinned.file_name, functools.partial(to_bytes, *rows, task_names, thinned=True)


def _sparse(rows: Rows, every_s: float) -> Rows:
    """The last of each interval."""
    return rows.compress(np.diff(rows["time_s"] // every_s, append=np.inf) > 0)


def _pooled(spans: Rows) -> Rows:
    """One span for each task and interval, from its first start to its last end, with their counts added."""
    if not len(spans):
        return spans
    spans = spans[np.lexsort((spans["end_s"], spans["task"]))]
    new = (np.diff(spans["task"], prepend=-1) != 0) | (np.diff(spans["end_s"] // POOL_S, prepend=-np.inf) != 0)
    firsts = np.flatnonzero(new)
    pooled = spans[np.r_[firsts[1:], len(spans)] - 1]
    for name in ("start_s", "host_start_s"):
        pooled[name] = np.minimum.reduceat(spans[name], firsts)
    for name in ("invocations", "samples"):
        pooled[name] = np.add.reduceat(spans[name], firsts)
    return np.sort(pooled, order="end_s")
