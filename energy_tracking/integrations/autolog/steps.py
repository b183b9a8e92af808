"""Counts the steps of a plain loop from the steps of its optimisers."""

from __future__ import annotations

from typing import Any


class StepCounter:
    """A loop has gone round when an optimiser updates parameters that it has already updated in this round.

    So a GAN's two optimisers make one step, and so does one that is stepped once for each group. An optimiser is known
    by its parameters, as it may be made anew.
    """

    def __init__(self) -> None:
        self.round: set[int] = set()
        self._joined: int | None = None  # the latest optimiser, if it has joined another's step

    def count(self, key: int) -> int:
        """Give the number of the loop's steps that a step adds, of the optimiser with that `first_parameter_id`."""
        joined, self._joined = self._joined, None
        if self.round and key not in self.round:
            self.round.add(key)
            self._joined = key
            return 0
        self.round = {key}
        # One that steps twice in a row is taking turns with the other, so its first step was one of its own too.
        return 2 if joined == key else 1


def first_parameter_id(optimizer: Any) -> int:
    for group in optimizer.param_groups:
        if group["params"]:
            return id(group["params"][0])
    return id(optimizer)
