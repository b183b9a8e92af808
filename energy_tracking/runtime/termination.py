"""Lets the figures be logged when a signal comes, and then lets it end the process as it would have.

For SIGTERM it stands in only for the default action. A handler of the job's own, or Lightning's, decides for itself
how the job ends, and the figures are logged then.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable

from energy_tracking.errors import absorb

HANDLER_S = 1.0  # for the main thread to take the signal


def uncaught_error() -> BaseException | None:
    """The one that is ending the process. A prompt outlives its errors."""
    return None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)


def keep_exit_by_sigint() -> None:
    """CPython forgets an uncaught Ctrl-C, and exits with 1, if source text is run after it, as a late import may do."""
    if isinstance(uncaught_error(), KeyboardInterrupt):
        with contextlib.suppress(KeyboardInterrupt):
            exec("raise KeyboardInterrupt")


class Termination:
    def __init__(self, is_safe: Callable[[], bool], log: Callable[[], object], log_apart: Callable[[], object]) -> None:
        """`log` is for the main thread, where `is_safe`. `log_apart` is for another, and makes no CUDA call."""
        self._is_safe, self._log, self._log_apart = is_safe, log, log_apart
        self.signalled = False
        self._claim = threading.Lock()
        self._bell: socket.socket | None = None
        on_main_thread = threading.current_thread() is threading.main_thread()
        if os.name != "posix" or not on_main_thread or signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:
            return
        ear, self._bell = socket.socketpair()
        self._bell.setblocking(False)
        # Python runs no handler while the job is inside a collective or a long kernel, but it does write to this.
        if (earlier := signal.set_wakeup_fd(self._bell.fileno(), warn_on_full_buffer=False)) != -1:
            signal.set_wakeup_fd(earlier)
        signal.signal(signal.SIGTERM, self._handle)
        threading.Thread(target=self._watch, args=(ear,), name="energy-sigterm", daemon=True).start()

    def stand_down(self) -> None:
        if self._bell is None or threading.current_thread() is not threading.main_thread():
            return
        if self._is_ours:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
        if (current := signal.set_wakeup_fd(-1)) != self._bell.fileno():
            signal.set_wakeup_fd(current)
        self._bell.close()
        self._bell = None

    def wait_if_signalled(self) -> None:
        """A job that ends by itself meanwhile must still die of the signal."""
        if self.signalled:
            self._end(self._log)
            with self._claim:
                pass

    @property
    def _is_ours(self) -> bool:
        return bool(signal.getsignal(signal.SIGTERM) == self._handle)

    def _handle(self, *_: object) -> None:
        if self._bell and self._is_ours:  # and not called by a later handler
            self.signalled = True
            with contextlib.suppress(OSError):
                self._bell.send(bytes([signal.SIGTERM]))
            if self._is_safe():
                self._end(self._log)

    def _watch(self, ear: socket.socket) -> None:
        with ear:
            while rung := ear.recv(64):
                if signal.SIGTERM in rung and self._is_ours:
                    self.signalled = True
                    time.sleep(HANDLER_S)
                    self._end(self._log_apart)

    def _end(self, log: Callable[[], object]) -> None:
        if not self._claim.acquire(blocking=False):  # Slurm and torchrun each send the signal
            return
        try:
            log()
        except Exception as error:
            absorb(error, "logging at SIGTERM")
        finally:
            # signal.signal works only on the main thread.
            ctypes.CDLL(None).signal(signal.SIGTERM, ctypes.c_void_p(signal.SIG_DFL))
            signal.raise_signal(signal.SIGTERM)
            self.signalled = False  # a container's first process does not die of it
            self._claim.release()
