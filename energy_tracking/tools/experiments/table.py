"""`load_runs`."""

from __future__ import annotations

import os
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import pandas

from energy_tracking.errors import InputError, warn_once
from energy_tracking.export.stored import MAX_LISTED, Store, is_tracked
from energy_tracking.export.user_metrics import user_metrics
from energy_tracking.record.totals import with_idle_mj_per_sample

if TYPE_CHECKING:
    from mlflow.entities import Run

LEADING = ("run_name", "task", "parent", "energy_j", "own_j", "invocations", "samples", "unit")
OF_RUN = ("total_j", "duration_s", "source", "quality", "spoiled")


def load_runs(experiment: str | int, *, tracking_uri: str | os.PathLike[str] | None = None) -> pandas.DataFrame:
    """Load an MLflow experiment, by its name or id, with a row for each run and task, the oldest run first.

    A row has the task's figures, and the run's `run_name`, `run_id`, `status`, `start_time`, `total_j`, `duration_s`,
    `source`, `quality` and `spoiled`. Params are in `params.NAME`, and the last values of your own metrics in
    `metrics.NAME`. `parent` is the enclosing task, whose `energy_j` holds this one's too, so sum `own_j`, which leaves
    out the tasks inside. An unknown experiment raises ValueError.
    """
    store, rows, unread = Store(tracking_uri), list[dict[str, Any]](), []
    for run in filter(is_tracked, store.runs_of(experiment)):
        try:
            rows += _rows(run, store.opened(run).record)
        except InputError as error:
            unread.append(str(error))
    if unread:
        warn_once(f"{len(unread):,} runs of {experiment!r} are left out. {' '.join(unread[:MAX_LISTED])}")
    return pandas.DataFrame(rows, columns=list(dict.fromkeys([*LEADING, *(key for row in rows for key in row)])))


def _rows(run: Run, record: dict[str, Any]) -> Iterator[dict[str, Any]]:
    shared = {
        **{key: record.get(key) for key in OF_RUN},
        "run_name": run.info.run_name,
        "run_id": run.info.run_id,
        "status": run.info.status,
        "start_time": pandas.Timestamp(run.info.start_time, unit="ms", tz="UTC"),
        **{f"params.{name}": value for name, value in run.data.params.items()},
        **{f"metrics.{name}": value for name, value in user_metrics(run.data.metrics).items()},
    }
    for task, figures in record["tasks"].items():
        plain = {key: value for key, value in figures.items() if key != "inside"}
        yield {"task": task, "unadjusted_mj_per_sample": with_idle_mj_per_sample(figures), **plain, **shared}
