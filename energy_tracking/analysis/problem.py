"""One block's updates as a regression on its terms, and the errors of the shares that follow from it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.ndimage import gaussian_filter1d, maximum_filter1d
from scipy.special import logsumexp, softmax

from energy_tracking.analysis.data import COVERED, Z_95, Floats, Mask
from energy_tracking.analysis.powers import Powers, Prior, fit_powers
from energy_tracking.analysis.states import MAX_STATES, Pieces, States
from energy_tracking.analysis.terms import Terms
from energy_tracking.analysis.updates import SensorUpdates

MAX_SENSOR_NOISE = 0.01  # of an update's energy; scatter beyond it is the work varying


class Fit(NamedTuple):
    """A regression's solution at every offset, and how likely each offset is."""

    problem: Problem
    prior: Prior
    powers: Powers
    evidence: float
    chances: Floats  # of each offset
    best: int  # the offset
    blur_offsets: float


def median(chances: Floats) -> int:
    return int(np.searchsorted(np.cumsum(chances), 0.5))


@dataclass(frozen=True)
class Problem:
    """One window's regression: how much of each term each update holds, at every offset."""

    seconds: Floats  # [offset, update, term]
    seen: Floats  # `seconds` as the sensor weighs them: the same for a counter with no tail
    counted: Floats  # the part of `seconds` whose errors are wanted
    energy_j: Floats  # [update]
    window: Floats  # [update]: what the sensor averaged over, as a multiple of the time since the last update
    membership: Floats  # [task, term]
    terms: Terms

    @classmethod
    def of(
        cls,
        rivals: Sequence[SensorUpdates],
        shifted_s: Floats,
        used: Mask,
        terms: Terms,
        pieces: Pieces,
        start_s: float,
        end_s: float,
    ) -> Problem:
        """`rivals` differ in their window or tail. Axis 0 holds every offset of `shifted_s` for each in turn."""
        updates, integrals = rivals[0], terms.integrals()
        both_s = np.array([shifted_s, shifted_s.clip(start_s, end_s)])
        both = np.stack([np.diff(integral(both_s))[..., used] for integral in integrals], axis=-1)
        seconds, counted = np.tile(both, (1, len(rivals), 1, 1))
        seen, window = seconds, np.ones(len(updates.time_s) - 1)
        if updates.window_s or any(each.tail_s for each in rivals):
            by_term = [np.concatenate([each.seen(integral, shifted_s) for each in rivals]) for integral in integrals]
            seen = np.stack(by_term, axis=-1)[:, used]
        if updates.window_s:
            window = updates.window_s / np.diff(updates.time_s)
        membership = _membership(terms.states, pieces, start_s, end_s)[:, terms.state]
        return cls(seconds, seen, counted, np.diff(updates.energy_j)[used], window[used], membership, terms)

    def fit(self, prior: Prior, offset_chances: Floats, blur_offsets: float) -> Fit:
        powers = fit_powers(self.seen, self.energy_j, prior)
        evidence = powers.evidence + np.log(offset_chances)
        chances = softmax(evidence)
        blurred = gaussian_filter1d(chances, blur_offsets)
        return Fit(self, prior, powers, float(logsumexp(evidence)), blurred, median(chances), blur_offsets)

    def task_j(self, powers: Powers) -> Floats:
        """Each task's energy, at each offset."""
        unseen_j = ((self.seconds - self.seen) * powers.power_w[:, None, :]).sum(axis=2, keepdims=True)
        term_j = ((self.energy_j[:, None] + unseen_j) * self._term_shares(powers)).sum(axis=1)
        return np.asarray(term_j @ self.membership.T)

    def spread_j(self, powers: Powers, chances: Floats, best: int) -> Floats:
        """The standard deviation that not knowing the offset gives each task's energy."""
        task_j = self.task_j(powers)
        away_j = np.abs(task_j - task_j[best])
        # Tasks that take turns swap their powers at a rival offset, which no normal curve allows for.
        order = np.argsort(away_j, axis=0)
        likely = np.cumsum(chances[order], axis=0) - chances[order] < COVERED * chances.sum()
        reach_j = (np.take_along_axis(away_j, order, axis=0) * likely).max(axis=0)
        return np.asarray(np.maximum(np.sqrt(chances @ away_j**2), reach_j / Z_95))

    def errors(self, fit: Fit) -> tuple[Floats, Floats]:
        """Each task's variance and bias."""
        seen, counted_s = self.seen[fit.best], self.counted[fit.best].sum(axis=0)
        share = self._term_shares(fit.powers)[fit.best] @ self.membership.T  # [update, task]

        scatter_j = fit.powers.scatter_j[fit.best]
        noise_j2 = np.minimum(scatter_j, MAX_SENSOR_NOISE * self.energy_j) ** 2 @ share**2
        # What the fit leaves unexplained in an update could be any sharer's, and a short window may not be typical.
        unexplained_j = np.maximum(scatter_j, np.abs(self.energy_j - seen @ fit.powers.power_w[fit.best]))
        unseen = (1 - self.window[:, None]).clip(0)
        contested = share * (1 - share)
        if self.seen is not self.seconds:  # a reading may show work from beyond its own update
            contested = maximum_filter1d(contested, 3, axis=0)
        unexplained_j2 = unexplained_j**2 @ (contested + unseen * share**2)

        j_per_w = self.membership * counted_s - share.T @ seen
        pull = j_per_w @ fit.powers.covariance_w2[fit.best]
        fit_j2 = (pull * j_per_w).sum(axis=1)
        # The part of that which is the prior's guess recurs in every block, and so does a pooled state's.
        guess_j2 = ((pull / fit.prior.error_w) ** 2).sum(axis=1)
        pooled_j = self.membership @ ((self.terms.state == MAX_STATES - 1) * counted_s * fit.prior.error_w)
        overlap = max(1.0, float(np.median(self.window)))  # so many updates show each moment, and are one witness
        variance_j2 = noise_j2 + overlap * (unexplained_j2.clip(0) + (fit_j2 - guess_j2).clip(0))
        return variance_j2, np.sqrt(self.spread_j(fit.powers, fit.chances, fit.best) ** 2 + guess_j2 + pooled_j**2)

    def _term_shares(self, powers: Powers) -> Floats:
        power_w = powers.power_w[:, None, :]
        return np.asarray(self.counted * power_w / (self.seconds * power_w).sum(axis=2, keepdims=True))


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
