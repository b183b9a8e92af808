"""Talks to one MLflow run, through a client of our own: the fluent API would start runs from our thread."""

from __future__ import annotations

import contextlib
import os
import posixpath
import re
import socket
import tempfile
import time
import urllib.request
import uuid
from collections.abc import Container, Iterator
from dataclasses import replace
from pathlib import Path
from urllib.parse import urlsplit

from mlflow import MlflowClient
from mlflow.entities import Metric, RunTag, ViewType
from mlflow.exceptions import MlflowException
from mlflow.tracking.context.registry import resolve_tags

from energy_tracking.capture import handoff
from energy_tracking.errors import InputError
from energy_tracking.export.base import RUNNING, Address, Batch, Logged, TrackerError
from energy_tracking.export.keys import FOLDER
from energy_tracking.export.presentation import present
from energy_tracking.export.uris import database_file, without_secrets
from energy_tracking.record.folder import SEGMENTS, UNFINISHED, read_segments
from energy_tracking.record.segment import Segment

DEFAULT_EXPERIMENT_ID = "0"
KEY_TAG = "energy.run_key"
PASSING_ERRORS = ("INTERNAL_ERROR", "TEMPORARILY_UNAVAILABLE", "REQUEST_LIMIT_EXCEEDED")
PASSING_LIBRARIES = ("requests", "sqlalchemy", "urllib3")
CONNECT_S = 1.0


class MlflowTracker:
    def __init__(self, uri: str, run_id: str | None, address: Address | None = None) -> None:
        """With no `run_id`, the first batch starts a run: the one at `address`, or one in the experiment set now."""
        self.uri, self.run_id = _absolute(uri), run_id
        self._address = address or Address(without_secrets(self.uri), run_id)
        if address is None and run_id is None:
            self._address = replace(
                self._address,
                key=uuid.uuid4().hex,
                experiment_id=os.environ.get("MLFLOW_EXPERIMENT_ID"),  # which mlflow.set_experiment sets
                experiment_name=os.environ.get("MLFLOW_EXPERIMENT_NAME"),
                started_ms=round(1000 * time.time()),
            )
        self._client: MlflowClient | None = None

    def __str__(self) -> str:
        run = f" run {self.run_id}" if self.run_id else ""
        return f"MLflow{run} at {without_secrets(self.uri)}"

    def address(self) -> Address:
        if self._address.key and not self._address.tags:
            # create_run alone leaves out the user, source and commit tags that start_run would add.
            tags = {name: without_secrets(str(value)) for name, value in resolve_tags().items()}
            self._address = replace(self._address, tags=tags | {KEY_TAG: self._address.key})
        return replace(self._address, run_id=self.run_id)

    def send(self, batch: Batch) -> None:
        if not (batch.metrics or batch.tags or batch.artifacts or batch.status):
            return
        with self._connected() as (client, run_id):
            if batch.metrics or batch.tags:
                metrics = [Metric(key, float(value), at_ms, int(step)) for key, value, step, at_ms in batch.metrics]
                tags = [RunTag(key, value) for key, value in batch.tags.items()]
                client.log_batch(run_id, metrics=metrics, tags=tags, synchronous=True)
            for path, render in batch.artifacts.items():
                with tempfile.TemporaryDirectory() as folder:
                    file = Path(folder, posixpath.basename(path))
                    file.write_bytes(render())
                    client.log_artifact(run_id, str(file), posixpath.dirname(path))
            if self._address.key and batch.status == RUNNING:
                client.update_run(run_id, batch.status)
            elif self._address.key and batch.status:
                client.set_terminated(run_id, batch.status, batch.status_ms)
        if batch.ends_run:
            present(self.uri, run_id)

    def logged(self) -> Logged:
        with self._connected() as (client, run_id):
            data = client.get_run(run_id).data
        steps = {metric.key: metric.step for metric in data.to_proto().metrics}
        return Logged({**data.metrics, **data.tags}, steps)

    def segments(self, known: Container[str], run_id: str | None = None) -> list[Segment]:
        with self._connected() as (client, own_run_id), tempfile.TemporaryDirectory() as download:
            for name in (SEGMENTS, UNFINISHED):
                files = client.list_artifacts(run_id or own_run_id, folder := f"{FOLDER}/{name}")
                if any(Path(file.path).stem not in known and file.file_size != len("[]") for file in files):
                    fetched = client.download_artifacts(run_id or own_run_id, folder, download)
                    Path(fetched).rename(Path(download, name))  # stores differ in where they put it
            for file in Path(download).glob("*/*.json"):
                if file.stem in known:
                    file.unlink()
            return read_segments(Path(download))

    @contextlib.contextmanager
    def _connected(self) -> Iterator[tuple[MlflowClient, str]]:
        try:
            _knock(self.uri)
            self._client = self._client or MlflowClient(self.uri)
            self.run_id = self.run_id or self._start_run(self._client)
            handoff.note_run(self.uri, self.run_id)
            yield self._client, self.run_id
        except InputError:
            raise
        except Exception as error:
            if is_folder := self._client is None and bool(re.match(r"file:|[^:]*$", self.uri)):
                remedy = "MLflow no longer takes a folder as its store, so use one like sqlite:///mlflow.db."
            else:
                remedy = "Check the tracking URI and the run."
            message = without_secrets(f"Could not log to {self} ({error}). {remedy}")
            raise TrackerError(message, passing=_may_pass(error) and not is_folder) from error

    def _start_run(self, client: MlflowClient) -> str:
        address = self.address()
        experiment_id = address.experiment_id
        if experiment_id is None and address.experiment_name:
            found = client.get_experiment_by_name(address.experiment_name)
            experiment_id = found.experiment_id if found else client.create_experiment(address.experiment_name)
        experiment_id = experiment_id or DEFAULT_EXPERIMENT_ID
        # A server that hung may have started it after all, and so may an earlier `sync`.
        started = client.search_runs([experiment_id], f"tags.`{KEY_TAG}` = '{address.key}'", ViewType.ALL, 1)
        run = started[0] if started else client.create_run(experiment_id, address.started_ms, address.tags)
        return str(run.info.run_id)


def _absolute(uri: str) -> str:
    """`sync` may run in any folder."""
    file = database_file(uri)
    return uri if file is None or file.is_absolute() else f"sqlite:///{Path.cwd()}/{uri.removeprefix('sqlite:///')}"


def _knock(uri: str) -> None:
    """Raises if the server is down. MLflow would retry for four minutes, and sleep through its return."""
    parts = urlsplit(uri) if uri.startswith(("http://", "https://")) else None
    if parts is None or parts.hostname is None:
        return
    if urllib.request.getproxies().keys() & {parts.scheme, "all"} and not urllib.request.proxy_bypass(parts.hostname):
        return
    with contextlib.suppress(TimeoutError):  # a slow one is MLflow's to wait for
        socket.create_connection(
            (parts.hostname, parts.port or (443 if parts.scheme == "https" else 80)), CONNECT_S
        ).close()


def _may_pass(error: Exception) -> bool:
    if isinstance(error, MlflowException):
        return error.error_code in PASSING_ERRORS
    of_network = isinstance(error, ConnectionError | TimeoutError | socket.gaierror)
    return of_network or type(error).__module__.partition(".")[0] in PASSING_LIBRARIES
