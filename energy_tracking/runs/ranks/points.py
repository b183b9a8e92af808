"""Adds the ranks' points, so that a series too is of the whole job."""

from __future__ import annotations

import time
from collections import defaultdict, deque
from collections.abc import Iterable, Mapping, Set

from energy_tracking.analysis.series import Point

MAX_WAIT_S = 30.0
MAX_POINTS = 1000  # of one rank's series, that rank 0 has not caught up with


class PointSums:
    """Holds rank 0's chart points until the other ranks' can be added to them."""

    def __init__(self) -> None:
        self._own: list[tuple[float, str, Point]] = []
        self._theirs: defaultdict[tuple[int, str, str], deque[Point]] = defaultdict(lambda: deque(maxlen=MAX_POINTS))

    def add(self, rank: int, points: Iterable[tuple[str, Point]]) -> None:
        for task, point in points:
            if rank:
                self._theirs[rank, task, point.series].append(point)
            else:
                self._own.append((time.perf_counter(), task, point))

    def take(self, tasks: Mapping[int, Set[str]], closing: bool) -> list[tuple[str, Point]]:
        """Rank 0's points, each plus the point of every other rank that covers its step, once those are in.

        `tasks` has the ranks to add, each with the tasks that it is known to run: none at first.
        """
        sums, waiting = [], []
        for since_s, task, point in self._own:
            ranks = [rank for rank, known in tasks.items() if task in known or not known]
            covering = [_covering(self._theirs[rank, task, point.series], point.step) for rank in ranks]
            found = [each for each in covering if each]
            if not closing and time.perf_counter() < since_s + MAX_WAIT_S and not _reach(covering, point.step):
                waiting.append((since_s, task, point))
            elif len(found) == len(covering):  # a point that lacks a rank is absent, not low
                sums.append((task, point._replace(value_mj=point.value_mj + sum(each.value_mj for each in found))))
        self._own = waiting
        if closing:
            self._theirs.clear()
        return sums


def _covering(points: deque[Point], step: int) -> Point | None:
    """The first that ends at that step or later, or else the last."""
    while len(points) > 1 and points[0].step < step:
        points.popleft()
    return points[0] if points else None


def _reach(points: Iterable[Point | None], step: int) -> bool:
    return all(point and point.step >= step for point in points)
