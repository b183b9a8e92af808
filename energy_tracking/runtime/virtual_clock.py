"""A clock on which time passes only when the job sleeps, so that minutes of measuring take a moment, always alike."""

from __future__ import annotations

import math
import queue
import threading
import time
from collections.abc import Callable

from energy_tracking.runtime.clock import Clock

READ_S = 1e-6  # what looking at the clock takes, so that a loop which polls it ends


class VirtualClock(Clock):
    """While the job sleeps, the package's threads run one at a time, as they fall due."""

    def __init__(self) -> None:
        self.time_s = float(math.ceil(time.perf_counter()))
        self.now, self.cpu_s = self._read, lambda: 0.0
        self._asleep: dict[threading.Thread, tuple[float, threading.Lock]] = {}  # until when, and on what
        self._threads: set[threading.Thread] = set()
        self._driving = threading.RLock()
        self._turn_over: queue.SimpleQueue[None] = queue.SimpleQueue()  # far quicker than a Semaphore
        self._turn_ends_s = -math.inf  # when the job or another thread falls due
        self._stopped = False

    def sleep(self, seconds: float) -> None:
        until_s = self.time_s + max(0.0, seconds)
        if threading.current_thread() not in self._threads:
            self._run_until(until_s)
        elif until_s < self._turn_ends_s:  # it would be the next to wake, so it saves two switches of thread
            self.time_s = until_s
        elif not self._stopped:
            turn = self._wake_at(threading.current_thread(), until_s)
            self._turn_over.put(None)
            turn.acquire()

    def repeat(self, step: Callable[[], float], name: str) -> Callable[[], None]:
        stopped = threading.Event()

        def run() -> None:
            first_turn.acquire()
            try:
                while not (stopped.is_set() or self._stopped):
                    self.sleep_until(step())
            finally:
                self._turn_over.put(None)

        self._threads.add(thread := threading.Thread(target=run, name=name, daemon=True))
        first_turn = self._wake_at(thread, self.time_s)
        thread.start()
        return stopped.set

    def stop(self) -> None:
        self._stopped, self._turn_ends_s = True, -math.inf
        for thread, (_, turn) in list(self._asleep.items()):
            turn.release()
            thread.join()

    def _read(self) -> float:
        self.time_s += READ_S
        return self.time_s

    def _wake_at(self, thread: threading.Thread, due_s: float) -> threading.Lock:
        (turn := threading.Lock()).acquire()
        self._asleep[thread] = due_s, turn
        self._turn_ends_s = min(self._turn_ends_s, due_s)
        return turn

    def _run_until(self, until_s: float) -> None:
        with self._driving:
            while self._asleep and not self._stopped:
                thread = min(self._asleep, key=lambda each: self._asleep[each][0])
                if (due_s := self._asleep[thread][0]) > until_s:
                    break
                self.time_s = max(self.time_s, due_s)
                _, turn = self._asleep.pop(thread)
                self._turn_ends_s = min([until_s, *(other_s for other_s, _ in self._asleep.values())])
                turn.release()
                self._turn_over.get()
            self.time_s = max(self.time_s, until_s)
