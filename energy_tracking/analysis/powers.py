"""Fits one power to each state, from the energy of ticks that hold the states in differing amounts."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from energy_tracking.analysis.data import Floats

# Residuals are Student's t, not normal: a step that stalls on its loader must not drag down every other step's power.
DEGREES_OF_FREEDOM = 3
ITERATIONS = 10
TYPICAL_SCATTER, TYPICAL_TICKS = 0.01, 3  # steadies the estimate of scatter where ticks are few


@dataclass(frozen=True)
class Powers:
    """One fit for each candidate offset, which is the first axis of every array."""

    power_w: Floats
    evidence: Floats  # log likelihood
    scatter_j: Floats  # of each tick around the fit
    covariance_w2: Floats
    prior_error_w: float  # the standard deviation of a power about which the ticks say nothing


def fit_powers(seconds: Floats, energy_j: Floats) -> Powers:
    """Robust least squares. `seconds[offset, tick, state]` is each state's time within each tick.

    A wide prior stands in for what the data cannot tell, so that inseparable states get wide errors, not wild powers.
    """
    _, ticks, states = seconds.shape
    duration_s = seconds[0].sum(axis=1)
    prior_w = energy_j.sum() / duration_s.sum()
    prior_error_w = 3 * float(np.max(energy_j / duration_s))
    scale_j = (energy_j + energy_j.mean()) / 2  # a sensor's noise grows with the power
    design, excess = seconds / scale_j[:, None], (energy_j - prior_w * duration_s) / scale_j

    weights, variance = np.ones(seconds.shape[:2]), np.full((len(seconds), 1), TYPICAL_SCATTER**2)
    for _ in range(ITERATIONS):
        weighted = (design * (weights / variance)[..., None]).swapaxes(1, 2)
        precision = weighted @ design + np.eye(states) / prior_error_w**2
        above_prior_w = np.linalg.solve(precision, weighted @ excess[:, None])
        squares = (excess - (design @ above_prior_w)[..., 0]) ** 2
        variance = (weights * squares).sum(axis=1, keepdims=True) + TYPICAL_TICKS * TYPICAL_SCATTER**2
        variance /= np.maximum(weights.sum(axis=1, keepdims=True) - states, 0) + TYPICAL_TICKS
        weights = (DEGREES_OF_FREEDOM + 1) / (DEGREES_OF_FREEDOM + squares / variance)

    misfit = (DEGREES_OF_FREEDOM + 1) * np.log1p(squares / variance / DEGREES_OF_FREEDOM).sum(axis=1)
    misfit += ticks * np.log(variance[:, 0]) + (above_prior_w[..., 0] ** 2).sum(axis=1) / prior_error_w**2
    return Powers(
        power_w=np.maximum(prior_w + above_prior_w[..., 0], prior_w / 1000),
        evidence=-misfit / 2,
        scatter_j=np.sqrt(variance) * scale_j,
        covariance_w2=np.linalg.inv(precision),
        prior_error_w=prior_error_w,
    )
