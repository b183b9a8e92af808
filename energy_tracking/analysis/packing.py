"""Packs calls that come far faster than a sensor can see, so that memory does not follow their rate."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from energy_tracking.analysis.data import Indices, Rows

CELL_S = 0.002  # about as well as an update is placed
CROWD = 4  # spans in a cell


def packed(spans: Rows, watched_starts_s: Sequence[float] = ()) -> Rows:
    """In each crowded cell, a task's spans become one. It has their counts, and lasts as long as they did together.

    `spans` are in the order of their ends. The first and the last stay, as a total runs from the one to the other.
    So do those that started on the host at `watched_starts_s`, whose callers want to know their own costs.
    """
    may_join = (spans["end_s"] - spans["start_s"] < CELL_S) & ~np.isin(spans["host_start_s"], watched_starts_s)
    brief = 1 + np.flatnonzero(may_join[1:-1])
    start_s, end_s = spans["start_s"][brief], spans["end_s"][brief]
    cell = np.cumsum(np.diff(end_s // CELL_S, prepend=-np.inf) != 0)
    overlaps = np.bincount(cell[1:], start_s[1:] < end_s[:-1], minlength=cell.max(initial=0) + 1)  # as nested tasks do
    crowded = ((np.bincount(cell, minlength=1) >= CROWD) & (overlaps == 0))[cell]
    if not crowded.any():
        return spans
    # With named columns, `take` is faster than an index.
    together = np.concatenate([np.delete(spans, brief[crowded]), _joined(spans.take(brief[crowded]), cell[crowded])])
    return together.take(np.argsort(together["end_s"], kind="stable"))


def _joined(spans: Rows, cell: Indices) -> Rows:
    """One for each task in each cell. They lie end to end, in the middle of the time that the cell's spans took."""
    edges = np.flatnonzero(np.diff(cell, prepend=-1, append=-1))
    middle_s = (spans["start_s"][edges[:-1]] + spans["end_s"][edges[1:] - 1]) / 2
    spans = spans.take(np.lexsort((spans["repeated"], spans["task"], cell)))
    differs = (np.diff(spans["task"]) != 0) | (np.diff(spans["repeated"]) != 0)
    firsts = np.union1d(edges[:-1], 1 + np.flatnonzero(differs))
    joined, place = spans[firsts], np.searchsorted(edges, firsts, side="right") - 1
    for count in ("invocations", "samples"):
        joined[count] = np.add.reduceat(spans[count], firsts)
    joined["host_end_s"] = joined["host_start_s"] + np.add.reduceat(spans["host_end_s"] - spans["host_start_s"], firsts)

    length_s = np.add.reduceat(spans["end_s"] - spans["start_s"], firsts)
    busy_s, laid_s = np.bincount(place, length_s), np.r_[0, np.cumsum(length_s)]
    origin_s = (middle_s + busy_s / 2 - np.cumsum(busy_s))[place]
    joined["start_s"], joined["end_s"] = origin_s + laid_s[:-1], origin_s + laid_s[1:]
    return joined
