"""What one process has yet to send to one run, as a folder of small files.

`journal.json` has the version, the run's address and the process. Each other file is an entry, named by its number, its
size and its kind. So one that was half written shows as such, and is passed over. A job locks nothing, as a cluster's
home folders often cannot be.
"""

from __future__ import annotations

import contextlib
import json
import os
import re
import shutil
import socket
import threading
import time
import uuid
from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote

import psutil

from energy_tracking.errors import InputError, warn_once
from energy_tracking.export.base import RUNNING, Address, Batch, Metric
from energy_tracking.record.reading import parsed, read_json
from energy_tracking.record.segment import (
    FORMAT_VERSION,
    Attempt,
    Segment,
    check_version,
    segments_from_json,
    segments_to_json,
)
from energy_tracking.runtime.process import state_folder

HEADER = "journal.json"
MAX_MEMORY_BYTES = 16 * 2**20  # of entries that are not on disk; beyond this the oldest points and traces go
MAX_READ_BYTES = 2**20  # of points, or of artifacts, in one batch
SILENCE_S = 60.0  # after which a process on another host is taken to be gone

# The kinds of entry. An artifact's kind is its path.
POINTS, SEGMENTS, UNFINISHED, RESUMED, STATUS = "points", "segments", "unfinished", "resumed", "status"
FALLBACK, OPEN = "fallback", "open"  # which are never sent, and are left only by a process that was killed
_ENTRY = re.compile(r"(\d+)-(\d+)-(.+)")


def home() -> Path:
    return state_folder() / "journal"


def folders() -> list[Path]:
    """Every journal of this user, the oldest first."""
    return sorted(header.parent for header in home().glob(f"*/{HEADER}"))


@dataclass(frozen=True)
class Header:
    """Which run a journal is for, and which process wrote it."""

    address: Address
    host: str
    pid: int
    process_started_unix_s: float


@dataclass(eq=False)
class Entry:
    """One thing that is yet to be sent, in a file or in memory."""

    kind: str
    size_bytes: int
    content: Path | bytes
    batch: Batch | None = None  # what it holds, if this process wrote it and parsing it back would be slow

    @property
    def is_artifact(self) -> bool:
        return "/" in self.kind


