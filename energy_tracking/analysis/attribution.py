"""Shares each tick's measured energy among the states within it, and says how sure the shares are."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray
from scipy.ndimage import gaussian_filter1d
from scipy.special import softmax

from energy_tracking.analysis.data import Floats, Rows, Stamp
from energy_tracking.analysis.powers import Powers, Prior, fit_powers
from energy_tracking.analysis.states import MAX_STATES, Pieces, States
from energy_tracking.analysis.terms import Terms
from energy_tracking.analysis.ticks import Ticks

OFFSET_STEP_S = 0.001
OFFSETS_S = OFFSET_STEP_S * np.arange(-30, 31)  # how late a tick may show the work in it
ANY_OFFSET = np.full(len(OFFSETS_S), 1 / len(OFFSETS_S))
EDGE_S = 0.4  # how much of a long gap, at either end, shows the power next to a task
MAX_SENSOR_NOISE = 0.01  # of a tick's energy; scatter beyond it is the work varying


@dataclass(frozen=True)
class Curve:
    """The counter as it would read if it moved continuously.

    It passes through every tick, so energy is conserved exactly. Between ticks it rises with the fitted powers.
    """

    states: States
    rate_w: Floats  # from each of the states' knots to the next
    tick_s: Floats
    tick_j: Floats

    def energy_j(self, time_s: Floats) -> Floats:
        modelled_j = self.states.integral(self.rate_w, time_s)
        return np.interp(modelled_j, self.states.integral(self.rate_w, self.tick_s), self.tick_j)

    def stamp(self, time_s: float) -> Stamp:
        return Stamp(time_s, 1000 * float(self.energy_j(np.array([time_s]))[0]))

    def continuing(self, start: Stamp) -> Curve:
        """The curve from where an earlier one stopped, so that no joule falls between the two."""
        later = (self.tick_s > start.time_s) & (self.tick_j >= start.energy_mj / 1000)
        tick_s, tick_j = np.r_[start.time_s, self.tick_s[later]], np.r_[start.energy_mj / 1000, self.tick_j[later]]
        return replace(self, tick_s=tick_s, tick_j=tick_j)


@dataclass(frozen=True)
class Attribution:
    curve: Curve
    offset_chances: Floats  # over OFFSETS_S: a property of the board, so the prior for the next fit
    variance_j2: Floats  # of each task's energy: errors that average out over a long run
    bias_j: Floats  # the standard deviation of those that do not


def attribute(
    ticks: Ticks, pieces: Pieces, start_s: float, end_s: float, offset_chances: Floats, floor_w: float
) -> Attribution:
    """Fit to all the ticks, with no power below `floor_w`.

    The errors are those of each task's energy between `start_s` and `end_s`.
    """
    edge_s = max(EDGE_S, 3 * ticks.period_s)
    states = States.of(pieces, ticks.time_s[0] - edge_s, ticks.time_s[-1] + edge_s, long_gap_s=2 * edge_s)
    busy_by_s = states.integral(states.busy, np.array([ticks.time_s[1:] - edge_s, ticks.time_s[:-1] + edge_s]))
    near_work = busy_by_s[1] > busy_by_s[0]
    if not near_work.any():
        return _evenly(ticks.time_s - OFFSETS_S[_median(offset_chances)], ticks.energy_j, pieces, offset_chances)

    terms, shifted_s = Terms.of(states), ticks.time_s - OFFSETS_S[:, None]
    seconds, counted = terms.seconds(np.array([shifted_s, shifted_s.clip(start_s, end_s)]))[:, :, near_work]
    energy_j, prior = np.diff(ticks.energy_j)[near_work], terms.prior(floor_w, ticks.power_w[near_work])
    powers = fit_powers(seconds, energy_j, prior)
    chances = softmax(powers.evidence + np.log(offset_chances))
    best = _median(chances)
    # However sharply the fit picks an offset, each tick is placed only so well.
    chances = gaussian_filter1d(chances, ticks.error_s / OFFSET_STEP_S)

    membership = _membership(states, pieces, start_s, end_s)[:, terms.state]
    shares = _Shares(powers, prior, seconds, counted, energy_j, membership, terms.state == MAX_STATES - 1)
    variance_j2, bias_j = shares.errors(best, chances)
    return Attribution(
        Curve(states, terms.rate_w(powers.power_w[best]), shifted_s[best], ticks.energy_j),
        offset_chances=0.99 * chances + 0.01 * ANY_OFFSET,
        variance_j2=variance_j2,
        bias_j=bias_j,
    )


def unshared(stamps: Rows, pieces: Pieces, offset_chances: Floats) -> Attribution | None:
    """For a time in which no span starts or ends. No tick is shared, so it does not matter where the ticks fall."""
    return _evenly(stamps["time_s"], stamps["energy_mj"] / 1000, pieces, offset_chances) if len(stamps) > 1 else None


def _evenly(time_s: Floats, energy_j: Floats, pieces: Pieces, offset_chances: Floats) -> Attribution:
    one_state = States(time_s[[0, -1]] + [-EDGE_S, EDGE_S], np.zeros(1, np.intp), np.zeros(1))
    no_error = np.zeros(pieces.task.max(initial=-1) + 1)
    return Attribution(Curve(one_state, np.ones(1), time_s, energy_j), offset_chances, no_error, no_error)


def _median(chances: Floats) -> int:
    return int(np.searchsorted(np.cumsum(chances), 0.5))


def _membership(states: States, pieces: Pieces, start_s: float, end_s: float) -> Floats:
    """The share of each state's time in which each task runs: 0 or 1, but for the state that pools the rarest."""
    pieces = pieces.clipped(start_s, end_s)
    edges_s = np.array([np.r_[pieces.start_s, start_s], np.r_[pieces.end_s, end_s]])
    columns = []
    for state in range(len(states)):
        before_s, after_s = states.integral((states.state == state).astype(float), edges_s)
        seconds = after_s - before_s
        columns.append(np.bincount(pieces.task, seconds[:-1]) / max(seconds[-1], 1e-12))
    return np.stack(columns, axis=1).clip(0, 1)


