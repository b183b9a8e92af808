"""What is done as an ASGI server starts and stops.

uvicorn ends by raising its signal again, so no exit hook runs, and the run must be logged before that.
"""

from __future__ import annotations

import asyncio
import contextlib
import gc
import importlib
import signal
import threading
from collections.abc import Callable
from types import FrameType

from energy_tracking.errors import surviving
from energy_tracking.export import mlflow_runs
from energy_tracking.integrations.decorator import flush
from energy_tracking.options import Options, is_disabled
from energy_tracking.runtime import background


def warm_up(options: Options) -> None:
    """Make the large imports before there are requests to hold up."""
    if is_disabled():
        return
    with surviving("importing MLflow"):
        if options.uses("mlflow") and mlflow_runs.can_load():
            with contextlib.suppress(ImportError):  # mlflow-skinny has no SQLAlchemy
                importlib.import_module("mlflow.store.tracking.sqlalchemy_store")
    gc.collect()  # Imports make a full collection due, which would later stop every thread for a third of a second.


class StopWatcher:
    """Logs the run of a server that sends the middleware no lifespan events, as under Django or in a mounted app.

    It hears SIGTERM beside the server's own handler. A server waits for its requests before it ends, so the last of
    them can hold it up until the run is logged.
    """

    def __init__(self) -> None:
        self._requests = 0  # in flight, in all of the process's middlewares
        self._is_stopping = False
        self._handler: Callable[[int, FrameType | None], None] | None = None
        self._loop: asyncio.AbstractEventLoop | None = None  # of the server that is being watched
        self._early_flush: asyncio.Task[None] | None = None

    def begin_request(self) -> None:
        self._requests += 1
        is_main = threading.current_thread() is threading.main_thread()  # no other may set a signal's handler
        if is_main and background.has_loop() and asyncio.get_running_loop() is not self._loop:
            self._listen(asyncio.get_running_loop())

    async def end_request(self) -> None:
        self._requests -= 1
        if self._is_stopping and self._early_flush:
            await asyncio.shield(self._early_flush)
        if self._is_stopping and not self._requests:
            await flush_in_background()

    def _listen(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop, self._is_stopping, self._early_flush = loop, False, None
        servers_handler = signal.getsignal(signal.SIGTERM)
        # With no handler of the server's, the session hears SIGTERM itself.
        if not callable(servers_handler) or servers_handler is self._handler:
            return

        def handler(number: int, frame: FrameType | None) -> None:
            if self._loop and self._loop.is_running():
                self._loop.call_soon_threadsafe(self._stop)  # the signal may have come in the middle of our code
            servers_handler(number, frame)

        self._handler = handler
        signal.signal(signal.SIGTERM, handler)

    def _stop(self) -> None:
        if self._is_stopping:
            return
        self._is_stopping = True
        if self._requests:  # a stream may outlast the server's patience, so what has finished is logged now
            self._early_flush = asyncio.create_task(flush_in_background())
        else:  # only by holding up the event loop can we keep the server from ending first
            flush()


async def flush_in_background() -> None:
    await background.run(flush)


stop_watcher = StopWatcher()
