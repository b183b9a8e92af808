"""Lets processes take turns."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from pathlib import Path

from filelock import FileLock


@contextlib.contextmanager
def locked(path: Path) -> Iterator[None]:
    with contextlib.ExitStack() as held:
        with contextlib.suppress(OSError, NotImplementedError):  # a cluster's folders may have no locks
            held.enter_context(FileLock(path))
        yield
