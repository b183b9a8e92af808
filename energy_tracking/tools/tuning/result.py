"""What `tune` found: as a table, and as runs in MLflow."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Mapping
from typing import Any

from energy_tracking.export.stored import Store
from energy_tracking.record.table import Table
from energy_tracking.record.text import tuning_table
from energy_tracking.runs.run import Run

TRACKER_START_S = 30.0
MARKED = ("best", "baseline")  # the statuses that a run's name shows


class Tuning(dict[str, Any]):
    """What `tune` found, under the keys that its docstring lists. It prints as a table."""

    def __repr__(self) -> str:
        return self.table().text()

    def _repr_html_(self) -> str:
        return self.table().html()

    def table(self) -> Table:
        return tuning_table(self, self["source"])


def log_candidates(result: Tuning, run: Run) -> None:
    """Give each candidate an MLflow run inside the search's own."""
    if (found := run.destination.mlflow_run(TRACKER_START_S)) is None:
        return
    store, parent_id = Store(found[0]), found[1]
    rows = result["candidates"]
    marked = [row for status in MARKED for row in rows if row["status"] == status]
    has_limits = len({row["power_limit_w"] for row in rows} - {None}) > 1
    with store.asking("log the candidates"), contextlib.redirect_stdout(sys.stderr):  # where MLflow prints links
        client, experiment_id = store.client, store.client.get_run(parent_id).info.experiment_id
        # MLflow lists the newest run first, and charts only the first ten.
        for row in reversed([*marked, *(row for row in rows if row not in marked)]):
            tags = {
                "mlflow.parentRunId": parent_id,
                "energy.tune.status": row["status"],
                "energy.tune.source": result["source"],
            }
            run_id = client.create_run(experiment_id, run_name=_run_name(row, has_limits), tags=tags).info.run_id
            client.log_param(run_id, "candidate", row["name"])
            for key, figure in (("unit_mj", "mj_per_sample"), ("unit_ms", "ms_per_sample"), ("power_limit_w",) * 2):
                if row[figure] is not None:
                    client.log_metric(run_id, f"energy/{key}", float(f"{row[figure]:.5g}"))
            client.set_terminated(run_id, "FAILED" if row["status"] == "failed" else "FINISHED")


def _run_name(row: Mapping[str, Any], has_limits: bool) -> str:
    """Put the mark and the limit before the candidate's name, as MLflow cuts a long name at its end."""
    mark = f"{row['status']}: " if row["status"] in MARKED else ""
    limit = f"{row['power_limit_w']:g} W, " if has_limits and row["power_limit_w"] else ""
    return f"{mark}{limit}{row['name']}"
