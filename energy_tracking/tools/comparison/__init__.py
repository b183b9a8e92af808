"""Which run used less energy, and whether the difference is real."""

from __future__ import annotations

import os
from collections.abc import Sequence

from energy_tracking.errors import InputError
from energy_tracking.export.stored import MAX_LISTED
from energy_tracking.tools.comparison import gate
from energy_tracking.tools.comparison.document import Comparison, compared
from energy_tracking.tools.comparison.headline import Measure
from energy_tracking.tools.comparison.quality import chosen_metrics
from energy_tracking.tools.comparison.race import Race
from energy_tracking.tools.comparison.side import RUN, SAMPLE, TASK, TOKEN
from energy_tracking.tools.comparison.sources import Source, sides_of
from energy_tracking.tools.comparison.target import Target


def compare(
    *runs: Source,
    experiment: str | None = None,
    group_by: str | Sequence[str] = (),
    tracking_uri: str | os.PathLike[str] | None = None,
    per: str | None = None,
    above_idle: bool = False,
    task: str | None = None,
    until: str | None = None,
    metric: str | Sequence[str] = (),
    fail_above: float | str | None = None,
    details: bool = False,
) -> Comparison:
    """Rank runs by their energy for the same work, idle included, and compare each with the first.

    A run is an MLflow run's id or name, a record or a result of `measure`, or a file that holds one. A list of those
    is pooled as repeats. With `experiment`, the runs are that experiment's, pooled where the `group_by` params agree,
    and `runs` may pick and order them. `per` ("run", "sample" or "task") and `above_idle` choose another figure to rank
    by, and `task` the task whose samples or steps count the work.

    `until`, such as "val_acc>=0.9", ranks by the energy used until a logged metric first met that target. `metric`
    names the metrics whose last values are shown, in place of the validation metrics. With `fail_above`, a share such
    as 0.05, the result's "passed" says whether every run was judged, and none is that much higher beyond its margin.

    The result prints as the ranking and its verdicts, and with `details` as each task's figures too. It holds them all
    either way. What cannot be found or read raises ValueError. See docs/comparing.md.
    """
    if per not in (None, RUN, SAMPLE, TASK):
        raise ValueError(f'per={per!r} is not valid. Give "run", "sample" or "task", or None to go by the work.')
    if until is not None and (per or above_idle):
        raise InputError("The energy to a target is the whole run's, idle included. Leave out --per and --above-idle.")
    target = None if until is None else Target.parse(until)
    most_pct = None if fail_above is None else gate.limit_pct(fail_above)
    race = Race(target) if target else None
    sides, left_out = sides_of(runs, experiment, _listed(group_by), tracking_uri, race)
    metrics = chosen_metrics(sides, _listed(metric), target)
    if task is not None and task not in sides[0].tasks:
        known = ", ".join(map(repr, sides[0].tasks[:MAX_LISTED])) or "none"
        raise InputError(f"{sides[0].name} has no task {task!r}. Give one of its tasks. The largest are: {known}.")
    measure = Measure.chosen(sides, per, above_idle, task)
    comparison = compared(sides, left_out, measure, metrics, race)
    headline_only = bool(per or above_idle or target) or measure.figure.per == TOKEN
    comparison |= gate.checked(comparison, most_pct, headline_only)
    comparison.prints_details = details
    return comparison


def _listed(names: str | Sequence[str]) -> list[str]:
    return [names] if isinstance(names, str) else list(names or ())
