"""Fits one power to each term, from the energy of updates that hold the terms in differing amounts."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from scipy.optimize import nnls

from energy_tracking.analysis.data import Floats, Mask

# Residuals are Student's t, not normal: one odd step must not drag along the power of every other.
DEGREES_OF_FREEDOM = 3
FREE_ITERATIONS, BOUNDED_ITERATIONS = 6, 3  # the free ones are far cheaper, and settle the weights
TYPICAL_SCATTER, TYPICAL_UPDATES = 0.01, 3  # steadies the estimate of scatter where updates are few
GUESSES = 6  # at which powers sit on their bound, before the few fits that are left are solved one by one


@dataclass(frozen=True)
class Prior:
    """What is known of each term's power before the updates are seen. It decides what they cannot."""

    least_w: Floats
    likely_w: Floats
    error_w: Floats


@dataclass(frozen=True)
class Powers:
    """One fit for each candidate offset, which is the first axis of every array."""

    power_w: Floats
    evidence: Floats  # log likelihood
    scatter_j: Floats  # of each update around the fit
    covariance_w2: Floats


def fit_powers(seconds: Floats, energy_j: Floats, prior: Prior) -> Powers:
    """Robust, bounded least squares. `seconds[offset, update, term]` is how much of each term each update holds."""
    _, updates, terms = seconds.shape
    scale_j = (energy_j + energy_j.mean()) / 2  # a sensor's noise grows with the power
    design, excess = seconds / scale_j[:, None], (energy_j - seconds @ prior.least_w) / scale_j
    likely_w = prior.likely_w - prior.least_w

    weights, variance = np.ones(seconds.shape[:2]), np.full((len(seconds), 1), TYPICAL_SCATTER**2)
    for iteration in range(FREE_ITERATIONS + BOUNDED_ITERATIONS):
        weighted = (design * (weights / variance)[..., None]).swapaxes(1, 2)
        precision = weighted @ design + np.diag(prior.error_w**-2)
        pull = weighted @ excess[..., None] + (likely_w / prior.error_w**2)[:, None]
        if iteration < FREE_ITERATIONS:
            above_w = np.linalg.solve(precision, pull)
            at_bound = above_w[..., 0] < 0
        else:
            above_w = _non_negative(precision, pull, at_bound)
            at_bound = above_w[..., 0] == 0
        squares = (excess - (design @ above_w)[..., 0]) ** 2
        variance = (weights * squares).sum(axis=1, keepdims=True) + TYPICAL_UPDATES * TYPICAL_SCATTER**2
        variance /= np.maximum(weights.sum(axis=1, keepdims=True) - terms, 0) + TYPICAL_UPDATES
        weights = (DEGREES_OF_FREEDOM + 1) / (DEGREES_OF_FREEDOM + squares / variance)

    misfit = (DEGREES_OF_FREEDOM + 1) * np.log1p(squares / variance / DEGREES_OF_FREEDOM).sum(axis=1)
    misfit += updates * np.log(variance[:, 0]) + (((above_w[..., 0] - likely_w) / prior.error_w) ** 2).sum(axis=1)
    return Powers(prior.least_w + above_w[..., 0], -misfit / 2, np.sqrt(variance) * scale_j, np.linalg.inv(precision))


def _non_negative(precision: Floats, pull: Floats, at_bound: Mask) -> Floats:
    """Solve each set of normal equations with no unknown below zero, given a guess at which unknowns are zero.

    A guess is right if no other unknown goes negative, and none of those that it holds is pulled upwards. The unknowns
    that break this change sides for the next guess. That is block pivoting, which unlike `nnls` takes all sets at once.
    """
    solved, left = np.zeros_like(pull), np.arange(len(pull))
    for _ in range(GUESSES):
        free = ~at_bound[..., None]
        reduced = np.where(free & free.swapaxes(1, 2), precision, np.eye(pull.shape[1]))
        solved[left] = guess = np.linalg.solve(reduced, pull * free)
        wrong = np.where(free, guess < 0, pull > precision @ guess)[..., 0]
        if not (again := wrong.any(axis=1)).any():
            return solved
        left, precision, pull, at_bound = left[again], precision[again], pull[again], (at_bound ^ wrong)[again]
    lower = np.linalg.cholesky(precision)
    for index, factor, target in zip(left, lower, np.linalg.solve(lower, pull), strict=True):
        solved[index, :, 0] = nnls(factor.T, target[:, 0], maxiter=30 * len(target))[0]
    return solved
