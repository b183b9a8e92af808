"""Cuts time into states: stretches in which the GPU can be expected to draw one power.

Each combination of running tasks is a state. So are the short gaps that follow it, where untracked work may run. A long
gap is two states of its own: the clocks-up tail of the work before it, and the lead-in of the work after it.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from energy_tracking.analysis.data import Floats, Indices, Mask, Rows

UNCUT_S = 1e-6  # parts of less could round to nothing
MAX_STATES = 64  # the rarest beyond these are pooled, which bounds the cost of a fit


@dataclass(frozen=True)
class Pieces:
    """Spans trimmed so that no two of one task overlap: recursion and threads must not charge a moment twice."""

    spans: Rows
    task: Indices
    start_s: Floats
    end_s: Floats

    @classmethod
    def of(cls, spans: Rows) -> Pieces:
        spans = spans[np.lexsort((spans["start_s"], spans["task"]))]
        task = spans["task"].astype(np.intp)
        start_s, end_s = spans["start_s"].copy(), spans["end_s"].copy()
        for rows in by_task(task).values():
            np.maximum.accumulate(end_s[rows], out=end_s[rows])
            start_s[rows][1:] = np.maximum(start_s[rows][1:], end_s[rows][:-1])
        return cls(spans, task, start_s, end_s)

    def clipped(self, start_s: float, end_s: float) -> Pieces:
        return Pieces(self.spans, self.task, self.start_s.clip(start_s, end_s), self.end_s.clip(start_s, end_s))

    @property
    def duration_s(self) -> Floats:
        # A running call has no end yet. One that waits behind it has no start either, and so far no length.
        return np.subtract(self.end_s, self.start_s, out=np.zeros(len(self.task)), where=self.end_s > self.start_s)


def by_task(task: Indices) -> dict[int, slice]:
    """Where each task's rows are, in a sorted column of tasks."""
    tasks, firsts, counts = np.unique(task, return_index=True, return_counts=True)
    return {int(key): slice(first, first + count) for key, first, count in zip(tasks, firsts, counts, strict=True)}


@dataclass(frozen=True)
class States:
    """A stretch of time, cut wherever the combination of running tasks changes."""

    knot_s: Floats  # the moments at which the state changes
    state: Indices  # from each knot to the next
    busy: Floats  # 1 where a task runs, else 0
    calls: Floats  # that it stands for: 1, unless it is a packed span

    @classmethod
    def of(cls, pieces: Pieces, start_s: float, end_s: float, long_gap_s: float) -> States:
        pieces = pieces.clipped(start_s, end_s)
        knot_s, knot = np.unique(np.r_[pieces.start_s, pieces.end_s, start_s, end_s], return_inverse=True)
        # Each task toggles a random key, so that a running XOR names the combination in force.
        task_key = np.random.default_rng(0).integers(1, 2**62, pieces.task.max(initial=0) + 1)[pieces.task]
        toggles = np.zeros(len(knot_s), np.int64)
        np.bitwise_xor.at(toggles, knot[:-2], np.tile(task_key, 2))
        key = np.bitwise_xor.accumulate(toggles)[:-1]

        busy, calls, (first, last) = key != 0, np.ones(len(key)), knot[:-2].reshape(2, -1)
        calls[first[last == first + 1]] = pieces.spans["invocations"][last == first + 1].clip(1)
        key = np.where(busy, key, -np.r_[0, key[:-1]])
        long_gap = np.flatnonzero(~busy & (np.diff(knot_s) > long_gap_s))
        key[long_gap] = 2**62 + 2 * long_gap
        knot_s = np.insert(knot_s, long_gap + 1, (knot_s[long_gap] + knot_s[long_gap + 1]) / 2)
        key = np.insert(key, long_gap + 1, key[long_gap] + 1)
        busy, calls = np.insert(busy, long_gap + 1, False), np.insert(calls, long_gap + 1, 1)

        state = np.unique(key, return_inverse=True)[1]
        rank = np.argsort(np.argsort(-np.bincount(state, np.diff(knot_s))))
        return cls(knot_s, np.minimum(rank[state], MAX_STATES - 1), busy.astype(np.float64), calls)

    def cut(self, chosen: Mask, parts: int) -> States:
        """Each occurrence of the chosen states in equal parts, which are states of their own."""
        count = np.where(chosen[self.state] & (np.diff(self.knot_s) > UNCUT_S), parts, 1)
        whole = np.repeat(np.arange(len(count)), count)
        part = np.arange(len(whole)) - np.repeat(np.cumsum(count) - count, count)
        knot_s = np.r_[self.knot_s[whole] + np.diff(self.knot_s)[whole] * part / parts, self.knot_s[-1]]
        state = np.unique(self.state[whole] * parts + part, return_inverse=True)[1]
        return States(knot_s, state, self.busy[whole], self.calls[whole])

    def __len__(self) -> int:
        return int(self.state.max()) + 1

    def integral(self, rate: Floats, time_s: Floats, tail_s: float = 0.0) -> Floats:
        """Integrate, up to those times, something that has one rate from each knot to the next.

        `rate` may have a row for each of several things, and the result then has them on its first axis. With `tail_s`,
        give what a sensor shows by then if it follows the rate with that time constant.
        """
        time_s = time_s.clip(self.knot_s[0], self.knot_s[-1])
        knot = np.searchsorted(self.knot_s[1:-1], time_s)
        since_s, gains = time_s - self.knot_s[knot], rate * np.diff(self.knot_s)
        at_knots = np.zeros_like(gains)
        np.cumsum(gains[..., :-1], axis=-1, out=at_knots[..., 1:])
        if not tail_s:
            return np.asarray(at_knots.take(knot, axis=-1) + rate.take(knot, axis=-1) * since_s)
        # A sensor that has caught up with a rate is `tail_s` of it behind. What differs from that at a knot then fades.
        fading = tail_s * (rate - self._lagging(rate, tail_s))
        caught_up = at_knots.take(knot, axis=-1) + rate.take(knot, axis=-1) * (since_s - tail_s)
        return np.asarray(caught_up + fading.take(knot, axis=-1) * np.exp(-since_s / tail_s))

    def _lagging(self, rate: Floats, tail_s: float) -> Floats:
        """Pass a rate that is never negative through a first-order lag, and read it at each knot but the last."""
        age = (self.knot_s[:-1] - self.knot_s[0]) / tail_s
        gained = np.concatenate([rate[..., :1], -rate[..., :-1] * np.expm1(-np.diff(age))], axis=-1)
        with np.errstate(divide="ignore"):  # summed as logarithms, since exp(age) would overflow
            return np.asarray(np.exp(np.logaddexp.accumulate(np.log(gained) + age, axis=-1) - age))
