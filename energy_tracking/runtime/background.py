"""Threads for what would hold up an event loop. The loop's own executor is left to the server."""

from __future__ import annotations

import asyncio
import functools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from energy_tracking.runtime import process

T = TypeVar("T")
THREADS = 8  # so that one coroutine's wait for idle power, or for its result, holds up no other


def has_loop() -> bool:
    """Whether this thread is running asyncio's."""
    return asyncio._get_running_loop() is not None


async def run(work: Callable[[], T]) -> T:
    return await asyncio.wrap_future(_executor().submit(work)) if has_loop() else work()


@functools.cache
def _executor() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(THREADS, "energy-background")


process.around_fork(after_in_child=_executor.cache_clear)
