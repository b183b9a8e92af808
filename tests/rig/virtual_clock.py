"""A clock on which time passes only when the job sleeps, so that minutes of measuring take a moment, always alike."""

import ctypes
import threading
import time

from energy_tracking.runtime.clock import Clock

READ_S = 1e-6  # what looking at the clock takes, so that a loop which polls it ends


class VirtualClock(Clock):
    """While the job sleeps, the package's threads run one at a time, as they fall due."""

    def __init__(self):
        self.time = ctypes.c_double(time.perf_counter())  # which the rig's driver reads too
        self.frozen = False  # plays a job that holds the interpreter: no other thread runs
        self._asleep = {}  # by thread: when it is due, and the lock that it waits for
        self._threads = set()
        self._driving, self._turn_over = threading.RLock(), threading.Semaphore(0)
        self._stopped = False

    def now(self):
        self.time.value += READ_S
        return self.time.value

    def cpu_s(self):
        return 0.0

    def sleep(self, seconds):
        until_s = self.time.value + max(0.0, seconds)
        if threading.current_thread() not in self._threads:
            self._run_until(until_s)
        elif not self._stopped:
            turn = self._wake_at(threading.current_thread(), until_s)
            self._turn_over.release()
            turn.acquire()

    def repeat(self, step, name):
        stopped = threading.Event()

        def run():
            first_turn.acquire()
            try:
                while not (stopped.is_set() or self._stopped):
                    self.sleep_until(step())
            finally:
                self._turn_over.release()

        self._threads.add(thread := threading.Thread(target=run, name=name, daemon=True))
        first_turn = self._wake_at(thread, self.time.value)
        thread.start()
        return stopped.set

    def stop(self):
        self._stopped = True
        for thread, (_, turn) in list(self._asleep.items()):
            turn.release()
            thread.join()

    def _wake_at(self, thread, due_s):
        (turn := threading.Lock()).acquire()
        self._asleep[thread] = due_s, turn
        return turn

    def _run_until(self, until_s):
        with self._driving:
            while self._asleep and not (self.frozen or self._stopped):
                thread = min(self._asleep, key=lambda each: self._asleep[each][0])
                if (due_s := self._asleep[thread][0]) > until_s:
                    break
                self.time.value = max(self.time.value, due_s)
                self._asleep.pop(thread)[1].release()
                self._turn_over.acquire()
            self.time.value = max(self.time.value, until_s)
