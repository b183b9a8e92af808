"""Finds the moments at which the counter moved.

A read says only whether the counter has moved since the read before it. Updates are periodic, so a few hundred such
answers pin down their period and phase, and with those every update, to about a millisecond.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from scipy.special import ndtr, softmax

from energy_tracking.analysis.data import Floats, Indices, Mask, Rows

PERIODS_S = np.geomspace(0.008, 1.5, 300)  # GPUs on record update every 10 to 107 ms
USUAL_S, USUAL_ODDS = (0.099, 0.102), 100  # where most of them update; it decides only while reads are few
JITTER_S = 0.0007  # how far an update strays from a strict period
STRAY_CHANCE = 0.002  # that a pair of reads contradicts the true period and phase
MAX_STRAY_SHARE = 0.03  # past this, the counter is not periodic
CERTAINTY = 0.99  # needed to tie a counter value to one update
MAX_UNPLACED_S = 0.8  # at the ends of the reads
CANDIDATES, USUAL_CANDIDATES = 40, 4
ENOUGH_PAIRS = 400  # of reads, to fit a rhythm by; more only cost time
GRID = np.linspace(-1, 1, 17)


@dataclass(frozen=True)
class SensorUpdates:
    """When the counter took each value. Neighbours are several periods apart where no read saw the updates between."""

    time_s: Floats
    energy_j: Floats
    period_s: float
    error_s: float  # the standard deviation of an update's placement
    window_s: float | None = None  # what each update's power is the mean of, if not the whole time since the last
    tail_s: float = 0.0  # the time constant with which a counter follows a change of load

    @property
    def power_w(self) -> Floats:
        return np.diff(self.energy_j) / np.diff(self.time_s)

    def between(self, start_s: float, end_s: float) -> SensorUpdates:
        inside = (self.time_s >= start_s) & (self.time_s <= end_s)
        return replace(self, time_s=self.time_s[inside], energy_j=self.energy_j[inside])

    def seen(self, integral: Callable[..., Floats], update_s: Floats) -> Floats:
        """What each update would add, if the updates fell at `update_s` and measured what has that running integral."""
        if self.window_s is None:
            return np.diff(integral(update_s, self.tail_s))
        mean = (integral(update_s[..., 1:]) - integral(update_s[..., 1:] - self.window_s)) / self.window_s
        return mean * np.diff(update_s)


class Changes(NamedTuple):
    """When a reading took each new value, and the period and error of those moments."""

    time_s: Floats
    values: Floats
    period_s: float
    error_s: float


def fit_updates(readings: Rows) -> SensorUpdates | None:
    """Place the updates behind up to about 30 s of readings. None if the counter moved less than twice."""
    reads = _Reads(readings, readings["energy_mj"] / 1000)
    if len(fresh_s := reads.time_s[reads.fresh]) < 2:
        return None
    changes = _periodic(reads)
    # Reads are rare while the job holds the interpreter, and a rhythm may then tie none of them to an update.
    if not changes or np.ptp(changes.time_s) < np.ptp(fresh_s) - MAX_UNPLACED_S:
        changes = _bracketed(reads)
    return SensorUpdates(*changes)


def periodic_changes(readings: Rows, values: Floats) -> Changes | None:
    """Likewise for any reading that takes a new value at every update. None if it keeps no rhythm."""
    reads = _Reads(readings, values)
    return _periodic(reads) if reads.moved.sum() > 1 else None


class _Reads:
    """Readings, timed from the middle of the series."""

    def __init__(self, readings: Rows, values: Floats) -> None:
        self.origin_s = float(readings["time_s"].mean()) if len(readings) else 0.0
        self.time_s: Floats = readings["time_s"] - self.origin_s
        self.values = values
        # The driver looks at the counter at an unknown moment within the call.
        self.blur_s: Floats = np.hypot(readings["query_latency_s"] / math.sqrt(12), JITTER_S)
        self.gap_s = np.diff(self.time_s)
        self.moved = np.diff(values) != 0
        # The reads that saw a new value. Before a long stall, even the first is better than none.
        self.fresh: Mask = np.r_[(self.gap_s[self.moved][:1] > MAX_UNPLACED_S).any(), self.moved][: len(values)]


class _Pairs:
    """Neighbouring reads, and whether the value moved between them."""

    def __init__(self, reads: _Reads) -> None:
        some = slice(None, None, math.ceil(len(reads.moved) / ENOUGH_PAIRS))
        self.gap_s, self.moved = reads.gap_s[some], reads.moved[some]
        self.middle_s: Floats = reads.time_s[:-1][some] + self.gap_s / 2
        self.blur_s = np.array([reads.blur_s[:-1][some], reads.blur_s[1:][some]])
        self.span_s = float(np.ptp(reads.time_s))

    def chances(self, period_s: Floats | float, phase_s: Floats | float, slack_s: float) -> Floats:
        """How likely each pair's answer is, if updates fall at `phase_s` plus whole periods."""
        blur_s, half_gap_s = _single(np.hypot(self.blur_s, slack_s)), _single(self.gap_s / 2)
        period_s, since_update_s = _single(period_s), _single(self.middle_s) - _single(phase_s)
        since_update_s -= period_s * np.floor(since_update_s / period_s)  # several times quicker than %
        update_before_first = _normal_cdf((since_update_s - half_gap_s) / blur_s[0])
        next_after_second = _normal_cdf((period_s - since_update_s - half_gap_s) / blur_s[1])
        still = update_before_first * next_after_second
        return np.asarray(np.where(self.moved, 1 - still, still))

    def posterior(self, periods_s: Floats, phases_s: Floats, slack_s: float) -> Floats:
        """A weight for each of those rhythms. `slack_s` allows for how coarsely they were chosen."""
        chances = self.chances(periods_s[:, None], phases_s[:, None], slack_s)
        evidence = np.log(chances + STRAY_CHANCE).sum(axis=1, dtype=float)
        return np.asarray(softmax(evidence + math.log(USUAL_ODDS) * _is_usual(periods_s)))


