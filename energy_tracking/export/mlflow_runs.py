"""Which MLflow run the job is in. These run on the job's threads, so none of them waits for a server."""

from __future__ import annotations

import importlib
import os
import sys
import threading
from pathlib import Path
from typing import Any

from energy_tracking import packages
from energy_tracking.errors import warn_once

_FLUENT = "mlflow.tracking.fluent"


def load() -> Any:
    """Import MLflow. It takes seconds and cannot be done at exit, so this comes before the first idle."""
    packages.require("An MLflow store", "mlflow")
    if "mlflow" not in sys.modules:  # we are the ones to bring it in, so it must not report its use
        os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
    return importlib.import_module("mlflow")


def can_load() -> bool:
    """An install without MLflow is no fault, and only a broken one is warned of."""
    if not packages.are_installed("mlflow"):
        return False
    try:
        load()
    except ImportError as error:
        warn_once(f"MLflow cannot be imported ({error}), so it gets no figures. Run: pip install --upgrade mlflow")
        return False
    return True


def tracking_uri() -> str:
    mlflow = load()
    uri = str(mlflow.get_tracking_uri())
    if uri.startswith("file:") and not mlflow.is_tracking_uri_set():
        try:
            mlflow.MlflowClient(uri)
        except mlflow.MlflowException:  # an old mlruns/ makes a recent MLflow default to a store that it refuses
            return f"sqlite:///{Path('mlflow.db').absolute()}"
    return uri


def active_run_id() -> str | None:
    return str(run.info.run_id) if (run := active_run()) else None


def active_run() -> Any:
    try:
        run = (fluent := sys.modules[_FLUENT]).active_run()
    except (KeyError, AttributeError):  # it has not been imported, or not to the end
        return None
    if run is None and threading.current_thread() is not threading.main_thread():
        # MLflow keeps one active run a thread, and has no public way to see the run that a worker was started under.
        run = getattr(fluent, "_get_latest_active_run", lambda: None)()
    return run


def active_model_id() -> str | None:
    """Give the LoggedModel to which MLflow would attach a metric that this thread logs."""
    return getattr(sys.modules.get(_FLUENT), "get_active_model_id", lambda: None)()


def has_own_run() -> bool:
    """Say whether this very thread has started a run that is still active."""
    return bool(getattr(sys.modules.get(_FLUENT), "active_run", bool)())


def last_ended_run_id() -> str | None:
    # The public last_active_run() fetches the run from the store.
    last = getattr(sys.modules.get(_FLUENT), "_last_active_run_id", None)
    return str(run_id) if last is not None and (run_id := last.get()) else None


def inherited_run_id() -> str | None:
    """The run that a launcher such as `mlflow run` made for this process."""
    return os.environ.get("MLFLOW_RUN_ID") or None
