"""Sends the journals that jobs have left."""

from __future__ import annotations

import os
from pathlib import Path

from energy_tracking.export.base import Batch
from energy_tracking.export.journal import Journal
from energy_tracking.export.mlflow import MlflowTracker
from energy_tracking.export.outbox import Outbox
from energy_tracking.export.uris import without_secrets


def sync(folder: Path, tracking_uri: str | None = None) -> str:
    """Says what it did. Raises TrackerError or InputError, and then keeps what is unsent."""
    journal = Journal.found(folder)
    if journal.is_open and journal.process_lives:
        return f"Left {folder} to its job, which is still running."
    address = journal.address
    configured = os.environ.get("MLFLOW_TRACKING_URI", "")  # which has the credentials that a journal lacks
    uri = tracking_uri or (configured if without_secrets(configured) == address.uri else address.uri)
    outbox, killed = Outbox(MlflowTracker(uri, address.run_id, address), journal), journal.is_open
    if killed:
        ending = Batch(status="KILLED", status_ms=round(1000 * folder.stat().st_mtime), fallback=[])
        if segments := journal.segments():
            ending.segments, ending.unfinished = segments, []
        journal.write(ending)
    while journal.has_unsent:
        outbox.send_some()
    journal.strike([])
    notes = [
        f"Sent {folder.name} to {outbox.tracker}.",
        "Its job was killed, and the run is flagged so." if killed else "",
        "What was half written is left out." if journal.damaged else "",
    ]
    return " ".join(filter(None, notes))