def _single(values: Floats | float) -> Floats:
    """Single precision is several times quicker on a grid of rhythms, and keeps a microsecond in 30 s."""
    return np.asarray(values, np.float32)


def _normal_cdf(z: Floats) -> Floats:
    """Page's approximation, within a tenth of STRAY_CHANCE. `ndtr` would take most of a fit's time."""
    return np.asarray(0.5 + 0.5 * np.tanh(math.sqrt(2 / math.pi) * z * (1 + 0.044715 * z * z)))


class _Rhythm(NamedTuple):
    """The period and phase of a sensor's updates, and how well they place each one."""

    period_s: float
    phase_s: float
    error_s: float


def _periodic(reads: _Reads) -> Changes | None:
    pairs = _Pairs(reads)
    if pairs.moved.all() or not pairs.moved.any():
        return None
    if (rhythm := _fit_rhythm(pairs, _candidate_periods_s(pairs, _plausible_periods_s(pairs)))) is None:
        return None
    changes = _on_rhythm(reads, *rhythm)
    return changes if len(changes.time_s) > 2 else None


def _plausible_periods_s(pairs: _Pairs) -> Floats:
    """The periods that suit how often the counter moved, whatever the phase."""
    moves = np.clip(pairs.gap_s / PERIODS_S[:, None], 0.01, 0.99)
    evidence = np.log(np.where(pairs.moved, moves, 1 - moves)).sum(axis=1)
    return np.asarray(PERIODS_S[evidence > evidence.max() - 6])


def _candidate_periods_s(pairs: _Pairs, plausible_s: Floats) -> Floats:
    """The periods at which a matched filter over the reads' answers responds most, and the best usual ones."""
    hertz = np.arange(0.98 / plausible_s.max(), 1.02 / plausible_s.min(), 1 / (8 * pairs.span_s))
    telling = pairs.gap_s < plausible_s.max()  # a longer gap always holds an update
    expected = np.minimum(1, np.outer(_single(hertz), _single(pairs.gap_s[telling])))
    gain = np.sin(np.pi * expected)
    surprise = (pairs.moved[telling] - expected) * gain
    angle = np.outer(_single(2 * np.pi * hertz), _single(pairs.middle_s[telling]))
    response = np.hypot((surprise * np.cos(angle)).sum(axis=1), (surprise * np.sin(angle)).sum(axis=1))
    strength = response / np.sqrt(1 + (gain**2).sum(axis=1))
    best_s = 1 / hertz[np.argsort(-strength)]
    return np.union1d(best_s[:CANDIDATES], best_s[_is_usual(best_s)][:USUAL_CANDIDATES])


