"""Learns how a sensor smears a change of load: a counter's tail, or the window of a power reading.

Each is learned as the offset is. The updates around the largest changes are fitted under every rival value, and the
doubt that remains among the rivals goes into the tasks' bias.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple, TypeAlias

import numpy as np
from scipy.ndimage import maximum_filter1d
from scipy.special import logsumexp, softmax

from energy_tracking.analysis.attribution import TELLING, possible_offsets_s, states_near_work
from energy_tracking.analysis.data import Floats
from energy_tracking.analysis.powers import fit_powers
from energy_tracking.analysis.problem import Problem, spread_j
from energy_tracking.analysis.states import Pieces, States
from energy_tracking.analysis.terms import Terms
from energy_tracking.analysis.updates import SensorUpdates

Evidence: TypeAlias = dict[float, float]  # the log likelihood of each rival length, in seconds

# An H100's tail is about 20 ms. Other GPUs on record show none, so that is as likely as all the rest together.
TAILS_S = 0.001 * np.arange(61)
ANY_TAIL: Evidence = {tail_s: -4.0 if tail_s else 0.0 for tail_s in TAILS_S.tolist()}
TAILS_A_ROUND = 8
GRID_DOUBT = 0.4  # of what the next tail on the grid would change, as the true one lies between them
CHOOSING_UPDATES = 100  # those that change most are enough to choose among the rivals
AROUND_A_CHANGE = 5  # updates
LEAST_CHANGE = 0.1  # of the power. A steadier load shows no tail, and no tail would move its shares
COARSE = 3  # one offset in so many is enough to choose a window
WINDOW_CAUTION = 0.1  # a rival may lose for falling between the coarse offsets, so its evidence counts for this much
TAIL_CAUTION = 0.5  # misplaced updates err together, so they are worth less than their number
FINER_WINDOWS = np.geomspace(0.75, 1 / 0.75, 11)  # as multiples of the one that was chosen
RULED_OUT = 12.0  # the log likelihood by which a rival must trail to be left untried
MEMORY = 0.98  # of the evidence on tails that outlasts a window, so that one odd window does not decide for ever


class Response(NamedTuple):
    """What one window has shown of the sensor's response."""

    length_s: float  # of the likeliest tail or window
    evidence: Evidence
    doubt_j: Floats | float  # the standard deviation that the other rivals give each task's energy


def likeliest(evidence: Evidence) -> float:
    return max(evidence, key=lambda length_s: evidence[length_s])


def learn_tail(
    updates: SensorUpdates, pieces: Pieces, start_s: float, end_s: float, tails: Evidence, floor_w: float
) -> Response:
    """Weigh the rival time constants of a counter, given the evidence so far."""
    if np.ptp(updates.power_w) < LEAST_CHANGE * updates.power_w.mean():
        return Response(likeliest(tails), tails, 0.0)
    earlier = MEMORY * np.array(list(tails.values()))
    contest = _Contest(updates, pieces, start_s, end_s, floor_w, 0.0)
    if not ((earlier[1:] > -RULED_OUT).any() and contest.has_work):  # as when the counter is known to have no tail
        return Response(likeliest(tails), dict(zip(tails, earlier.tolist(), strict=True)), 0.0)

    response = _best_tail(contest, updates, earlier)
    if not response.length_s:
        return response
    # A task whose power changes as it runs, as from a forward to a backward pass, can pass for a tail.
    known_s = likeliest(tails)
    rivals = [replace(updates, tail_s=tail_s) for tail_s in (response.length_s, known_s)]
    if shaped := contest.weigh_with_shapes(rivals):
        return Response(known_s, tails, np.ptp(shaped.task_j, axis=0) / 2)
    return response


def _best_tail(contest: _Contest, updates: SensorUpdates, earlier: Floats) -> Response:
    """Try tails coarsely over all that are plausible, and then one by one around the best."""
    plausible = np.flatnonzero(earlier > -RULED_OUT)
    seen: dict[int, float] = {}
    first, last = plausible[0] - 1, plausible[-1] + 1
    while True:
        tried = np.unique(np.linspace(first, last, TAILS_A_ROUND).round().astype(int).clip(0, len(TAILS_S) - 1))
        rivals = [replace(updates, tail_s=tail_s) for tail_s in TAILS_S[tried].tolist()]
        weighing = contest.weigh(rivals, possible_offsets_s(updates), earlier[tried].tolist(), TAIL_CAUTION)
        seen |= zip(tried.tolist(), (logsumexp(weighing.joint, axis=1) - earlier[tried]).tolist(), strict=True)
        best = int(weighing.joint.max(axis=1).argmax())
        if (step := np.diff(tried).max()) == 1:
            break
        first, last = tried[best] - step // 2 - 1, tried[best] + step // 2 + 1
    evidence = earlier + np.interp(np.arange(len(TAILS_S)), sorted(seen), [seen[each] for each in sorted(seen)])
    neighbours_j = weighing.task_j[max(0, best - 1) : best + 2] - weighing.task_j[best]
    doubt_j = np.hypot(weighing.doubt_j, GRID_DOUBT * np.abs(neighbours_j).max(axis=0) * bool(tried[best]))
    tails = dict(zip(ANY_TAIL, (evidence - evidence.max()).tolist(), strict=True))
    return Response(float(TAILS_S[tried[best]]), tails, doubt_j)


