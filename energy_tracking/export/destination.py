"""All the trackers that get one run's figures."""

from __future__ import annotations

import functools
import time
from dataclasses import replace

from energy_tracking import console
from energy_tracking.export.base import Batch, Exporter
from energy_tracking.export.channel import Channel
from energy_tracking.export.keys import Keys
from energy_tracking.export.mlflow import MlflowExporter
from energy_tracking.export.queue import LAST_CHANCE_S, ExportQueue
from energy_tracking.record.segment import Segment, latest


class Destination:
    """The trackers of one run, each behind a channel."""

    def __init__(self, queue: ExportQueue, mlflow: MlflowExporter | None = None) -> None:
        self.mlflow, self.keys = mlflow, Keys()
        self._queue = queue
        self._channels = [Channel(mlflow, self.keys)] if mlflow else []  # replaced, never changed: threads share it
        self._closed: list[Segment] = []
        self._submitted = self._flushed = 0  # batches
        self._has_news = False  # whether more than a status has come since it said where the figures are

    @property
    def exporters(self) -> list[Exporter]:
        return [channel.exporter for channel in self._channels]

    @property
    def stored(self) -> dict[str, Segment]:
        """What the MLflow run is known to hold, from any process."""
        return self._channels[0].stored if self.mlflow else {}

    @property
    def journal_name(self) -> str | None:
        """The name under which the MLflow run holds this process's unfinished segments."""
        return self._channels[0].journal.folder.name if self.mlflow else None

    @property
    def has_unsent(self) -> bool:
        return any(not self._queue.is_written(each) or each.journal.has_unsent for each in self._channels)

    def add(self, exporter: Exporter) -> None:
        """Its whole-run figures will cover what came before it too."""
        channel = Channel(exporter, self.keys, elsewhere=lambda: [*self._closed, *self.stored.values()])
        self._channels = [*self._channels, channel]

    def remove(self, exporter: Exporter) -> None:
        for channel in self._channels:
            if channel.exporter is exporter:
                self._queue.flush(channel, time.perf_counter() + LAST_CHANCE_S)
        self._channels = [channel for channel in self._channels if channel.exporter is not exporter]

    def submit(self, batch: Batch) -> None:
        self._submitted += 1
        self._has_news |= bool(batch.metrics or batch.tags or batch.artifacts or batch.segments)
        if self.mlflow and batch.status:  # as the run begins and ends, which the job's own threads mostly say
            self.mlflow.note_active_model()
        if batch.segments:
            self._closed = latest([*self._closed, *batch.segments])
        batch = replace(batch, artifacts={path: functools.cache(render) for path, render in batch.artifacts.items()})
        for channel in self._channels:
            self._queue.submit(channel, batch)

    def flush(self, deadline_s: float) -> None:
        """Waits until `perf_counter` reaches the deadline at most, and says where the figures are."""
        submitted, channels, sent = self._submitted, self._channels, set()
        if submitted == self._flushed:
            return
        try:
            for channel in channels:
                if self._queue.flush(channel, max(deadline_s, time.perf_counter() + 0.1)):
                    sent.add(channel)
        finally:  # Ctrl-C ends the wait too
            flushed, self._flushed = self._flushed, submitted
            has_news, self._has_news = self._has_news, False
            for channel in channels if flushed != submitted else ():  # of two threads that waited, one speaks
                if channel not in sent:
                    console.say(f"energy-tracking: {self._where_unsent(channel)}")
                elif has_news and not channel.exporter.quiet:
                    console.say(f"Logged to {channel.exporter}")

    def mlflow_run(self, timeout_s: float) -> tuple[str, str] | None:
        """The tracking URI and the id of a run that was started. None if it has none, or its store does not answer."""
        if self.mlflow and self.mlflow.run_id is None:
            self.catch_up(timeout_s)
        return (self.mlflow.uri, self.mlflow.run_id) if self.mlflow and self.mlflow.run_id else None

    def catch_up(self, timeout_s: float) -> None:
        """So that `stored` holds what other processes have logged."""
        if self.mlflow:
            self._queue.flush(self._channels[0], time.perf_counter() + timeout_s)

    def _where_unsent(self, channel: Channel) -> str:
        cause = channel.error.cause if channel.error else "no answer"
        what = f"Not all the figures have reached {channel.exporter} ({cause})."
        if self._queue.is_written(channel) and channel.journal.is_on_disk:
            return f"{what} They are in {channel.journal.folder}. Run `energy-tracking sync` to send them."
        return f"{what} They are not on disk, but are in the returned record."
