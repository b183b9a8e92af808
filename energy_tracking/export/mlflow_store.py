"""Reaches an MLflow store, and says why it could not."""

from __future__ import annotations

import contextlib
import os
import re
import socket
import sys
import tempfile
import textwrap
from pathlib import Path
from typing import TYPE_CHECKING

from energy_tracking import packages
from energy_tracking.errors import MissingPackageError, warn_once
from energy_tracking.export import mlflow_runs
from energy_tracking.export.locking import locked
from energy_tracking.export.uris import as_uri, database_file, is_database, without_secrets

if TYPE_CHECKING:
    from mlflow import MlflowClient
    from mlflow.store.artifact.artifact_repo import ArtifactRepository

OUTAGE_CODES = ("INTERNAL_ERROR", "TEMPORARILY_UNAVAILABLE", "REQUEST_LIMIT_EXCEEDED")
OUTAGE_STATUSES = (429, 500, 502, 503, 504)
OUTAGE_LIBRARIES = ("requests", "sqlalchemy", "urllib3")
_NETWORK_ERRORS = (ConnectionError, TimeoutError, socket.gaierror)


def can_open(uri: str | None) -> bool:
    """Say whether what is installed can log to that store, or by default to this process's."""
    if not mlflow_runs.can_load():
        return False
    try:
        _require_backend(as_uri(uri or mlflow_runs.tracking_uri()))
    except MissingPackageError as error:
        warn_once(f"The figures go to files, as MLFLOW_TRACKING_URI names no server. {error}")
        return False
    return True


def _require_backend(uri: str) -> None:
    if is_database(uri):
        packages.require("mlflow-skinny cannot open a database. Such a store", "sqlalchemy", "alembic")


def absolute(given: str | os.PathLike[str]) -> str:
    """Give the URI of that store which holds in any folder. The path of a SQLite file does for its URI.

    A relative SQLite URI means the file that MLflow first opened by it, wherever the job has moved since.
    """
    uri = as_uri(given)
    if (file := database_file(uri)) is None or file.is_absolute():
        return uri
    path = str(file.absolute())
    store = getattr(sys.modules.get("mlflow.store.tracking.sqlalchemy_store"), "SqlAlchemyStore", None)
    engines = getattr(store, "_engine_map", None) or getattr(store, "_db_uri_sql_alchemy_engine_map", {})
    if uri in engines:
        with engines[uri].connect() as connection:
            path = connection.exec_driver_sql("PRAGMA database_list").first().file
    return f"sqlite:///{path}{''.join(uri.partition('?')[1:])}"


def connect(uri: str) -> MlflowClient:
    """Open the store, and make it first if it is a SQLite file that is not there."""
    _require_backend(uri)
    if (file := database_file(uri)) and not file.exists():
        lock = Path(f"{file}.lock")
        with locked(lock):  # so that one of the jobs that start together does the work
            if not file.exists():
                _make_store(file)
        with contextlib.suppress(OSError):
            lock.unlink()  # safe, as the store is whole by now
    client: MlflowClient = mlflow_runs.load().MlflowClient(uri)
    return client


def _make_store(file: Path) -> None:
    """Make it aside and then move it into place. MLflow can never open one whose making was cut short."""
    file.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=f".{file.name}-", dir=file.parent, ignore_cleanup_errors=True) as folder:
        draft = Path(folder, file.name)
        mlflow_runs.load().MlflowClient(f"sqlite:///{draft}")._tracking_client.store.engine.dispose()
        if not file.exists():  # the job's own use of MLflow takes no lock
            draft.rename(file)


def files_of(client: MlflowClient, run_id: str) -> ArtifactRepository:
    """Where `log_artifact` writes. MLflow 3.1's own list and download ask the global store, not the client's."""
    return client._tracking_client._get_artifact_repo(run_id)


def experiment_named(client: MlflowClient, name: str) -> str:
    """Its id. It is made if need be."""
    try:
        found = client.get_experiment_by_name(name)
        return str(found.experiment_id if found else client.create_experiment(name))
    except Exception:
        if found := client.get_experiment_by_name(name):  # another job was first
            return str(found.experiment_id)
        raise


def check_server(uri: str) -> None:
    """Raises if it is down or overloaded. MLflow would retry for four minutes, and sleep through its return."""
    if uri.startswith(("http://", "https://")):
        from mlflow.utils.credentials import get_default_host_creds
        from mlflow.utils.rest_utils import http_request

        endpoint = "/api/2.0/mlflow/experiments/get?experiment_id=0"
        answer = http_request(get_default_host_creds(uri), endpoint, "GET", max_retries=0, raise_on_status=False)  # type: ignore[no-untyped-call]
        if answer.status_code in OUTAGE_STATUSES:
            answer.raise_for_status()


def is_outage(error: Exception) -> bool:
    if code := getattr(error, "error_code", None):
        return code in OUTAGE_CODES
    return isinstance(error, _NETWORK_ERRORS) or type(error).__module__.partition(".")[0] in OUTAGE_LIBRARIES


def cause(error: BaseException, uri: str) -> str:
    """In one line. MLflow's own message may hold a stack of wrapped errors, or a proxy's whole page."""
    inner: BaseException | None = error
    while inner and not isinstance(inner, _NETWORK_ERRORS):
        inner = inner.__cause__ or inner.__context__
    if inner:
        return getattr(inner, "strerror", None) or "no answer"
    if status := re.search(r"(?:error code |too many )(\d{3})\b|^(\d{3}) \w+ Error", str(error)):
        return f"HTTP {status[1] or status[2]}"
    first_line = without_secrets(str(error), uri).partition(". Response body")[0].strip().partition("\n")[0]
    return textwrap.shorten(first_line, 300, placeholder=" ...") or type(error).__name__