def learn_window(
    updates: SensorUpdates, pieces: Pieces, start_s: float, end_s: float, windows: Evidence, floor_w: float
) -> Response:
    """Weigh the rival windows over which a power reading averages, given the evidence so far."""
    contest = _Contest(updates, pieces, start_s, end_s, floor_w, max(windows))
    if not contest.has_work:
        return Response(likeliest(windows), windows, 0.0)
    offsets_s = possible_offsets_s(updates)
    rivals = [replace(updates, window_s=window_s) for window_s in windows]
    joint, doubt_j, _ = contest.weigh(rivals, offsets_s[::COARSE], list(windows.values()), WINDOW_CAUTION)

    # A window that is a tenth out would pass for a shape within the tasks.
    window, offset = np.unravel_index(joint.argmax(), joint.shape)
    finer_s = list(windows)[window] * FINER_WINDOWS
    near_s = offsets_s[np.abs(np.arange(len(offsets_s)) - COARSE * offset) <= COARSE + 1]
    finer = contest.weigh([replace(updates, window_s=window_s) for window_s in finer_s], near_s, [0.0], 1.0).joint

    left = {window_s: each for window_s, each in _by_rival(list(windows), joint).items() if each > -RULED_OUT}
    return Response(float(finer_s[finer.max(axis=1).argmax()]), left, doubt_j)


class _Weighing(NamedTuple):
    """How rival responses fared on one window's updates."""

    joint: Floats  # the log likelihood of each rival at each offset
    doubt_j: Floats  # the standard deviation that they leave in each task's energy
    task_j: Floats  # each task's energy under each rival, at its best offset


class _Contest:
    """The updates of one window that tell most about the sensor's response."""

    def __init__(
        self, updates: SensorUpdates, pieces: Pieces, start_s: float, end_s: float, floor_w: float, window_s: float
    ) -> None:
        self._updates, self._pieces, self._floor_w = updates, pieces, floor_w
        self._start_s, self._end_s = start_s, end_s
        self._states, self._near_work = states_near_work(updates, pieces, window_s)
        self.has_work = bool(self._near_work.any())

    def weigh_with_shapes(self, rivals: Sequence[SensorUpdates]) -> _Weighing | None:
        """Weigh them with shapes in the states that take turns, if that explains what the first rival leaves."""
        flat_terms, offsets_s = Terms.of(self._states), possible_offsets_s(rivals[0])
        if (parts := flat_terms.in_parts()) is None:
            return None
        flat = self.weigh(rivals[:1], offsets_s, [0.0], 1.0)
        shaped = self.weigh(rivals, offsets_s[::COARSE], [0.0], 1.0, parts.states)
        more_terms = len(Terms.of(parts.states).state) - len(flat_terms.state)
        return shaped if shaped.joint.max() - flat.joint.max() > TELLING * more_terms else None

    def weigh(
        self,
        rivals: Sequence[SensorUpdates],
        offsets_s: Floats,
        earlier: Sequence[float],
        caution: float,
        states: States | None = None,
    ) -> _Weighing:
        updates, near_work, terms = self._updates, self._near_work, Terms.of(states or self._states)
        # A change shows the response only together with the levels on either side of it.
        change_w = np.where(near_work, maximum_filter1d(np.abs(np.gradient(updates.power_w)), AROUND_A_CHANGE), -1)
        chosen = near_work & (np.argsort(np.argsort(-change_w)) < CHOOSING_UPDATES)
        shifted_s = updates.time_s - offsets_s[:, None]
        problem = Problem.of(rivals, shifted_s, chosen, terms, self._pieces, self._start_s, self._end_s)
        powers = fit_powers(problem.seen, problem.energy_j, terms.prior(self._floor_w, updates.power_w[near_work]))
        joint = caution * powers.evidence.reshape(len(rivals), -1) + np.array(earlier)[:, None]
        by_offset_j = problem.task_j(powers)
        doubt_j = spread_j(by_offset_j, softmax(joint.ravel()), int(joint.argmax()))
        task_j = by_offset_j.reshape(*joint.shape, -1)[np.arange(len(rivals)), joint.argmax(axis=1)]
        scale = near_work.sum() / chosen.sum()
        return _Weighing(joint, doubt_j * scale, task_j * scale)


def _by_rival(lengths_s: Sequence[float], joint: Floats) -> Evidence:
    evidence = logsumexp(joint, axis=1)
    return dict(zip(lengths_s, (evidence - evidence.max()).tolist(), strict=True))
