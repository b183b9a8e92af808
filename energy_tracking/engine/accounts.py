"""Tells the calls whose handles are kept what they cost."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np

from energy_tracking.analysis.baseline import Baseline, subtracted_error_j
from energy_tracking.analysis.finished import BUSY_S, ENERGY_J, ERROR_J, Finished, whole_j
from energy_tracking.analysis.readout import USUAL_PERIOD_S
from energy_tracking.recorder.account import Cost
from energy_tracking.recorder.timeline import Timeline

EDGE_DOUBT = 0.2  # of the energy of a tick that a call shares with others of its task, which are taken to draw alike


def settle(
    timeline: Timeline, blocks: Sequence[Finished], until_s: float, baseline_of: Callable[[int], Baseline | None]
) -> None:
    """With no blocks, it only forgets the spans that have ended by then."""
    for account, task, start_s, end_s in timeline.take_watched(until_s) if blocks else ():
        block = next((each for each in blocks if end_s <= each.end_s), blocks[-1])
        cost = _cost(block, task, start_s, end_s, baseline_of(task))
        account.costs[timeline] = account.costs[timeline].plus(cost) if timeline in account.costs else cost
    timeline.take_watched(until_s)
    timeline.accounted_s = max(timeline.accounted_s, until_s)


def _cost(block: Finished, task: int, start_s: float, end_s: float, baseline: Baseline | None) -> Cost:
    seconds, spans = end_s - start_s, block.spans
    if not len(rows := np.flatnonzero(spans["task"] == task)):
        return Cost(seconds, None)
    row = rows[np.argmin(np.abs(spans["start_s"][rows] - start_s) + np.abs(spans["end_s"][rows] - end_s))]
    packed_s = spans["end_s"][row] - spans["start_s"][row]  # with others, if it was very short
    cost = block.costs[row] * seconds / (packed_s or 1)
    if not block.curve or (energy_j := whole_j(cost)) is None:
        return Cost(seconds, None)
    others = 1 - block.costs[row, ENERGY_J] / (block.costs[rows, ENERGY_J].sum() or 1)
    edges_j = EDGE_DOUBT * math.sqrt(2 * max(0, others)) * energy_j * USUAL_PERIOD_S / max(seconds, USUAL_PERIOD_S)
    error_j = math.hypot(cost[ERROR_J], edges_j, energy_j - cost[ENERGY_J])
    if baseline is None:
        return Cost(seconds, energy_j, None, error_j)
    busy_s = float(cost[BUSY_S])
    return Cost(seconds, energy_j, baseline.power_w * busy_s, error_j, subtracted_error_j([(baseline, busy_s)]))
