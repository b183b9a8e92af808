"""Finds the MLflow run for a command's record among those that the command has started."""

from __future__ import annotations

import contextlib
import json
import re
from dataclasses import dataclass, replace
from pathlib import Path
from urllib.parse import urlsplit
from urllib.request import url2pathname

from energy_tracking.export.base import Address
from energy_tracking.export.uris import database_file, public_uri
from energy_tracking.runs.router import Caller

NOTES = "runs.jsonl"  # which integrations/autolog/startup/sitecustomize.py writes


@dataclass(frozen=True)
class StartedRun:
    """An MLflow run that one of the command's processes has created."""

    uri: str
    folder: str  # the process's, which a relative URI starts from
    run_id: str
    experiment_id: str
    parent_id: str | None
    key: str | None  # if the package started it


def started_runs(folder: Path) -> list[StartedRun]:
    """Read the notes in that folder. Runs nested in another are left out, and so are those whose store is gone."""
    runs = []
    with contextlib.suppress(FileNotFoundError):
        for line in (folder / NOTES).read_text().splitlines():
            with contextlib.suppress(ValueError):  # a process was killed in mid-line
                runs.append(StartedRun(**json.loads(line)))
    ids = {run.run_id for run in runs}
    return [replace(run, uri=uri) for run in runs if run.parent_id not in ids and (uri := _absolute_uri(run))]


def caller_for(runs: list[StartedRun], own: Address, failed: bool) -> Caller:
    """Say where the record goes. `own` is the address of the run that is started if none of those will do."""
    if not runs:
        return Caller(own_address=own)
    ours = [run for run in runs if run.key == own.key]
    run = (ours or runs)[0]
    address = replace(own, uri=public_uri(run.uri), experiment_id=run.experiment_id)
    if ours or len(runs) == 1:
        # Only with a key is a run's status set. A script's own run keeps its status, unless the script failed.
        address = replace(address, run_id=run.run_id, key=own.key if ours or failed else None)
    # Otherwise the whole command's energy would pass for that of one trial, so it gets a run beside them.
    return Caller(own_address=address, tracking_uri=run.uri)


def _absolute_uri(run: StartedRun) -> str | None:
    """Give a URI that holds in any folder. There is none for a local store that has been removed."""
    if file := database_file(run.uri):
        path = Path(run.folder, file)
        return f"sqlite:///{path}{''.join(run.uri.partition('?')[1:])}" if path.exists() else None
    if re.match(r"file:|(?!databricks)[^:]*$", run.uri):
        path = Path(run.folder, url2pathname(urlsplit(run.uri).path) if run.uri.startswith("file:") else run.uri)
        return path.as_uri() if path.exists() else None
    return run.uri
