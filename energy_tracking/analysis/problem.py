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
        updates, integral = rivals[0], terms.integral()
        is_edge = np.r_[used, False] | np.r_[False, used]  # of an update that is used
        shifted_s, kept = shifted_s[:, is_edge], np.r_[used, False][is_edge][:-1]

        def of_used(by_rival: list[Floats]) -> Floats:
            # The updates stay next to each other in memory, since numpy is slow along an axis as short as the terms'.
            return np.moveaxis(np.concatenate([each.compress(kept, axis=-1) for each in by_rival], axis=1), 0, -1)

        seconds = of_used([np.diff(integral(shifted_s))] * len(rivals))
        counted = of_used([np.diff(integral(shifted_s.clip(start_s, end_s)))] * len(rivals))
        seen, window = seconds, np.ones(len(updates.time_s) - 1)
        if updates.window_s or any(each.tail_s for each in rivals):
            seen = of_used([each.seen(integral, shifted_s) for each in rivals])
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
        total_j, seen_j = (np.einsum("out,ot->ou", each, powers.power_w) for each in (self.seconds, self.seen))
        measured = (self.energy_j + total_j - seen_j) / total_j  # as a multiple of what the powers give each update
        term_j = np.einsum("out,ou->ot", self.counted, measured) * powers.power_w
        return np.asarray(term_j @ self.membership.T)

    def errors(self, fit: Fit) -> tuple[Floats, Floats]:
        """Each task's variance and bias."""
        seen, counted_s = self.seen[fit.best], self.counted[fit.best].sum(axis=0)
        power_w = fit.powers.power_w[fit.best]
        term_shares = self.counted[fit.best] * power_w / (self.seconds[fit.best] @ power_w)[:, None]
        share = term_shares @ self.membership.T  # [update, task]

        scatter_j = fit.powers.scatter_j[fit.best]
        noise_j2 = np.minimum(scatter_j, MAX_SENSOR_NOISE * self.energy_j) ** 2 @ share**2
        # What the fit leaves unexplained in an update could be any sharer's, and a short window may not be typical.
        unexplained_j = np.maximum(scatter_j, np.abs(self.energy_j - seen @ power_w))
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
        offset_j = spread_j(self.task_j(fit.powers), fit.chances, fit.best)
        return variance_j2, np.sqrt(offset_j**2 + guess_j2 + pooled_j**2)


def spread_j(task_j: Floats, chances: Floats, best: int) -> Floats:
    """The standard deviation that not knowing the offset gives each task's energy."""
    away_j = np.abs(task_j - task_j[best])
    # Tasks that take turns swap their powers at a rival offset, which no normal curve allows for.
    order = np.argsort(away_j, axis=0)
    likely = np.cumsum(chances[order], axis=0) - chances[order] < COVERED * chances.sum()
    reach_j = (np.take_along_axis(away_j, order, axis=0) * likely).max(axis=0)
    return np.asarray(np.maximum(np.sqrt(chances @ away_j**2), reach_j / Z_95))


def _membership(states: States, pieces: Pieces, start_s: float, end_s: float) -> Floats:
    """The share of each state's time in which each task runs: 0 or 1, but for the state that pools the rarest."""
    pieces = pieces.clipped(start_s, end_s)
    edges_s = np.array([np.r_[pieces.start_s, start_s], np.r_[pieces.end_s, end_s]])
    in_state = (states.state == np.arange(len(states))[:, None]).astype(float)
    by_state_s = np.diff(states.integral(in_state, edges_s), axis=1)[:, 0]
    columns = [np.bincount(pieces.task, seconds[:-1]) / max(seconds[-1], 1e-12) for seconds in by_state_s]
    return np.stack(columns, axis=1).clip(0, 1)
