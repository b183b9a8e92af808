"""Adds a profile to an MLflow run and to its report, and fetches a baseline from another."""

from __future__ import annotations

import csv
import io
import json
from collections.abc import Sequence
from dataclasses import astuple, fields
from pathlib import Path
from typing import Any

from energy_tracking.errors import InputError
from energy_tracking.export import mlflow_runs
from energy_tracking.export.keys import FOLDER, RECORD, REPORT
from energy_tracking.export.presentation import present
from energy_tracking.export.stored import Store, open_run
from energy_tracking.export.uris import as_uri, without_secrets
from energy_tracking.record import profile as layout
from energy_tracking.record.profile import Baseline, Kernel, Profile, Range, Row
from energy_tracking.record.profile_tables import TOP, profile_tables


def fetch_baseline(source: str, task: str | None, tracking_uri: str | None) -> Baseline:
    """By default, of the run's main task."""
    run = open_run(source, tracking_uri)
    record = run.record
    if "profiled" in record["flags"]:
        raise InputError(f"The baseline {run.name!r} was profiled itself. Give a run that had no profiler attached.")
    if (task := task or record["task"]) not in record["tasks"]:
        known = ", ".join(map(repr, list(record["tasks"])[:10])) or "none"
        raise InputError(f"The baseline {run.name!r} has no task {task!r}, only {known}. Give --task, or another run.")
    figures = record["tasks"][task]
    if (adjusted_mj := figures["idle_adjusted_mj_per_task"]) is not None:
        return Baseline(run.name, task, adjusted_mj, figures["margin_mj_per_task"], True, record["source"])
    if (unadjusted_mj := figures["unadjusted_mj_per_task"]) is not None:
        return Baseline(run.name, task, unadjusted_mj, None, False, record["source"])
    raise InputError(f"The baseline {run.name!r} has no energy figure for {task!r}. Give a run that had a sensor.")


def find_run(id_or_name: str, tracking_uri: str | None) -> tuple[str, str]:
    store = Store(tracking_uri)
    return store.uri, store.find(id_or_name).info.run_id


def start_run(tool: str, tracking_uri: str | None) -> tuple[str, str]:
    """For a profile that belongs to no run yet. It has no energy figure."""
    mlflow, uri = mlflow_runs.load(), as_uri(tracking_uri or mlflow_runs.tracking_uri())
    try:
        mlflow.set_tracking_uri(uri)
        inherited = mlflow_runs.inherited_run_id()
        return uri, inherited or _new_run(mlflow, tool)
    except Exception as error:
        raise InputError(
            without_secrets(f"Could not start a run at {uri} ({error}). Check the tracking URI.")
        ) from error


def log_profile(profile: Profile, run: tuple[str, str], raw_report: Path | None) -> str:
    """Returns where it went. A run keeps one profile from each tool."""
    uri, run_id = run
    store, folder = Store(uri), f"{FOLDER}/{layout.FOLDER}/{profile.tool}"
    files = {
        layout.FILE: json.dumps(profile.to_json(), indent=1),
        "kernels.csv": _csv(Kernel, profile.kernels),
        "cuda_api.csv": _csv(Row, profile.cuda_api),
        "ranges.csv": _csv(Range, profile.ranges),
    }
    with store.asking(f"add the profile to run {run_id}"):
        for name, text in files.items():
            store.client.log_text(run_id, text, f"{folder}/{name}")
        if raw_report:
            store.client.log_artifact(run_id, str(raw_report), folder)
        if f"{FOLDER}/{RECORD}" in store.files(run_id):
            present(uri, run_id)
        else:
            store.client.log_text(run_id, _page(profile), f"{FOLDER}/{REPORT}")
    return f"MLflow run {run_id} at {store}"


def _new_run(mlflow: Any, tool: str) -> str:
    with mlflow.start_run(run_name=f"{tool} profile", tags={"energy.quality": "profiled"}) as run:
        return str(run.info.run_id)


def _page(profile: Profile) -> str:
    from energy_tracking.report.page import fill  # which brings Matplotlib

    return fill("profile.html", tool=profile.tool, sections=profile_tables(profile, 2 * TOP))


def _csv(kind: type[Row], rows: Sequence[Row]) -> str:
    writer = csv.writer(output := io.StringIO(), lineterminator="\n")
    writer.writerow(field.name for field in fields(kind))
    for row in rows:
        is_formula = row.name.startswith(("=", "+", "-", "@", "\t", "\r"))  # to a spreadsheet
        writer.writerow((f"'{row.name}" if is_formula else row.name, *astuple(row)[1:]))
    return output.getvalue()