@dataclass(frozen=True)
class _Shares:
    powers: Powers
    prior: Prior
    seconds: Floats  # [offset, tick, term]
    counted: Floats  # the part of `seconds` whose errors are wanted
    energy_j: Floats  # [tick]
    membership: Floats  # [task, term]
    pooled: NDArray[np.bool_]  # [term]

    def errors(self, best: int, chances: Floats) -> tuple[Floats, Floats]:
        """Each task's variance and bias at the best offset."""
        power_w = self.powers.power_w[:, None, :]
        modelled_j = (self.seconds * power_w).sum(axis=2)
        term_share = self.counted * power_w / modelled_j[..., None]
        share = term_share[best] @ self.membership.T  # [tick, task]

        by_offset_j = (self.energy_j @ term_share) @ self.membership.T
        offset_j2 = chances @ (by_offset_j - by_offset_j[best]) ** 2

        scatter_j = self.powers.scatter_j[best]
        noise_j2 = np.minimum(scatter_j, MAX_SENSOR_NOISE * self.energy_j) ** 2 @ share**2
        # What the fit leaves unexplained in a shared tick could be any sharer's.
        unexplained_j2 = np.maximum(scatter_j, np.abs(self.energy_j - modelled_j[best])) ** 2 @ (share * (1 - share))

        j_per_w = self.membership * self.counted[best].sum(axis=0) - share.T @ self.seconds[best]
        pull = j_per_w @ self.powers.covariance_w2[best]
        fit_j2 = (pull * j_per_w).sum(axis=1)
        # The part of that which is the prior's guess recurs in every block, and so does a pooled state's.
        guess_j2 = ((pull / self.prior.error_w) ** 2).sum(axis=1)
        pooled_j = self.membership @ (self.pooled * self.counted[best].sum(axis=0) * self.prior.error_w)
        bias_j = np.sqrt(offset_j2 + guess_j2 + pooled_j**2)
        return noise_j2 + unexplained_j2.clip(0) + (fit_j2 - guess_j2).clip(0), bias_j
