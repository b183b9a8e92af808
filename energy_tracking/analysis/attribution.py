"""Shares each update's measured energy among the states within it, and says how sure the shares are."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import partial

import numpy as np

from energy_tracking.analysis.curve import Curve
from energy_tracking.analysis.data import EDGE_S, Floats, Mask, Rows
from energy_tracking.analysis.problem import Fit, Problem, median
from energy_tracking.analysis.states import Pieces, States
from energy_tracking.analysis.terms import Terms, with_empty
from energy_tracking.analysis.updates import SensorUpdates

OFFSET_STEP_S = 0.001
OFFSETS_S = OFFSET_STEP_S * np.arange(-30, 31)  # how late an update may show the work in it
ANY_OFFSET = np.full(len(OFFSETS_S), 1 / len(OFFSETS_S))
TELLING = 1.5  # log likelihood a term: three times what a needless one gains
SOAKED_UP = 0.5  # of the scatter that misplaced updates cause: what parts can explain with no shape behind it
DECISIVE = 0.7  # log likelihood an update: what halving the scatter gains
SHAKY = 0.02  # of the tasks' energy: a bias past which the period's error is worth two more fits


@dataclass(frozen=True)
class Attribution:
    """One window's fitted curve of energy, and the errors of each task's share of it."""

    curve: Curve
    offset_chances: Floats  # over OFFSETS_S: a property of the GPU, so the prior for the next fit
    variance_j2: Floats  # of each task's energy: errors that average out over a long run
    bias_j: Floats  # the standard deviation of those that do not


def attribute(
    updates: SensorUpdates, pieces: Pieces, start_s: float, end_s: float, offset_chances: Floats, floor_w: float
) -> Attribution:
    """Fit to all the updates, with no power below `floor_w`.

    The errors are those of each task's energy between `start_s` and `end_s`.
    """
    states, near_work = states_near_work(updates, pieces, updates.window_s or 0)
    offsets_s = possible_offsets_s(updates)
    if not near_work.any():
        return _evenly(updates.time_s - offsets_s[median(offset_chances)], updates.energy_j, pieces, offset_chances)

    shifted_s, step_s = updates.time_s - offsets_s[:, None], offsets_s[1] - offsets_s[0]

    def fitted(states: States, blur_s: float, stretch_s: float = 0.0) -> Fit:
        update_s = shifted_s + np.linspace(-stretch_s, stretch_s, len(updates.time_s))
        problem = Problem.of([updates], update_s, near_work, terms := Terms.of(states), pieces, start_s, end_s)
        return problem.fit(terms.prior(floor_w, updates.power_w[near_work]), offset_chances, blur_s / step_s)

    free = fitted(
        states, updates.error_s
    )  # however sharply the fit picks an offset, each update is placed only so well
    if parts := free.problem.terms.in_parts():
        # Between states that take turns, a shape within each would pass for a shift of the line between them. Parts
        # only approximate a shape, so some doubt about that line remains.
        shaped = fitted(parts.states, math.hypot(updates.error_s, min(parts.doubt_s, OFFSETS_S[-1])))
        free = shaped if _shows_a_shape(free, shaped) else free
    fit, problem, terms = _with_gaps_judged(free, offset_chances, updates.period_s), free.problem, free.problem.terms
    variance_j2, bias_j = problem.errors(free)
    chosen_j, free_j = (problem.task_j(each.powers)[each.best] for each in (fit, free))
    if bias_j.max() > SHAKY * free_j.sum():
        # Shares of tasks in step with the updates rest on the first and the last, which the period's error moves.
        for stretch_s in (-updates.error_s, updates.error_s):
            stretched = fitted(terms.states, free.blur_offsets * step_s, stretch_s)
            bias_j = np.maximum(bias_j, stretched.problem.errors(stretched)[1])
    return Attribution(
        _curve(updates, shifted_s[fit.best], terms.states, terms.rate_w(fit.powers.power_w[fit.best]), floor_w),
        offset_chances=0.99 * fit.chances + 0.01 * ANY_OFFSET,
        variance_j2=variance_j2,
        bias_j=np.hypot(bias_j, (chosen_j - free_j) / 2),
    )


def unshared(readings: Rows, pieces: Pieces, offset_chances: Floats) -> Attribution | None:
    """For a time in which no span starts or ends. No update is shared, so it does not matter where the updates fall."""
    return (
        _evenly(readings["time_s"], readings["energy_mj"] / 1000, pieces, offset_chances) if len(readings) > 1 else None
    )


def _evenly(time_s: Floats, energy_j: Floats, pieces: Pieces, offset_chances: Floats) -> Attribution:
    one_state = States(time_s[[0, -1]] + [-EDGE_S, EDGE_S], np.zeros(1, np.intp), np.zeros(1), np.ones(1))
    no_error = np.zeros(pieces.task.max(initial=-1) + 1)
    return Attribution(Curve(one_state, np.ones(1), time_s, energy_j), offset_chances, no_error, no_error)


def _shows_a_shape(flat: Fit, shaped: Fit) -> bool:
    """Parts also soak up a slight misplacement of the updates, so they must explain more than that would."""
    more_terms = len(shaped.prior.error_w) - len(flat.prior.error_w)
    flat_j2, shaped_j2 = (np.mean(fit.powers.scatter_j[fit.best] ** 2) for fit in (flat, shaped))
    modelled_j = flat.problem.seen @ flat.powers.power_w[flat.best]
    misplaced_j2 = np.mean((flat.blur_offsets * np.gradient(modelled_j, axis=0)[flat.best]) ** 2)
    return shaped.evidence - flat.evidence > TELLING * more_terms and bool(
        flat_j2 - shaped_j2 > SOAKED_UP * misplaced_j2
    )


def _with_gaps_judged(free: Fit, offset_chances: Floats, period_s: float) -> Fit:
    """At a wrong offset, a brief gap can pass for the busiest part of a step.

    So gaps are taken to be empty unless work in them explains the updates far better.
    """
    if not (gaps := free.problem.terms.brief_gaps(period_s)).any():
        return free
    empty = free.problem.fit(with_empty(gaps, free.prior), offset_chances, free.blur_offsets)
    updates_with_gaps = np.count_nonzero(free.problem.seconds[free.best][:, gaps].any(axis=1))
    return free if free.evidence - empty.evidence > DECISIVE * updates_with_gaps else empty


def states_near_work(updates: SensorUpdates, pieces: Pieces, window_s: float) -> tuple[States, Mask]:
    """Cut time into states, and say which updates are near enough to a task to tell of its power."""
    edge_s = max(EDGE_S, 3 * updates.period_s) + window_s
    states = States.of(pieces, updates.time_s[0] - edge_s, updates.time_s[-1] + edge_s, long_gap_s=2 * edge_s)
    busy_by_s = states.integral(states.busy, np.array([updates.time_s[1:] - edge_s, updates.time_s[:-1] + edge_s]))
    return states, busy_by_s[1] > busy_by_s[0]


def possible_offsets_s(updates: SensorUpdates) -> Floats:
    # A power reading may reach us through a tool that polls, half a period late on average.
    stretch = 1.0 if updates.window_s is None else max(1.0, updates.period_s / 2 / OFFSETS_S[-1])
    return np.asarray(OFFSETS_S * stretch, np.float64)


def _curve(updates: SensorUpdates, update_s: Floats, states: States, rate_w: Floats, floor_w: float) -> Curve:
    """The fitted powers put back what a counter's tail or a power reading's window has missed or smeared."""
    modelled_j = partial(states.integral, rate_w)
    unseen_j = np.diff(modelled_j(update_s)) - updates.seen(modelled_j, update_s)
    # The tail holds some work back at the first update too. Without that, two windows' curves would not meet.
    held_back_j = modelled_j(update_s[:1]) - modelled_j(update_s[:1], updates.tail_s) - updates.tail_s * floor_w
    return Curve(states, rate_w, update_s, updates.energy_j + held_back_j + np.r_[0, np.cumsum(unseen_j)])
