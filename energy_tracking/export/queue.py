"""The threads between a job and its trackers: one writes the journals, and one for each tracker sends them.

So a slow or dead tracker delays neither the job, nor its journal, nor another tracker.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Hashable
from dataclasses import dataclass, field

from energy_tracking.errors import surviving, warn_and_continue, warn_once
from energy_tracking.export.base import Batch, ExportError
from energy_tracking.export.channel import Channel

RETRY_S = 2.0
RETRY_REFUSED_S = 30.0
PATIENCE_S = 27.0  # with a tracker that takes nothing, for all of its runs together
LAST_CHANCE_S = 3.0  # for one that has used that up already


@dataclass
class _Backlog:
    """What one tracker has yet to take."""

    due_s: dict[Channel, float] = field(default_factory=dict)
    down_since_s: float | None = None
    ended: list[Channel] = field(default_factory=list)  # which are concluded when nothing is due


class ExportQueue:
    """All that this process has yet to write to a journal or send to a tracker."""

    def __init__(self) -> None:
        self._unwritten: dict[Channel, Batch] = {}
        self._writing: Channel | None = None
        self._backlogs: dict[Hashable, _Backlog] = {}
        self._changed = threading.Condition()
        self._stopped = False
        threading.Thread(target=self._write_often, name="energy-journal", daemon=True).start()

    def submit(self, channel: Channel, batch: Batch) -> None:
        """Returns at once, and leaves the batch as it is."""
        with self._changed:
            self._backlog(channel)
            self._unwritten.setdefault(channel, Batch()).absorb(batch)
            self._changed.notify_all()

    def flush(self, channel: Channel, deadline_s: float) -> bool:
        """Whether what was submitted has been sent by then. Writing the journal may take a moment longer."""
        with self._changed:
            backlog, last_chance_s = self._backlog(channel), time.perf_counter() + LAST_CHANCE_S
            self._changed.wait_for(
                lambda: self.is_written(channel), max(deadline_s, last_chance_s) - time.perf_counter()
            )
            if channel in backlog.due_s:
                backlog.due_s[channel], channel.error = 0.0, None
                self._changed.notify_all()
            while channel in backlog.due_s and (channel.error is None or channel.error.retryable):
                patient_until_s = (backlog.down_since_s or time.perf_counter()) + PATIENCE_S
                until_s = min(deadline_s, max(patient_until_s, 0.0 if channel.error else last_chance_s))
                if not self._changed.wait(until_s - time.perf_counter()):
                    break
            return self.is_written(channel) and channel not in backlog.due_s

    def wait_for_conclusions(self) -> None:
        """Wait for the reports of the runs that have ended, for as long as they keep coming."""
        with self._changed:
            while left := self._unconcluded():
                if not self._changed.wait_for(lambda: self._unconcluded() != left, PATIENCE_S):
                    return

    def _unconcluded(self) -> set[Channel]:
        ended = {channel for backlog in self._backlogs.values() for channel in backlog.ended}
        return {channel for channel in ended if not channel.error}

    def is_written(self, channel: Channel) -> bool:
        return channel not in self._unwritten and self._writing is not channel

    def shutdown(self) -> None:
        with self._changed:
            self._stopped = True
            self._changed.notify_all()

    def _backlog(self, channel: Channel) -> _Backlog:
        if (tracker := (type(channel.exporter), channel.exporter.uri)) not in self._backlogs:
            backlog = self._backlogs[tracker] = _Backlog()
            threading.Thread(target=self._send_often, args=[backlog], name="energy-exporter", daemon=True).start()
        return self._backlogs[tracker]

    def _write_often(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._unwritten or self._stopped)
                if self._stopped:
                    return
                channel = self._writing = next(iter(self._unwritten))
                batch = self._unwritten.pop(channel)
            with surviving("writing the journal"):
                channel.journal.write(batch)
            with self._changed:
                if channel.journal.has_unsent and not channel.error:  # or else its retry is due in time
                    due_s = time.perf_counter() + (channel.exporter.gather_s if batch.can_wait else 0.0)
                    backlog = self._backlog(channel)
                    backlog.due_s[channel] = min(due_s, backlog.due_s.get(channel, due_s))
                self._writing = None
                self._changed.notify_all()
            del channel, batch  # which may be large, and the next is long in coming

    def _send_often(self, backlog: _Backlog) -> None:
        while channel := self._next_due(backlog):
            if channel in backlog.ended and channel not in backlog.due_s:
                channel.conclude()
                with self._changed:
                    backlog.ended.remove(channel)
                    self._changed.notify_all()
                continue
            error = _send_some(channel)
            with self._changed:
                if channel.needs_conclusion and channel not in backlog.ended:
                    backlog.ended.append(channel)
                channel.error = error
                del backlog.due_s[channel]
                wait_s = 0.0 if error is None else RETRY_S if error.retryable else RETRY_REFUSED_S
                if error or channel.journal.has_unsent:
                    backlog.due_s[channel] = time.perf_counter() + wait_s
                if not (error and error.retryable):
                    backlog.down_since_s = None
                self._changed.notify_all()

    def _next_due(self, backlog: _Backlog) -> Channel | None:
        with self._changed:
            while not self._stopped:
                channel = min(backlog.due_s, key=backlog.due_s.__getitem__, default=None)
                wait_s = backlog.due_s[channel] - time.perf_counter() if channel else None
                if wait_s is not None and wait_s <= 0:
                    backlog.down_since_s = backlog.down_since_s or time.perf_counter()  # until it answers
                    return channel
                if waiting := [each for each in backlog.ended if each not in backlog.due_s]:
                    return waiting[0]
                self._changed.wait(wait_s)
        return None


def _send_some(channel: Channel) -> ExportError | None:
    try:
        channel.send_some()
    except ExportError as error:
        about = channel.exporter.uri if error.retryable else channel
        warn_once(f"{error} Meanwhile the job runs on, and its figures are kept.", key=(ExportError, about))
        return error
    except Exception as error:
        warn_and_continue(error, f"logging to {channel.exporter}")
        return ExportError(channel.exporter, type(error).__name__)
    return None
