"""The life of the process: fork, exit and SIGTERM. Whatever relies on Python's private parts is here."""

from __future__ import annotations

import atexit
import concurrent.futures.thread  # noqa: F401 (registers the pools' exit hook now, so that ours runs before it)
import contextlib
import ctypes
import faulthandler
import functools
import logging
import multiprocessing
import os
import signal
import sys
import tempfile
import threading
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

from energy_tracking.errors import surviving, warn_once
from energy_tracking.runtime import exit_code

SIGTERM_GRACE_S = 30.0  # after which the process dies, whether or not its figures are logged
_STOP = b"\0"

log = logging.getLogger(__name__)


def around_fork(**hooks: Callable[[], object]) -> None:
    """Register hooks as `os.register_at_fork` does. A child lacks its parent's threads, and may hold their locks."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(**hooks)


def when_main_ends(hook: Callable[[], object]) -> None:
    """While MLflow's run is open and thread pools still take work, and also in multiprocessing's children."""
    with contextlib.suppress(AttributeError, RuntimeError):
        threading._register_atexit(hook)  # type: ignore[attr-defined]


def at_exit(hook: Callable[[], object]) -> None:
    """Once the job's other threads have ended too."""

    def run() -> None:
        hook()
        # CPython forgets an uncaught Ctrl-C, and exits with 1, if source text is run after it, as a late import may do.
        if isinstance(_uncaught_error(), KeyboardInterrupt):
            with contextlib.suppress(KeyboardInterrupt):
                exec("raise KeyboardInterrupt")

    atexit.register(run)


def state_folder() -> Path:
    """Give the folder for what must outlast the process."""
    state = Path(os.environ.get("XDG_STATE_HOME", ""))
    try:
        return (state if state.is_absolute() else Path.home() / ".local/state") / "energy-tracking"
    except RuntimeError:  # as in a container that is run under a user id which it does not know
        return _temporary_state_folder()


@functools.cache
def _temporary_state_folder() -> Path:
    """Make a private one. Under a name that could be guessed, another user could plant a journal for `sync`."""
    folder = Path(tempfile.mkdtemp(prefix="energy-tracking-"))
    warn_once(
        f"This user has no home folder, so unsent figures and notes of power limits are kept in {folder}, where no "
        "other process looks for them. Set XDG_STATE_HOME to a folder that lasts."
    )
    return folder


def is_failing() -> bool:
    """Tell an exit hook whether the process is ending with an error, or with an exit code other than 0."""
    for frame, _ in traceback.walk_stack(None):
        if (frame.f_globals.get("__name__"), frame.f_code.co_name) == ("multiprocessing.process", "_bootstrap"):
            return bool(frame.f_locals.get("exitcode"))
    return exit_code.has_failed() or _uncaught_error() is not None


def is_failure(error: BaseException | None) -> bool:
    """As against an exception that only steers, such as the end of an iterator or a cancelled coroutine."""
    if isinstance(error, SystemExit):
        return bool(error.code)
    return isinstance(error, Exception | KeyboardInterrupt) and not isinstance(error, StopIteration)


def has_other_threads() -> bool:
    """Say whether any thread but the main one keeps the process alive."""
    return any(not each.daemon and each is not threading.main_thread() for each in threading.enumerate())


def is_starting_as_child() -> bool:
    """Say whether multiprocessing is still importing this process's modules, as it does for a DataLoader's worker."""
    return bool(getattr(multiprocessing.current_process(), "_inheriting", False))


def is_pool_worker() -> bool:
    """Leaving `with Pool()` dismisses its workers with SIGTERM."""
    return "PoolWorker" in multiprocessing.current_process().name


def is_held(lock: Any) -> bool:
    """By this thread, which a signal handler may have stopped at any point. RLock has no public way to ask."""
    return bool(lock._is_owned())


def _uncaught_error() -> BaseException | None:
    return None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)  # a prompt outlives its errors


class _SigtermWatcher:
    """Flushes, on a thread, when SIGTERM is about to kill the process, and then lets it.

    It listens through `faulthandler`, which writes to a pipe from C. A Python handler would not run while the job is
    inside a collective, and other libraries would chain to it or make way for it. This way `signal.getsignal` still
    gives the default, and any handler that the job installs simply takes our place.
    """

    def __init__(self) -> None:
        self._thread: threading.Thread | None = None
        self._signalled = False
        self._handler = -1  # faulthandler's address

    def start(self, flush: Callable[[], object]) -> None:
        if os.name == "posix" and os.getpid() != 1:  # a container's first process ignores SIGTERM
            self._reader, self._writer = os.pipe()
            os.set_blocking(self._writer, False)
            self._thread = threading.Thread(target=self._watch, args=[flush], name="energy-sigterm", daemon=True)
            self._thread.start()
            self._handler = -1
            self.listen()

    def listen(self) -> None:
        """Needed again after a handler of the job's, or Lightning's, has come and gone."""
        if self._signalled:  # the signal is about to be raised again, and must then kill
            return
        if self._is_needed and _native_handler() != self._handler:  # a signal between the next two lines would kill
            faulthandler.unregister(signal.SIGTERM)
            faulthandler.register(signal.SIGTERM, self._writer, all_threads=False)
            self._handler = _native_handler()

    def pause(self) -> None:
        if self._is_needed:  # or else this would remove the job's handler
            faulthandler.unregister(signal.SIGTERM)

    @property
    def has_come(self) -> bool:
        return self._signalled

    def wait_if_signalled(self) -> None:
        """Leave the logging to the watcher. A job that ends by itself meanwhile must still die of the signal."""
        if self._thread and self._signalled and self._thread is not threading.current_thread():
            self._thread.join()

    def stop(self) -> None:
        self.pause()
        thread, self._thread = self._thread, None
        if thread:
            if thread.is_alive():  # not in a forked child
                os.write(self._writer, _STOP)
                thread.join()
            os.close(self._reader)
            os.close(self._writer)
        self._signalled = False

    @property
    def _is_needed(self) -> bool:
        return self._thread is not None and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL

    def _watch(self, flush: Callable[[], object]) -> None:
        if os.read(self._reader, 1) == _STOP:
            return
        self._signalled = True
        log.debug("SIGTERM has come, and will end the process once the figures are logged")
        deadline = threading.Timer(SIGTERM_GRACE_S, _die)
        with contextlib.suppress(RuntimeError):  # Python 3.12 starts no thread as it ends
            deadline.start()
        with surviving("logging at SIGTERM"):
            flush()
        _die()
        deadline.cancel()  # a native library's handler has kept the process alive
        self._signalled = False


def _native_handler() -> int:
    """Its address. `signal.getsignal` knows only of those that were set from Python."""
    return int(ctypes.PYFUNCTYPE(ctypes.c_size_t, ctypes.c_int)(("PyOS_getsig", ctypes.pythonapi))(signal.SIGTERM))


def _die() -> None:
    faulthandler.unregister(signal.SIGTERM)
    signal.raise_signal(signal.SIGTERM)


exit_code.watch()
sigterm = _SigtermWatcher()
# A child that is terminated at once must not write to its parent's pipe.
around_fork(before=sigterm.pause, after_in_parent=sigterm.listen, after_in_child=sigterm.stop)