class Journal:
    """One thread may write while another reads and removes."""

    def __init__(self, address: Callable[[], Address | None], folder: Path | None = None) -> None:
        """The folder is there only while it has entries. With no address, they stay in memory."""
        self.folder = folder or home() / f"{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:12]}"
        self.damaged = 0  # entries that could not be read
        self.header: Header | None = None  # if another process wrote it
        self._address = address
        self._entries: list[Entry] = []
        self._number = 0
        self._lock = threading.RLock()

    @classmethod
    def found(cls, folder: Path) -> Journal:
        """One that another process wrote."""
        document = read_json(folder / HEADER)
        check_version(document.get("format_version") if isinstance(document, dict) else None, folder)
        header = parsed(Header, document, folder / HEADER)
        journal = cls(lambda: header.address, folder)
        journal.header = header
        for path in sorted(folder.iterdir()):
            if named := _ENTRY.fullmatch(path.name):
                journal._number = int(named[1])
                journal._entries.append(Entry(unquote(named[3]), int(named[2]), path))
        return journal

    @property
    def has_unsent(self) -> bool:
        return any(entry.kind not in (FALLBACK, OPEN) for entry in reversed(self._entries))

    @property
    def is_on_disk(self) -> bool:
        return all(isinstance(entry.content, Path) for entry in self._entries)

    @property
    def is_open(self) -> bool:
        """Whether its process had not ended the run when it last wrote."""
        return bool(self._of((FALLBACK, OPEN)))

    @property
    def process_lives(self) -> bool:
        if (header := self.header) is None:
            return True
        if header.host != socket.gethostname():
            return time.time() - self.folder.stat().st_mtime < SILENCE_S
        try:
            process = psutil.Process(header.pid)
            same = abs(process.create_time() - header.process_started_unix_s) < 2  # ids are used again
            return same and process.status() != psutil.STATUS_ZOMBIE
        except psutil.Error:
            return False

    def write(self, batch: Batch) -> None:
        if batch.status == RUNNING:
            self._put(OPEN, b"")
        if batch.resumed:
            self._put(RESUMED, _encoded(asdict(batch.resumed)), batch=Batch(resumed=batch.resumed))
        if batch.metrics or batch.tags:
            metrics = [(key, float(value), int(step), ms) for key, value, step, ms in batch.metrics]
            self._put(POINTS, _encoded({"metrics": metrics, "tags": batch.tags}), keep=None)
        if batch.segments:
            self._put_segments(SEGMENTS, batch.segments, keep=None)
        if batch.unfinished is not None:
            self._put_segments(UNFINISHED, batch.unfinished, keep=0)
        for path, render in batch.artifacts.items():
            self._put(path, render())
        if batch.status:
            self._put(STATUS, _encoded([batch.status, batch.status_ms]))
        if batch.fallback:
            self._put_segments(FALLBACK, batch.fallback, keep=1)  # in case this one is cut short
        elif batch.fallback is not None:
            self.remove(self._of((FALLBACK,)))
        if batch.ends_run:
            self.remove(self._of((OPEN,)))

    def points(self) -> tuple[Batch, list[Entry]]:
        """The oldest that are unsent, and the entries to remove once they are sent."""
        return self._read(self._of((RESUMED,)) + _first(self._of((POINTS,))))

    def the_rest(self) -> tuple[Batch, list[Entry]]:
        """Likewise for all else. A status waits until nothing is left before it."""
        with self._lock:
            entries = self._of((SEGMENTS, UNFINISHED)) + _first([each for each in self._entries if each.is_artifact])
            left = [each for each in self._entries if each.kind not in (FALLBACK, OPEN, STATUS) and each not in entries]
            entries += [] if left else self._of((STATUS,))
        return self._read(entries)

    def status(self) -> Batch:
        return self._read(self._of((STATUS,)))[0]

    def segments(self) -> list[Segment]:
        """All that it holds, with the unfinished ones as they stand if its process is gone."""
        closed = self._read(self._of((SEGMENTS,)))[0].segments
        return closed + [segment.cut_off() for segment in self._read(self._of((FALLBACK,)))[0].fallback or ()]

    def remove(self, entries: Sequence[Entry]) -> None:
        removed = set(entries)
        with self._lock:
            self._entries = [entry for entry in self._entries if entry not in removed]
            for entry in entries:
                if isinstance(entry.content, Path):
                    with contextlib.suppress(OSError):
                        entry.content.unlink()
            if entries and not self._entries:
                shutil.rmtree(self.folder, ignore_errors=True)

    def _of(self, kinds: Container[str]) -> list[Entry]:
        return [entry for entry in self._entries if entry.kind in kinds]

    def _put_segments(self, kind: str, segments: Any, keep: int | None) -> None:
        self._put(kind, _encoded(segments_to_json(segments)), keep, Batch(**{kind: segments}))

    def _put(self, kind: str, content: bytes, keep: int | None = 0, batch: Batch | None = None) -> None:
        """Add an entry. `keep` is how many earlier entries of its kind stay. None is all."""
        with self._lock:
            earlier = [] if keep is None else self._of((kind,))[::-1][keep:]
            self._number += 1
            path = self.folder / f"{self._number:010d}-{len(content)}-{quote(kind, safe='')}"
            entry = Entry(kind, len(content), content, batch)
            try:
                if address := self._address():
                    self._make_folder(address)
                    _write(path, content)
                    entry.content = path
            except OSError as error:
                warn_once(
                    f"The journal in {self.folder.parent} cannot be written ({error.strerror}), so figures that the "
                    "tracker has not taken end with this process. Free some space, or set XDG_STATE_HOME.",
                    key=Journal,
                )
            self._entries = [*self._entries, entry]
            self.remove([*earlier, *(self._beyond_memory() if isinstance(entry.content, bytes) else ())])

    def _make_folder(self, address: Address) -> None:
        if not (self.folder / HEADER).exists():
            self.folder.mkdir(0o700, parents=True, exist_ok=True)
            started_s = psutil.Process().create_time()
            header = self.header or Header(address, socket.gethostname(), os.getpid(), started_s)
            _write(draft := self.folder / "draft", _encoded({"format_version": FORMAT_VERSION, **asdict(header)}))
            draft.replace(self.folder / HEADER)

    def _beyond_memory(self) -> Iterator[Entry]:
        held_bytes = 0
        for entry in reversed(self._entries):
            if isinstance(entry.content, bytes) and (entry.kind == POINTS or entry.is_artifact):
                held_bytes += entry.size_bytes
                yield from [entry] if held_bytes > MAX_MEMORY_BYTES else []

    def _read(self, entries: list[Entry]) -> tuple[Batch, list[Entry]]:
        batch = Batch()
        for entry in entries:
            try:
                content = entry.content if isinstance(entry.content, bytes) else entry.content.read_bytes()
                if len(content) != entry.size_bytes:
                    raise ValueError("it is cut short")
                batch.absorb(entry.batch or _decoded(entry, content))
            except FileNotFoundError:  # a later one has replaced it, or `sync` has sent it
                pass
            except (ValueError, TypeError, KeyError):
                self.damaged += 1
        return batch, entries


def _first(entries: Sequence[Entry]) -> list[Entry]:
    size_bytes = 0
    for count, entry in enumerate(entries, 1):
        if (size_bytes := size_bytes + entry.size_bytes) >= MAX_READ_BYTES:
            return list(entries[:count])
    return list(entries)


def _write(path: Path, content: bytes) -> None:
    try:
        path.write_bytes(content)
    except OSError:
        with contextlib.suppress(OSError):
            path.unlink()
        raise


def _encoded(document: Any) -> bytes:
    return json.dumps(document).encode()


def _decoded(entry: Entry, content: bytes) -> Batch:
    if entry.is_artifact:
        return Batch(artifacts={entry.kind: lambda: content})
    document = json.loads(content)
    if entry.kind == POINTS:
        return Batch([Metric(*metric) for metric in document["metrics"]], document["tags"])
    if entry.kind == STATUS:
        return Batch(status=document[0], status_ms=document[1])
    if entry.kind == RESUMED:
        return Batch(resumed=parsed(Attempt, document, entry.content))
    segments: Any = segments_from_json(document, entry.content)
    return Batch(**{entry.kind: segments})


def left_behind() -> Iterator[Journal]:
    """The journals of processes that have ended, of those that can be read."""
    for folder in folders():
        with contextlib.suppress(InputError, OSError):
            if not (journal := Journal.found(folder)).process_lives:
                yield journal
