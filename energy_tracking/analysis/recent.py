"""One board's finished calls by the half second, from which any recent window can be summed."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from energy_tracking.analysis.data import Floats, Stamp
from energy_tracking.analysis.finished import Finished
from energy_tracking.analysis.totals import Totals

BIN_S = 0.5
KEPT_S, MAX_ROWS = 3600.0, 100_000  # what is older stays only in the sums of all time
BOARD = 0  # in place of a task
COLUMNS = "time_s task calls samples uncounted wall_s device_s busy_s measured_s energy_j error_j".split()  # noqa: SIM905
_TIMELESS = np.array([name != "time_s" for name in COLUMNS])


class Window(NamedTuple):
    start_s: float
    end_s: float
    total_j: float
    tasks: dict[str, Totals]
    samples: dict[str, float]  # of the calls that gave a count


class Recent:
    """A row has `COLUMNS`. The board's own rows have only a time, seconds and joules."""

    def __init__(self) -> None:
        self._tasks: dict[str, int] = {}
        self._parts: list[Floats] = []
        self._older: Floats = np.empty((0, len(COLUMNS)))
        self._until_s = -math.inf

    def add(self, block: Finished, names: Sequence[str]) -> None:
        self._parts.append(self._rows(block, names))
        self._until_s = max(self._until_s, block.end_s) if block.curve else self._until_s
        while len(self._parts) > 1 and (
            sum(map(len, self._parts)) > MAX_ROWS or self._parts[0][:, 0].max(initial=0) < block.end_s - KEPT_S
        ):
            self._older = _summed(np.r_[self._older, self._parts.pop(0)] * _TIMELESS)

    def window(self, since_s: float, unsettled: Iterable[tuple[Finished, Sequence[str]]]) -> Window:
        """`unsettled` are later blocks, which count here but are not kept."""
        older = [self._older] * (since_s == -math.inf)
        rows = np.concatenate([self._older[:0], *older, *self._parts, *(self._rows(*each) for each in unsettled)])
        rows = rows[rows[:, 0] > since_s]
        sums = {int(row[1]): row[2:].tolist() for row in _summed(rows * _TIMELESS)}
        *_, covered_s, total_j, _ = sums.get(BOARD, [0.0] * 9)
        end_s = float(rows[:, 0].max(initial=0)) + BIN_S / 2
        window = Window(end_s - covered_s, end_s, total_j, {}, {})
        for name, task in self._tasks.items():
            if task in sums:
                calls, samples, uncounted, wall_s, device_s, busy_s, measured_s, energy_j, error_j = sums[task]
                window.samples[name] = samples
                totals = Totals(
                    int(calls), None if uncounted else samples, wall_s, device_s, busy_s, measured_s, energy_j
                )
                window.tasks[name] = replace(totals, bias_j=error_j, first=Stamp(window.start_s, 0.0))
        return window

    def _rows(self, block: Finished, names: Sequence[str]) -> Floats:
        spans = block.spans
        numbers = np.array([self._tasks.setdefault(name, len(self._tasks) + 1) for name in names])
        rows = np.c_[
            (spans["end_s"] // BIN_S + 0.5) * BIN_S,
            numbers[spans["task"].astype(int)],
            spans["invocations"],
            np.nan_to_num(spans["samples"]),
            np.isnan(spans["samples"]),
            spans["host_end_s"] - spans["host_start_s"],
            spans["end_s"] - spans["start_s"],
            block.costs,
        ]
        if not block.curve or (start_s := max(block.start_s, self._until_s)) >= block.end_s:  # as with two runs at once
            return _summed(rows)
        edge_s = BIN_S * np.arange(start_s // BIN_S, block.end_s // BIN_S + 2)
        board, inside_s = np.zeros((len(edge_s) - 1, len(COLUMNS))), edge_s.clip(start_s, block.end_s)
        board[:, 0], board[:, COLUMNS.index("measured_s")] = edge_s[1:] - BIN_S / 2, np.diff(inside_s)
        board[:, COLUMNS.index("energy_j")] = np.diff(block.curve.energy_j(inside_s))
        return _summed(np.r_[rows, board])


def _summed(rows: Floats) -> Floats:
    """One for each time and task."""
    rows = rows[np.lexsort((rows[:, 1], rows[:, 0]))]
    firsts = np.flatnonzero(np.diff(rows[:, :2], axis=0, prepend=-np.inf).any(axis=1))
    return np.c_[rows[firsts, :2], np.add.reduceat(rows[:, 2:], firsts)] if len(rows) else rows
