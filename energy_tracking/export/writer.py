"""The two threads between a job and its trackers. One writes journals and the other sends them.

So a slow or dead tracker delays neither the job nor its journal.
"""

from __future__ import annotations

import threading
import time
from dataclasses import dataclass, field

from energy_tracking import console
from energy_tracking.errors import absorb, warn_once
from energy_tracking.export.base import Batch, TrackerError
from energy_tracking.export.outbox import Outbox

GATHER_S = 5.0  # for points: a send costs about 10 ms of the interpreter, however few it holds
RETRY_S = 2.0
RETRY_REFUSED_S = 30.0
PATIENCE_S = 27.0  # with a tracker that takes nothing
LAST_CHANCE_S = 3.0  # for one that has used that up already


@dataclass
class _Backlog:
    stuck_since_s: float = field(default_factory=time.perf_counter)
    due_s: float = 0.0
    failed: bool = False
    refused: bool = False


class Writer:
    def __init__(self) -> None:
        self._unwritten: dict[Outbox, Batch] = {}
        self._writing: Outbox | None = None
        self._unsent: dict[Outbox, _Backlog] = {}
        self._changed = threading.Condition()
        self._stopped = False
        threading.Thread(target=self._write_often, name="energy-journal", daemon=True).start()
        threading.Thread(target=self._send_often, name="energy-writer", daemon=True).start()

    def submit(self, outbox: Outbox, batch: Batch) -> None:
        with self._changed:
            self._unwritten.setdefault(outbox, Batch()).absorb(batch)
            self._changed.notify_all()

    def drain(self, outbox: Outbox, deadline_s: float) -> bool:
        """Wait for what was submitted to be sent. Whether it was; if not, this says where it is."""
        try:
            self.wait(outbox, deadline_s)
        finally:  # Ctrl-C ends the wait too
            with self._changed:
                written, sent = self._is_written(outbox), outbox not in self._unsent
            if not (written and sent):
                console.say(
                    f"energy-tracking: {outbox.tracker} has not taken all the figures. {_advice(outbox, written)}"
                )
        return written and sent

    def stop(self) -> None:
        with self._changed:
            self._stopped = True
            self._changed.notify_all()

    def wait(self, outbox: Outbox, deadline_s: float) -> None:
        with self._changed:
            last_chance_s = time.perf_counter() + LAST_CHANCE_S
            self._changed.wait_for(
                lambda: self._is_written(outbox), max(deadline_s, last_chance_s) - time.perf_counter()
            )
            if backlog := self._unsent.get(outbox):
                backlog.due_s, backlog.refused = 0.0, False
                self._changed.notify_all()
            while (backlog := self._unsent.get(outbox)) and not backlog.refused:
                until_s = min(deadline_s, max(backlog.stuck_since_s + PATIENCE_S, last_chance_s))
                if not self._changed.wait(until_s - time.perf_counter()):
                    return

    def _is_written(self, outbox: Outbox) -> bool:
        return outbox not in self._unwritten and self._writing is not outbox

    def _schedule(self, outbox: Outbox, wait_s: float) -> None:
        due_s = time.perf_counter() + wait_s
        backlog = self._unsent.setdefault(outbox, _Backlog(due_s=due_s))
        if not backlog.failed:
            backlog.due_s = min(backlog.due_s, due_s)

    def _write_often(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._unwritten or self._stopped)
                if self._stopped:
                    return
                outbox = self._writing = next(iter(self._unwritten))
                batch = self._unwritten.pop(outbox)
            try:
                outbox.journal.write(batch)
            except Exception as error:
                absorb(error, "writing the journal")
            with self._changed:
                if outbox.journal.has_unsent:
                    self._schedule(outbox, GATHER_S if batch.can_wait else 0.0)
                self._writing = None
                self._changed.notify_all()
            del outbox, batch  # which may be large, and the next is long in coming

    def _send_often(self) -> None:
        while outbox := self._next_due():
            failure = None
            try:
                outbox.send_some()
            except Exception as error:
                failure = error
                _report(error, outbox)
            with self._changed:
                backlog = self._unsent.pop(outbox)  # and to the back, so that the runs take turns
                if failure:
                    backlog.failed = True
                    backlog.refused = not (isinstance(failure, TrackerError) and failure.passing)
                    backlog.due_s = time.perf_counter() + (RETRY_REFUSED_S if backlog.refused else RETRY_S)
                if failure or outbox.journal.has_unsent:
                    self._unsent[outbox] = backlog if failure else _Backlog()
                self._changed.notify_all()

    def _next_due(self) -> Outbox | None:
        with self._changed:
            while not self._stopped:
                outbox = min(self._unsent, key=lambda each: self._unsent[each].due_s, default=None)
                wait_s = self._unsent[outbox].due_s - time.perf_counter() if outbox else None
                if wait_s is not None and wait_s <= 0:
                    return outbox
                self._changed.wait(wait_s)
        return None


def _report(error: Exception, outbox: Outbox) -> None:
    if isinstance(error, TrackerError):
        warn_once(f"{error} Meanwhile the job runs on, and its figures are kept.", key=outbox)
    else:
        absorb(error, f"logging to {outbox.tracker}")


def _advice(outbox: Outbox, written: bool) -> str:
    if written and outbox.journal.is_on_disk:
        return f"They are in {outbox.journal.folder}. Run `energy-tracking sync` to send them."
    return "Nor has the disk, so they are only in the returned record."
