"""SHA-256 of a model's worth of bytes, without minutes of silence.

Every read of a tensor is made on the caller's thread, whose CUDA stream has the work that wrote it. Other threads only
hash.
"""

from __future__ import annotations

import functools
import hashlib
import os
import sys
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeAlias

import numpy as np

from energy_tracking import console

Part: TypeAlias = Any  # bytes, or a piece of a tensor or array that is small enough to copy

_Array = np.ndarray | np.generic

QUICK_BYTES = 64 * 2**20  # up to which threads and checksums would save nothing
STREAM_BYTES = 8 * 2**30  # past which one stream is too slow, and the pieces are hashed apart. Hashes depend on it
MAX_THREADS = 16
PROGRESS_AFTER_S, PROGRESS_EVERY_S = 2.0, 10.0
MAX_KNOWN = 2**17  # about 2 TB of pieces, in 25 MB
_ROW_WORDS = 1021  # odd, so that flipping the top bit of every word changes the sum

_known: dict[bytes, bytes] = {}  # digests, by the checksum of what they are of


def of_stream(parts: Iterable[Part]) -> str:
    digest = hashlib.sha256()
    for part in parts:
        digest.update(_on_host(part))
    return digest.hexdigest()


def of_state(parts: Sequence[Part]) -> str:
    """The same as `of_stream`, up to STREAM_BYTES. What is unchanged since the last time is not hashed again."""
    size_bytes = sum(map(_size_bytes, parts))
    if size_bytes <= QUICK_BYTES:
        return of_stream(parts)
    if len(_known) > MAX_KNOWN:
        _known.clear()
    shown = _with_progress(parts, size_bytes)
    if size_bytes > STREAM_BYTES:
        jobs = (_digesting(part) for part in shown)
        return of_stream(_results(jobs, min(MAX_THREADS, os.cpu_count() or 1)))
    if (checksum := _checksum(parts)) not in _known:
        digest = hashlib.sha256()
        updates = (functools.partial(digest.update, _on_host(part)) for part in shown)
        deque(_results(updates, threads=1), maxlen=0)  # each piece is copied while the one before is hashed
        _known[checksum] = digest.digest()
    return _known[checksum].hex()


def _digesting(part: Part) -> Callable[[], bytes]:
    if (known := _known.get(checksum := _checksum([part]))) is not None:
        return lambda: known
    content = _on_host(part)
    return lambda: _known.setdefault(checksum, hashlib.sha256(content).digest())


def _results(jobs: Iterable[Callable[[], Any]], threads: int) -> Iterator[Any]:
    """In order. Unlike a pool's `map`, it takes a job only when there is room, as each holds a copy."""
    running: deque[Future[Any]] = deque()
    with ThreadPoolExecutor(threads, "energy-hash") as pool:
        for job in jobs:
            try:
                running.append(pool.submit(job))
            except RuntimeError:  # Python is exiting, and pools take no more work
                yield from (running.popleft().result() for _ in range(len(running)))
                yield job()
            if len(running) > threads:
                yield running.popleft().result()
        yield from (each.result() for each in running)


def _checksum(parts: Iterable[Part]) -> bytes:
    """Of the content, since neither `requires_grad` nor a tensor's version shows a write through `.data`.

    A tensor's bytes are set out in rows and summed both ways where they lie, at the speed of that memory.
    """
    digest = hashlib.sha256()
    for part in parts:
        if not isinstance(part, bytes | _Array):
            octets = _octets(part)
            octets = octets.clone() if octets.storage_offset() % 8 else octets
            whole = len(octets) // (8 * _ROW_WORDS) * (8 * _ROW_WORDS)
            if whole:
                words = octets[:whole].view(sys.modules["torch"].int64).view(-1, _ROW_WORDS)
                digest.update(_on_host(words.sum(0)))
                digest.update(_on_host(words.sum(1)))
            part = octets[whole:]
        digest.update(_on_host(part))
    return digest.digest()


def _octets(tensor: Any) -> Any:
    """As bytes, since NumPy has no bfloat16."""
    flat = tensor.resolve_conj().resolve_neg().contiguous().view(-1)
    return flat.as_strided(flat.shape, (1,)).view(sys.modules["torch"].uint8)  # a lone element may have any stride


def _on_host(part: Part) -> Any:
    if isinstance(part, bytes):
        return part
    return part.tobytes() if isinstance(part, _Array) else _octets(part).cpu().numpy()


def _size_bytes(part: Part) -> int:
    return len(part) if isinstance(part, bytes) else int(part.nbytes)


def _with_progress(parts: Sequence[Part], size_bytes: int) -> Iterator[Part]:
    due_s, done_bytes = time.perf_counter() + PROGRESS_AFTER_S, 0
    for part in parts:
        if (now_s := time.perf_counter()) >= due_s:
            due_s = now_s + PROGRESS_EVERY_S
            console.say(
                f"energy-tracking: hashing the state, {done_bytes / size_bytes:.0%} of {size_bytes / 1e9:,.1f} GB "
                "(state=False skips this)"
            )
        yield part
        done_bytes += _size_bytes(part)
