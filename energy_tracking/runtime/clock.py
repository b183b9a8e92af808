"""Time as the engine sees it. It is passed in, so that tests and benchmarks can run on a virtual one."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable


class Clock:
    """The package's time, sleep and periodic threads. Tests and benchmarks put a virtual one in its place."""

    now: Callable[[], float] = staticmethod(time.perf_counter)
    cpu_s: Callable[[], float] = staticmethod(time.thread_time)  # of the calling thread

    def sleep(self, seconds: float) -> None:
        time.sleep(max(0.0, seconds))

    def sleep_until(self, moment_s: float) -> None:
        self.sleep(moment_s - self.now())

    def repeat(self, step: Callable[[], float], name: str) -> Callable[[], None]:
        """Calls `step` on a thread of its own, now and whenever it says that it is next due. Returns what stops it."""
        stopped = threading.Event()

        def run() -> None:
            while not stopped.wait(step() - self.now()):
                pass

        threading.Thread(target=run, name=name, daemon=True).start()
        return stopped.set
