"""Fits one power to each term, from the energy of updates that hold the terms in differing amounts."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from scipy.optimize import nnls

from energy_tracking.analysis.data import Floats

# Residuals are Student's t, not normal: one odd step must not drag along the power of every other.
DEGREES_OF_FREEDOM = 3
FREE_ITERATIONS, BOUNDED_ITERATIONS = 6, 3  # the free ones are far cheaper, and settle the weights
TYPICAL_SCATTER, TYPICAL_UPDATES = 0.01, 3  # steadies the estimate of scatter where updates are few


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
        above_w = np.linalg.solve(precision, pull)
        if iteration >= FREE_ITERATIONS and (below := (above_w < 0).any(axis=(1, 2))).any():
            above_w[below] = _non_negative(precision[below], pull[below])
        squares = (excess - (design @ above_w)[..., 0]) ** 2
        variance = (weights * squares).sum(axis=1, keepdims=True) + TYPICAL_UPDATES * TYPICAL_SCATTER**2
        variance /= np.maximum(weights.sum(axis=1, keepdims=True) - terms, 0) + TYPICAL_UPDATES
        weights = (DEGREES_OF_FREEDOM + 1) / (DEGREES_OF_FREEDOM + squares / variance)

    misfit = (DEGREES_OF_FREEDOM + 1) * np.log1p(squares / variance / DEGREES_OF_FREEDOM).sum(axis=1)
    misfit += updates * np.log(variance[:, 0]) + (((above_w[..., 0] - likely_w) / prior.error_w) ** 2).sum(axis=1)
    return Powers(prior.least_w + above_w[..., 0], -misfit / 2, np.sqrt(variance) * scale_j, np.linalg.inv(precision))


def _non_negative(precision: Floats, pull: Floats) -> Floats:
    """Solves each set of normal equations with no unknown below zero."""
    lower = np.linalg.cholesky(precision)
    targets = np.linalg.solve(lower, pull)[..., 0]
    limit = 30 * precision.shape[1]
    return np.array([nnls(each.T, target, maxiter=limit)[0] for each, target in zip(lower, targets, strict=True)])[
        ..., None
    ]
