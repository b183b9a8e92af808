"""Shares each tick's measured energy among the states within it, and says how sure the shares are."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from scipy.special import logsumexp, softmax

from energy_tracking.analysis.curve import Curve
from energy_tracking.analysis.data import Floats, Mask, Rows
from energy_tracking.analysis.problem import Problem, median
from energy_tracking.analysis.samples import Windows
from energy_tracking.analysis.states import Pieces, States
from energy_tracking.analysis.terms import Terms, with_empty
from energy_tracking.analysis.ticks import Ticks

OFFSET_STEP_S = 0.001
OFFSETS_S = OFFSET_STEP_S * np.arange(-30, 31)  # how late a tick may show the work in it
ANY_OFFSET = np.full(len(OFFSETS_S), 1 / len(OFFSETS_S))
EDGE_S = 0.4  # how much of a long gap, at either end, shows the power next to a task
COARSE = 3  # one offset in so many is enough to choose a window by
MAX_EVIDENCE = 100.0  # keeps a chance above 0
DECISIVE = 0.7  # log likelihood a tick: what halving the scatter gains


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
    states, near_work = _states(ticks, pieces, ticks.window_s or 0)
    offsets_s = _offsets_s(ticks)
    if not near_work.any():
        return _evenly(ticks.time_s - offsets_s[median(offset_chances)], ticks.energy_j, pieces, offset_chances)

    terms, shifted_s = Terms.of(states), ticks.time_s - offsets_s[:, None]
    problem = Problem.of([ticks], shifted_s, near_work, terms, pieces, start_s, end_s)
    prior, placement = terms.prior(floor_w, ticks.power_w[near_work]), ticks.error_s / (offsets_s[1] - offsets_s[0])

    fit = free = problem.fit(prior, offset_chances, placement)
    if (gaps := terms.brief_gaps(ticks.period_s)).any():
        # Power varies within a real step, and at a wrong offset a gap can pass for the step's busiest part. So gaps are
        # taken to be empty unless work in them explains the ticks far better, and the doubt goes into the margin.
        empty = problem.fit(with_empty(gaps, prior), offset_chances, placement)
        ticks_with_gaps = np.count_nonzero(problem.seconds[free.best][:, gaps].any(axis=1))
        fit = free if free.evidence - empty.evidence > DECISIVE * ticks_with_gaps else empty
    variance_j2, bias_j = problem.errors(free)
    return Attribution(
        _curve(ticks, shifted_s[fit.best], states, terms.rate_w(fit.powers.power_w[fit.best])),
        offset_chances=0.99 * fit.chances + 0.01 * ANY_OFFSET,
        variance_j2=variance_j2,
        bias_j=np.hypot(bias_j, (problem.task_j(fit)[fit.best] - problem.task_j(free)[free.best]) / 2),
    )


def attribute_samples(
    ticks: Ticks, pieces: Pieces, start_s: float, end_s: float, windows: Windows, floor_w: float
) -> tuple[Attribution, Windows]:
    """For power readings, whose window is learned as well. What is left of that doubt goes into the bias."""
    states, near_work = _states(ticks, pieces, max(windows))
    doubt_j: Floats | float = 0.0
    if near_work.any():
        terms, shifted_s = Terms.of(states), ticks.time_s - _offsets_s(ticks)[::COARSE, None]
        rivals = [replace(ticks, window_s=window_s) for window_s in windows]
        problem = Problem.of(rivals, shifted_s, near_work, terms, pieces, start_s, end_s)
        known = np.repeat(list(windows.values()), len(shifted_s))
        fit = problem.fit(terms.prior(floor_w, ticks.power_w[near_work]), softmax(known.clip(-MAX_EVIDENCE)), 0.0)
        evidence = logsumexp((fit.powers.evidence + known).reshape(len(windows), -1), axis=1)
        windows = dict(zip(windows, evidence - evidence.max(), strict=True))
        doubt_j = problem.spread_j(fit)
    likeliest = replace(ticks, window_s=max(windows, key=lambda window_s: windows[window_s]))
    found = attribute(likeliest, pieces, start_s, end_s, ANY_OFFSET, floor_w)
    return replace(found, bias_j=np.hypot(found.bias_j, doubt_j)), windows


def unshared(stamps: Rows, pieces: Pieces, offset_chances: Floats) -> Attribution | None:
    """For a time in which no span starts or ends. No tick is shared, so it does not matter where the ticks fall."""
    return _evenly(stamps["time_s"], stamps["energy_mj"] / 1000, pieces, offset_chances) if len(stamps) > 1 else None


def _evenly(time_s: Floats, energy_j: Floats, pieces: Pieces, offset_chances: Floats) -> Attribution:
    one_state = States(time_s[[0, -1]] + [-EDGE_S, EDGE_S], np.zeros(1, np.intp), np.zeros(1))
    no_error = np.zeros(pieces.task.max(initial=-1) + 1)
    return Attribution(Curve(one_state, np.ones(1), time_s, energy_j), offset_chances, no_error, no_error)


def _states(ticks: Ticks, pieces: Pieces, window_s: float) -> tuple[States, Mask]:
    """The states, and which ticks are near enough to a task to tell of its power."""
    edge_s = max(EDGE_S, 3 * ticks.period_s) + window_s
    states = States.of(pieces, ticks.time_s[0] - edge_s, ticks.time_s[-1] + edge_s, long_gap_s=2 * edge_s)
    busy_by_s = states.integral(states.busy, np.array([ticks.time_s[1:] - edge_s, ticks.time_s[:-1] + edge_s]))
    return states, busy_by_s[1] > busy_by_s[0]


def _offsets_s(ticks: Ticks) -> Floats:
    # A power reading may reach us through a tool that polls, up to a whole period late.
    return OFFSETS_S if ticks.window_s is None else OFFSETS_S * max(1.0, ticks.period_s / OFFSETS_S[-1])


def _curve(ticks: Ticks, tick_s: Floats, states: States, rate_w: Floats) -> Curve:
    """The fitted powers put back what a power reading's window has missed or smeared."""
    modelled_j = partial(states.integral, rate_w)
    unseen_j = np.diff(modelled_j(tick_s)) - ticks.seen(modelled_j, tick_s)
    return Curve(states, rate_w, tick_s, ticks.energy_j + np.r_[0, np.cumsum(unseen_j)])
