"""Reads a run's energy/ folder, as any release wrote it."""

from __future__ import annotations

import zipfile
import zlib
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from energy_tracking.analysis.data import READING, SPAN, TELEMETRY, Rows
from energy_tracking.errors import InputError
from energy_tracking.record.merge import Record
from energy_tracking.record.reading import MAX_BYTES, read_json
from energy_tracking.record.segment import Segment, check_version, latest, segments_from_json

SEGMENTS, UNFINISHED, TRACE = "segments", "unfinished", "trace"


@dataclass(frozen=True)
class Trace:
    """The raw readings behind a segment, or one part of them."""

    readings: Rows
    spans: Rows
    telemetry: Rows
    tasks: list[str]  # which a span's `task` indexes
    thinned: bool = False  # if so, it serves to draw the run, and not to recompute it


def read_record(path: Path, origin: object = None) -> Record:
    from energy_tracking.record.layout import checked_record  # only here, as it needs pydantic and measuring does not

    return checked_record(read_json(path), origin or path)


def read_segments(folder: Path) -> list[Segment]:
    """The oldest first, with those that a process is still measuring, or was when it was killed."""
    found = [Segment.from_json(read_json(path), path) for path in sorted((folder / SEGMENTS).glob("*.json"))]
    for path in sorted((folder / UNFINISHED).glob("*.json")):
        found += segments_from_json(read_json(path), path)
    return latest(found)


def read_trace(folder: Path, segment_id: str) -> Trace | None:
    """All of a segment's parts, joined. None if it has none."""
    paths = [path for path in (folder / TRACE).glob("*.npz") if path.stem.rpartition("-")[0] == segment_id]
    parts = [read_trace_part(path) for path in sorted(paths, key=lambda path: (len(path.name), path.name))]
    if not parts:
        return None
    return Trace(
        np.concatenate([part.readings for part in parts]),
        np.concatenate([part.spans for part in parts]),
        np.concatenate([part.telemetry for part in parts]),
        parts[-1].tasks,
        any(part.thinned for part in parts),
    )


def read_trace_part(path: Path) -> Trace:
    """In today's columns. One that the file lacks is NaN."""
    try:
        with zipfile.ZipFile(path) as archive:
            if sum(member.file_size for member in archive.infolist()) > MAX_BYTES:
                raise ValueError(f"it unpacks to over {MAX_BYTES >> 20} MB")
        with np.load(path, allow_pickle=False) as arrays:
            check_version(arrays["format_version"].item(), path)
            trace = Trace(
                _widened(arrays["stamps"], READING),
                _widened(arrays["spans"], SPAN),
                _widened(arrays["telemetry"], TELEMETRY),
                [str(name) for name in arrays["tasks"]],
                bool(arrays.get("thinned", False)),
            )
        if not np.isin(trace.spans["task"], np.arange(len(trace.tasks))).all():
            raise ValueError("a span is of no task")
    except InputError:
        raise
    except (OSError, ValueError, TypeError, KeyError, EOFError, MemoryError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"{path} is not part of a trace ({error}). It may be cut short, so fetch it again.") from error
    return trace


def _widened(stored: Rows, columns: np.dtype[np.void]) -> Rows:
    if stored.dtype.names is None:
        raise ValueError("its columns have no names")
    rows = np.full(len(stored), np.nan, columns)
    for name in set(stored.dtype.names) & set(columns.names or ()):
        rows[name] = stored[name]
    return rows
