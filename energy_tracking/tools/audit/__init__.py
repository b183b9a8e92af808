"""Recomputes stored figures from their raw data, and applies the flags to them."""

from __future__ import annotations

from energy_tracking.errors import InputError
from energy_tracking.export.stored import open_run, record_file
from energy_tracking.record.reading import read_json
from energy_tracking.tools.audit.findings import Findings
from energy_tracking.tools.audit.published import audit_published, result_within
from energy_tracking.tools.audit.replay import audit_run


def audit(source: str, tracking_uri: str | None = None) -> Findings:
    """`source` is one of our runs or records, or a result of the paired-idle protocol."""
    if file := record_file(source):
        document = read_json(file)
        if result := result_within(document):
            return audit_published(result, str(file))
        if not isinstance(document, dict) or "tasks" not in document:
            raise InputError(
                f"{file} has no trials, rounds or tasks at its top level. Give a run's energy/record.json, or the "
                "result of a measurement."
            )
    return audit_run(open_run(source, tracking_uri))
