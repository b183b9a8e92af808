"""The one thread that talks to trackers. A slow or dead tracker delays it, and never the job."""

from __future__ import annotations

import threading

from energy_tracking.errors import warn_once
from energy_tracking.trackers.base import Batch, Tracker, TrackerError

MAX_METRICS = 200_000  # waiting for one tracker; beyond this the oldest go
MAX_ARTIFACTS = 100
RETRY_S = 2.0


class Writer:
    def __init__(self) -> None:
        self._waiting: dict[Tracker, Batch] = {}
        self._sending: Tracker | None = None
        self._refused: set[Tracker] = set()  # whose latest batch was given up on
        self._changed = threading.Condition()
        self._stopped = threading.Event()
        threading.Thread(target=self._run, name="energy-writer", daemon=True).start()

    def submit(self, tracker: Tracker, batch: Batch) -> None:
        with self._changed:
            waiting = self._waiting.setdefault(tracker, Batch())
            waiting.absorb(batch)
            if len(waiting.metrics) > MAX_METRICS or len(waiting.artifacts) > MAX_ARTIFACTS:
                warn_once(
                    f"{tracker} is too far behind, so its oldest points and traces are dropped. Check the server."
                )
                del waiting.metrics[:-MAX_METRICS]
                bulky = [path for path in waiting.artifacts if not path.endswith(".json")]
                for path in bulky[: max(0, len(waiting.artifacts) - MAX_ARTIFACTS)]:
                    del waiting.artifacts[path]
            self._changed.notify_all()

    def drain(self, tracker: Tracker, timeout_s: float) -> bool:
        """Wait for what was submitted to be sent. Whether it was."""
        with self._changed:
            done = self._changed.wait_for(
                lambda: tracker not in self._waiting and self._sending is not tracker, timeout_s
            )
        if not done:
            warn_once(
                f"{tracker} has not taken the figures in time. They are sent for as long as this process lives, and "
                "are in the returned record. Check the server."
            )
        return done and tracker not in self._refused

    def stop(self) -> None:
        self._stopped.set()
        with self._changed:
            self._changed.notify_all()

    def _run(self) -> None:
        while True:
            with self._changed:
                self._sending = None
                self._changed.notify_all()
                self._changed.wait_for(lambda: self._waiting or self._stopped.is_set())
                if self._stopped.is_set():
                    return
                tracker = self._sending = next(iter(self._waiting))
                batch = self._waiting.pop(tracker)
            self._send(tracker, batch)

    def _send(self, tracker: Tracker, batch: Batch) -> None:
        try:
            tracker.send(batch)
        except TrackerError as error:
            warn_once(str(error), key=tracker)
            if not error.passing:
                self._refused.add(tracker)
                return
            with self._changed:
                batch.absorb(self._waiting.pop(tracker, Batch()))
                self.submit(tracker, batch)
            self._stopped.wait(RETRY_S)
        else:
            self._refused.discard(tracker)
