"""Sends batches to one MLflow run, through a client of our own: the fluent API would start runs from our thread."""

from __future__ import annotations

import os
import posixpath
import re
import tempfile
from pathlib import Path

from mlflow import MlflowClient
from mlflow.entities import Metric, RunTag
from mlflow.exceptions import MlflowException
from mlflow.tracking.context.registry import resolve_tags

from energy_tracking.trackers.base import Batch, TrackerError

DEFAULT_EXPERIMENT_ID = "0"
PASSING_ERRORS = ("INTERNAL_ERROR", "TEMPORARILY_UNAVAILABLE", "REQUEST_LIMIT_EXCEEDED")


class MlflowTracker:
    def __init__(self, uri: str, run_id: str | None) -> None:
        """With no `run_id`, the first batch starts a run, in the experiment that is set now."""
        self._uri, self._run_id = uri, run_id
        self._owns_run = run_id is None
        # mlflow.set_experiment sets the first of these.
        self._experiment_id = os.environ.get("MLFLOW_EXPERIMENT_ID")
        self._experiment_name = os.environ.get("MLFLOW_EXPERIMENT_NAME")
        self._client: MlflowClient | None = None

    def __str__(self) -> str:
        return _without_secrets(
            f"MLflow run {self._run_id} at {self._uri}" if self._run_id else f"MLflow at {self._uri}"
        )

    def send(self, batch: Batch) -> None:
        try:
            self._send(batch)
        except Exception as error:
            if self._client is None and re.match(r"file:|[^:]*$", self._uri):
                remedy = "MLflow no longer takes a folder as its store, so use one like sqlite:///mlflow.db."
            else:
                remedy = "Check the tracking URI and the run."
            passing = isinstance(error, MlflowException) and error.error_code in PASSING_ERRORS
            message = _without_secrets(f"Could not log to {self} ({error}). {remedy}")
            raise TrackerError(message, passing=passing and self._client is not None) from error

    def _send(self, batch: Batch) -> None:
        client = self._client = self._client or MlflowClient(self._uri)
        run_id = self._run_id = self._run_id or self._start_run(client)
        if batch.metrics or batch.tags:
            metrics = [
                Metric(key, float(value), timestamp_ms, int(step)) for key, value, step, timestamp_ms in batch.metrics
            ]
            tags = [RunTag(key, value) for key, value in batch.tags.items()]
            client.log_batch(run_id, metrics=metrics, tags=tags, synchronous=True)
        for path, render in batch.artifacts.items():
            with tempfile.TemporaryDirectory() as folder:
                file = Path(folder, posixpath.basename(path))
                file.write_bytes(render())
                client.log_artifact(run_id, str(file), posixpath.dirname(path))
        if batch.status == "RUNNING" and self._owns_run:
            client.update_run(run_id, batch.status)
        elif batch.status and self._owns_run:
            client.set_terminated(run_id, batch.status)

    def _start_run(self, client: MlflowClient) -> str:
        experiment_id = self._experiment_id
        if experiment_id is None and self._experiment_name:
            found = client.get_experiment_by_name(self._experiment_name)
            experiment_id = found.experiment_id if found else client.create_experiment(self._experiment_name)
        # create_run alone leaves out the user, source and commit tags that start_run would add.
        return str(client.create_run(experiment_id or DEFAULT_EXPERIMENT_ID, tags=resolve_tags()).info.run_id)


def _without_secrets(text: str) -> str:
    return re.sub(r"(?<=://)[^/\s]*@", "", text)
