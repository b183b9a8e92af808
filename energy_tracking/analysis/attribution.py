"""Shares each tick's measured energy among the states within it, and says how sure the shares are."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.ndimage import gaussian_filter1d
from scipy.special import logsumexp, softmax

from energy_tracking.analysis.curve import Curve
from energy_tracking.analysis.data import Floats, Mask, Rows
from energy_tracking.analysis.powers import Powers, Prior, fit_powers
from energy_tracking.analysis.states import MAX_STATES, Pieces, States
from energy_tracking.analysis.terms import Terms, with_empty
from energy_tracking.analysis.ticks import Ticks

OFFSET_STEP_S = 0.001
OFFSETS_S = OFFSET_STEP_S * np.arange(-30, 31)  # how late a tick may show the work in it
ANY_OFFSET = np.full(len(OFFSETS_S), 1 / len(OFFSETS_S))
EDGE_S = 0.4  # how much of a long gap, at either end, shows the power next to a task
DECISIVE = 0.7  # log likelihood a tick: what halving the scatter gains
MAX_SENSOR_NOISE = 0.01  # of a tick's energy; scatter beyond it is the work varying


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
    membership = _membership(states, pieces, start_s, end_s)[:, terms.state]
    problem = _Problem(seconds, counted, energy_j, membership, terms.state == MAX_STATES - 1)

    fit = free = problem.fit(prior, offset_chances, ticks.error_s)
    if (gaps := terms.brief_gaps(ticks.period_s)).any():
        # Power varies within a real step, and at a wrong offset a gap can pass for the step's busiest part. So gaps are
        # taken to be empty unless work in them explains the ticks far better, and the doubt goes into the margin.
        empty = problem.fit(with_empty(gaps, prior), offset_chances, ticks.error_s)
        ticks_with_gaps = np.count_nonzero(seconds[free.best][:, gaps].any(axis=1))
        fit = free if free.evidence - empty.evidence > DECISIVE * ticks_with_gaps else empty
    variance_j2, bias_j = problem.errors(free)
    return Attribution(
        Curve(states, terms.rate_w(fit.powers.power_w[fit.best]), shifted_s[fit.best], ticks.energy_j),
        offset_chances=0.99 * fit.chances + 0.01 * ANY_OFFSET,
        variance_j2=variance_j2,
        bias_j=np.hypot(bias_j, (problem.task_j(fit)[fit.best] - problem.task_j(free)[free.best]) / 2),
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


class _Fit(NamedTuple):
    prior: Prior
    powers: Powers
    evidence: float
    chances: Floats  # of each offset
    best: int  # the offset


@dataclass(frozen=True)
class _Problem:
    seconds: Floats  # [offset, tick, term]
    counted: Floats  # the part of `seconds` whose errors are wanted
    energy_j: Floats  # [tick]
    membership: Floats  # [task, term]
    pooled: Mask  # [term]

    def fit(self, prior: Prior, offset_chances: Floats, placement_s: float) -> _Fit:
        powers = fit_powers(self.seconds, self.energy_j, prior)
        evidence = powers.evidence + np.log(offset_chances)
        chances = softmax(evidence)
        # However sharply the fit picks an offset, each tick is placed only so well.
        blurred = gaussian_filter1d(chances, placement_s / OFFSET_STEP_S)
        return _Fit(prior, powers, float(logsumexp(evidence)), blurred, _median(chances))

    def task_j(self, fit: _Fit) -> Floats:
        """Each task's energy, at each offset."""
        return np.asarray(self.energy_j @ self._term_shares(fit) @ self.membership.T)

    def errors(self, fit: _Fit) -> tuple[Floats, Floats]:
        """Each task's variance and bias."""
        seconds, counted_s = self.seconds[fit.best], self.counted[fit.best].sum(axis=0)
        share = self._term_shares(fit)[fit.best] @ self.membership.T  # [tick, task]
        task_j = self.task_j(fit)
        offset_j2 = fit.chances @ (task_j - task_j[fit.best]) ** 2

        scatter_j = fit.powers.scatter_j[fit.best]
        noise_j2 = np.minimum(scatter_j, MAX_SENSOR_NOISE * self.energy_j) ** 2 @ share**2
        # What the fit leaves unexplained in a shared tick could be any sharer's.
        unexplained_j = np.maximum(scatter_j, np.abs(self.energy_j - seconds @ fit.powers.power_w[fit.best]))
        unexplained_j2 = unexplained_j**2 @ (share * (1 - share))

        j_per_w = self.membership * counted_s - share.T @ seconds
        pull = j_per_w @ fit.powers.covariance_w2[fit.best]
        fit_j2 = (pull * j_per_w).sum(axis=1)
        # The part of that which is the prior's guess recurs in every block, and so does a pooled state's.
        guess_j2 = ((pull / fit.prior.error_w) ** 2).sum(axis=1)
        pooled_j = self.membership @ (self.pooled * counted_s * fit.prior.error_w)
        variance_j2 = noise_j2 + unexplained_j2.clip(0) + (fit_j2 - guess_j2).clip(0)
        return variance_j2, np.sqrt(offset_j2 + guess_j2 + pooled_j**2)

    def _term_shares(self, fit: _Fit) -> Floats:
        power_w = fit.powers.power_w[:, None, :]
        return np.asarray(self.counted * power_w / (self.seconds * power_w).sum(axis=2, keepdims=True))
