"""The model of the GPU's power: one term or two for each state.

Every state draws a power for as long as it lasts. A task may also cost a fixed energy each time that it runs, however
long the host holds it up. Without a term for that, the energy of a host-bound step would go to the gap after it, whose
total time tells the number of steps in an update better than the steps' own time does.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from energy_tracking.analysis.data import Floats, Indices, Mask
from energy_tracking.analysis.powers import Prior
from energy_tracking.analysis.states import MAX_STATES, States

# The prior's standard deviations, as multiples of the highest power that any update shows.
TASK_SPREAD = 3.0  # a short task can draw far more than the update around it
GAP_SPREAD = 0.5  # of the power above the floor: most gaps hold no work, and some hold untracked work
UNSEEN_WORK = 2.0  # of the floor: what such work may draw above it, however light the tracked work is
EMPTY_GAP_SPREAD = 0.15  # of the floor: about what raised clocks add to it

OFTEN = 8  # occurrences in a block
RIVAL_SHARE = 0.02  # of the time of the states that occur often
SHAPELESS_S = 0.003  # no shape shows within less
PART_S = 0.015  # into which a long state is cut to show its shape
FEWEST_PARTS, MOST_PARTS = 4, 20  # of one state, and of all


class Parts(NamedTuple):
    """States that have been cut to show their shapes."""

    states: States
    doubt_s: float  # how far a shape may still move the line between two of them


@dataclass(frozen=True)
class Terms:
    """The terms by time come first, in the states' order. Those by occurrence follow."""

    states: States
    state: Indices  # of each term
    works: Floats  # 1 for a state in which a task runs, else 0
    length_s: Floats  # each state's mean, from knot to knot
    spread: Floats  # from each knot to the next: its state's mean time for a call, over its own

    @classmethod
    def of(cls, states: States) -> Terms:
        length_s, occurrences = np.diff(states.knot_s), np.bincount(states.state)
        works = np.bincount(states.state, states.busy).clip(max=1)
        state = np.r_[np.arange(len(states)), np.flatnonzero((works > 0) & (occurrences > 1))]
        total_s = np.bincount(states.state, length_s)
        call_s = total_s / np.bincount(states.state, states.calls)
        return cls(states, state, works, total_s / occurrences, call_s[states.state] * states.calls / length_s)

    def integral(self) -> Callable[..., Floats]:
        """How much of each term there has been by given times. The terms are the result's first axis."""
        return partial(self.states.integral, np.array([self.rate_w(one) for one in np.eye(len(self.state))]))

    def rate_w(self, power_w: Floats) -> Floats:
        """The GPU's power from each knot to the next, given each term's."""
        count = len(self.states)
        by_occurrence_w = np.bincount(self.state[count:], power_w[count:], minlength=count)
        return np.asarray(power_w[self.states.state] + by_occurrence_w[self.states.state] * self.spread)

    def prior(self, floor_w: float, update_w: Floats) -> Prior:
        by_time, works = np.arange(len(self.state)) < len(self.states), self.works[self.state] > 0
        gap_w = GAP_SPREAD * max(update_w.max() - floor_w, UNSEEN_WORK * floor_w)
        return Prior(
            least_w=np.where(by_time, floor_w, 0.0),
            likely_w=np.where(works, update_w.mean(), floor_w) * by_time,
            error_w=np.where(works, TASK_SPREAD * update_w.max(), gap_w),
        )

    def in_parts(self) -> Parts | None:
        """Cut the states that take turns often and hold much of the time, if there are two or more."""
        occurrences = np.bincount(self.states.state)
        often_s = self.length_s * occurrences * (occurrences >= OFTEN)
        rivals = often_s > RIVAL_SHARE * often_s.sum()
        rivals &= (rivals.sum() > 1) & (self.length_s > SHAPELESS_S) & (len(rivals) < MAX_STATES / 2)
        if not rivals.any():
            return None
        length_s = self.length_s[rivals]
        count = max(FEWEST_PARTS, min(round(length_s.max() / PART_S), MOST_PARTS // len(length_s)))
        return Parts(self.states.cut(rivals, count), float(length_s.min()) / FEWEST_PARTS)

    def brief_gaps(self, period_s: float) -> Mask:
        """The terms of gaps too short to fill an update, whose power can only be inferred."""
        return np.asarray(((self.works == 0) & (self.length_s < period_s))[self.state])


def with_empty(gaps: Mask, prior: Prior) -> Prior:
    """The prior under which those gaps hold no work."""
    error_w = EMPTY_GAP_SPREAD * prior.least_w
    return replace(prior, likely_w=prior.likely_w + gaps * error_w, error_w=np.where(gaps, error_w, prior.error_w))
