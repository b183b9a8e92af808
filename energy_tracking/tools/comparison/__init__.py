"""Which run used less energy, and whether the difference is real."""

from __future__ import annotations

import os
from collections.abc import Sequence

from energy_tracking.errors import InputError
from energy_tracking.export.stored import MAX_LISTED
from energy_tracking.tools.comparison.document import Comparison, compared
from energy_tracking.tools.comparison.headline import Measure
from energy_tracking.tools.comparison.side import RUN, SAMPLE, TASK
from energy_tracking.tools.comparison.sources import Source, sides_of


def compare(
    *runs: Source,
    experiment: str | None = None,
    group_by: str | Sequence[str] = (),
    tracking_uri: str | os.PathLike[str] | None = None,
    per: str | None = None,
    above_idle: bool = False,
    task: str | None = None,
) -> Comparison:
    """Rank runs by their energy for the same work, idle included, and compare each with the first.

    A run is an MLflow run's id or name, a record or a result of `measure`, or a file that holds one. A list of those
    is pooled as repeats. With `experiment`, the runs are that experiment's, pooled where the `group_by` params agree,
    and `runs` may pick and order them. `per` ("run", "sample" or "task") and `above_idle` choose another figure to rank
    by, and `task` the task whose samples or steps count the work. What cannot be found or read raises ValueError.
    See docs/comparing.md.
    """
    if per not in (None, RUN, SAMPLE, TASK):
        raise ValueError(f'per={per!r} is not valid. Give "run", "sample" or "task", or None to go by the work.')
    params = [group_by] if isinstance(group_by, str) else list(group_by or ())
    sides, left_out = sides_of(runs, experiment, params, tracking_uri)
    if task is not None and task not in sides[0].tasks:
        known = ", ".join(map(repr, sides[0].tasks[:MAX_LISTED])) or "none"
        raise InputError(f"{sides[0].name} has no task {task!r}. Give one of its tasks. The largest are: {known}.")
    return compared(sides, left_out, Measure.chosen(sides, per, above_idle, task))