def _is_usual(periods_s: Floats) -> Mask:
    return (periods_s > USUAL_S[0]) & (periods_s < USUAL_S[1])


def _fit_rhythm(pairs: _Pairs, candidates_s: Floats) -> _Rhythm | None:
    """The posterior mean of period and phase, on a grid that closes in. None if no one rhythm stands out."""
    periods_s = np.repeat(candidates_s, len(GRID))
    phases_s = periods_s * np.tile(GRID, len(candidates_s)) / 2
    weights = pairs.posterior(periods_s, phases_s, slack_s=float(np.median(candidates_s)) / 40)
    period_s, phase_s = float(periods_s[weights.argmax()]), float(phases_s[weights.argmax()])
    periods_to_edge = max(1.0, pairs.span_s / 2 / period_s)
    if weights @ (np.abs(periods_s - period_s) * periods_to_edge > period_s / 2) > 1 - CERTAINTY:
        return None

    shift, stretch = (axis.ravel() for axis in np.meshgrid(GRID, GRID))
    reach_s = period_s / 4
    for _ in range(2):
        step_s = reach_s * (GRID[1] - GRID[0])
        periods_s, phases_s = period_s + reach_s * stretch / periods_to_edge, phase_s + reach_s * shift
        weights = pairs.posterior(periods_s, phases_s, slack_s=step_s / 3)
        period_s, phase_s = float(weights @ periods_s), float(weights @ phases_s)
        at_edge_s = np.hypot(phases_s - phase_s, (periods_s - period_s) * periods_to_edge)
        error_s = math.sqrt(weights @ at_edge_s**2)
        reach_s = 3 * error_s + step_s
    if np.mean(pairs.chances(period_s, phase_s, error_s) < 0.01) > MAX_STRAY_SHARE:
        return None
    return _Rhythm(period_s, phase_s, math.hypot(error_s, JITTER_S))


def _on_rhythm(reads: _Reads, period_s: float, phase_s: float, error_s: float) -> Changes:
    """Tie each counter value to an update. One that could belong to either of two is left out."""
    first = np.flatnonzero(np.r_[True, reads.moved])  # the first and last read of each value
    last = np.r_[first[1:], len(reads.time_s)] - 1
    time_s = np.r_[-np.inf, reads.time_s, np.inf]
    blur_s = np.hypot(np.r_[0, reads.blur_s, 0], error_s)
    nearest = np.floor(((reads.time_s[first] + reads.time_s[last]) / 2 - phase_s) / period_s)
    candidates_s = phase_s + (nearest + np.array([[-1], [0], [1]])) * period_s

    def precedes(update_s: Floats, read: Indices) -> Floats:
        return np.asarray(ndtr((time_s[read + 1] - update_s) / blur_s[read + 1]))

    arrived = precedes(candidates_s, first) * (1 - precedes(candidates_s, first - 1))
    left = precedes(candidates_s + period_s, last + 1) * (1 - precedes(candidates_s + period_s, last))
    chances = arrived * left
    best = chances.max(axis=0)
    certain = (best > 1e-6) & (best >= CERTAINTY * chances.sum(axis=0))
    update_s = np.choose(chances.argmax(axis=0), candidates_s)[certain]
    rising = np.diff(np.maximum.accumulate(np.r_[-np.inf, update_s])) > period_s / 2
    return Changes(reads.origin_s + update_s[rising], reads.values[first][certain][rising], period_s, error_s)


def _bracketed(reads: _Reads) -> Changes:
    """With no period to lean on, an update is somewhere shortly before the read that saw it."""
    period_s = float(np.median(_plausible_periods_s(_Pairs(reads))))
    bracket_s = np.minimum(np.r_[period_s, reads.gap_s], period_s)[reads.fresh]
    time_s = reads.origin_s + reads.time_s[reads.fresh] - bracket_s / 2
    error_s = math.sqrt(np.mean(bracket_s**2) / 12)
    return Changes(time_s, reads.values[reads.fresh], period_s, error_s)
