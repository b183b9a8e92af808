"""Sends the journals that jobs have left."""

from __future__ import annotations

import os
import shutil
from pathlib import Path

from energy_tracking.export.base import Batch
from energy_tracking.export.channel import Channel
from energy_tracking.export.journal import Journal
from energy_tracking.export.keys import Keys
from energy_tracking.export.locking import locked
from energy_tracking.export.mlflow import MlflowExporter
from energy_tracking.export.uris import public_uri


def sync(folder: Path, tracking_uri: str | None = None) -> str:
    """Says what it did. Raises ExportError or InputError, and then keeps what is unsent."""
    with locked(folder.resolve().parent / "sync.lock"):
        return _send(Journal.found(folder), tracking_uri) if folder.exists() else f"{folder.name} was sent meanwhile."


def _send(journal: Journal, tracking_uri: str | None) -> str:
    folder, killed = journal.folder, journal.is_open
    if killed and journal.process_lives:
        return f"Left {folder} to its job, which is still running."
    assert journal.header is not None
    address = journal.header.address
    configured = os.environ.get("MLFLOW_TRACKING_URI", "")  # which has the credentials that a journal lacks
    uri = tracking_uri or (configured if public_uri(configured) == public_uri(address.uri) else address.uri)
    channel = Channel(MlflowExporter(address.run_id, uri, address), Keys(), journal)
    if killed:
        ending = Batch(status="KILLED", status_ms=round(1000 * folder.stat().st_mtime), fallback=[])
        if segments := journal.segments():
            ending.segments, ending.unfinished = segments, []
        journal.write(ending)
    while journal.has_unsent:
        channel.send_some()
    shutil.rmtree(folder, ignore_errors=True)
    channel.conclude()
    notes = [
        f"Sent {folder.name} to {channel.exporter}.",
        "Its job was killed, and the run is flagged so." if killed else "",
        "What was half written is left out." if journal.damaged else "",
    ]
    return " ".join(filter(None, notes))
