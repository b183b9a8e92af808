"""The saved view that shows energy in MLflow's table of runs, which by default has no metric or tag column.

The format is internal to MLflow's UI, so a test opens the view in a browser.
"""

from __future__ import annotations

import json
import re
import time
from collections.abc import Container, Mapping, Sequence
from typing import TYPE_CHECKING

from energy_tracking.export.keys import CUMULATIVE
from energy_tracking.export.user_metrics import user_metrics, validation_metrics

if TYPE_CHECKING:
    from mlflow import MlflowClient

KEY, NAME = "gpu-energy", "GPU energy"
TAG = f"mlflow.sharedViewState.{KEY}"
# Widths are in pixels, whatever the window's. In one of 1280, MLflow leaves 946 for them all, and beside its assistant
# 626, which reach as far as the source.
FIXED = {"attributes.`Run Name`": 276, "runDateAndNestInfo": 44}  # the second then shows the status alone
COLUMNS = {
    "metrics.`energy/total_j`": 98,
    "metrics.`energy/unit_mj`": 102,
    "tags.`energy.source`": 104,
    "tags.`energy.quality`": 102,
    "metrics.`energy/samples`": 108,
    # Only `tune`'s candidates have these. MLflow shows no column or chart of what no run has.
    "metrics.`energy/unit_ms`": 108,
    "tags.`energy.tune.source`": 132,
}
BAR_CHARTS = ("energy/total_j", "energy/unit_mj", "energy/unit_ms")
MAX_USER_COLUMNS, USER_COLUMN_PX = 2, 110  # which follow those
SECTIONS = "compareRunSections"
SECTION_NAMES = {"": "Model metrics", "system": "System metrics"}  # any other is named for its keys' prefix
MAX_SECTIONS = 12  # as older versions of MLflow keep only 5,000 characters in a tag
WORKFLOW = "workflowType=machine_learning"  # without it, the UI opens on a page that has no runs


def add_view(client: MlflowClient, experiment_id: str, metrics: Mapping[str, float]) -> None:
    """Save the view for runs like one with those metrics. The user's first validation metrics get a column each.

    One that is there already may have been changed by the user, and stays, unless it is ours with no such column yet.
    """
    columns = validation_metrics(user_metrics(metrics))[:MAX_USER_COLUMNS]
    saved = client.get_experiment(experiment_id).tags.get(TAG)
    if saved is None or (columns and _is_plain(saved)):
        state = _state(columns) | {SECTIONS: _sections(metrics, charted=[*BAR_CHARTS, *columns[:1]])}
        view = {"name": NAME, "createdAt": round(1000 * time.time()), "state": json.dumps(state)}
        client.set_experiment_tag(experiment_id, TAG, json.dumps(view))


def view_link(server: str, experiment_id: str) -> str:
    address = re.sub(r"(?<=://)[^/]*@", "", server).rstrip("/")
    return f"{address}/#/experiments/{experiment_id}/runs?{WORKFLOW}&viewStateShareKey={KEY}"


def artifact_link(experiment_id: str, run_id: str, path: str) -> str:
    """Relative, so that it holds wherever the store is served."""
    return f"#/experiments/{experiment_id}/runs/{run_id}/artifacts/{path}?{WORKFLOW}"


def _state(user_columns: Sequence[str]) -> dict[str, object]:
    widths = COLUMNS | {f"metrics.`{key}`": USER_COLUMN_PX for key in user_columns}
    charts: list[dict[str, object]] = [{"type": "BAR", "metricKey": key} for key in BAR_CHARTS]
    against_energy = {"type": "LINE", "xAxisKey": "metric", "selectedXAxisMetricKey": CUMULATIVE, "lineSmoothness": 0}
    charts += [
        {"metricKey": key, "useGlobalLineSmoothing": False, "useGlobalXaxisKey": False, **against_energy}
        for key in user_columns[:1]
    ]
    return {
        "orderByKey": "metrics.`energy/total_j`",
        "orderByAsc": True,
        "selectedColumns": list(widths),
        "columnOrder": [*FIXED, *widths],  # without which the widths are ignored
        "columnWidths": FIXED | widths,
        "compareRunCharts": [
            {"uuid": f"{KEY}-{number}", "metricSectionId": KEY, **chart} for number, chart in enumerate(charts)
        ],
        "isAccordionReordered": True,
    }


def _sections(metrics: Mapping[str, float], charted: Container[str]) -> list[dict[str, object]]:
    """List the view's own section of charts, and then those that MLflow would make for the other metrics.

    MLflow puts three charts in a row, which in a window of 1280 leaves no room for their titles. These have one.
    """
    keys = [key for key in (*user_metrics(metrics), *sorted(metrics)) if key not in charted]
    prefixes = dict.fromkeys(key.rpartition("/")[0] for key in keys)
    names = [NAME, *(SECTION_NAMES.get(prefix, prefix) for prefix in prefixes)][:MAX_SECTIONS]
    return [
        {"uuid": f"{KEY}-section-{at}" if at else KEY, "name": name, "display": True, "isReordered": True, "columns": 1}
        for at, name in enumerate(names)
    ]


def _is_plain(saved: str) -> bool:
    """Say whether a saved view is ours, with no column for a metric of the user's."""
    try:
        state = json.loads(json.loads(saved)["state"])
        del state[SECTIONS]
    except (ValueError, KeyError, TypeError):
        return False
    return bool(state == _state([]))
