"""Sends a journal through its exporter, and makes the run's figures from all the segments that the run then holds.

A job and `energy-tracking sync` both send through here, so a second process or a resume adds to a run's record and
never replaces it.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable

from energy_tracking.errors import InputError, warn_once
from energy_tracking.export import journal as journals
from energy_tracking.export.base import RUNNING, Batch, Exporter, ExportError
from energy_tracking.export.enclosing import enclosing
from energy_tracking.export.figures import Figures, json_file, record_file, segment_files
from energy_tracking.export.journal import MAX_READ_BYTES, Journal
from energy_tracking.export.keys import FOLDER, SERIES, Keys
from energy_tracking.record.folder import UNFINISHED
from energy_tracking.record.merge import merge
from energy_tracking.record.resumes import of_training
from energy_tracking.record.segment import Attempt, Segment, latest, segments_to_json, version

MAX_MERGES = 3  # for a record that other processes keep adding to as it is written


class Channel:
    """One run's way to one tracker."""

    def __init__(
        self,
        exporter: Exporter,
        keys: Keys,
        journal: Journal | None = None,
        elsewhere: Callable[[], Iterable[Segment]] = tuple,
    ) -> None:
        """`elsewhere` gives the segments that count in its figures, though they did not come this way."""
        self.exporter, self.journal = exporter, journal or Journal(exporter.address)
        self.error: ExportError | None = None  # of the queue's last try
        self.stored: dict[str, Segment] = {}  # replaced, never changed: other threads read it
        self.needs_conclusion = False  # by its exporter, as the run has ended
        self._is_over = False
        self._name = self.journal.folder.name
        self._figures = Figures(keys)
        self._elsewhere = elsewhere
        self._settled = {self._name}  # the run's files that need no fetching
        if (command := enclosing()) and command.journal:  # it is unfinished as it waits for us, and was not killed
            self._settled.add(command.journal)
        self._in_step = False  # whether what is known of the run can be relied on
        self._unfinished: list[Segment] = []
        self._shows_unfinished = journal is not None
        self._redone: dict[str, int] = {}  # each series' last step before a resume
        self._forced: Batch | None = None  # the status that went ahead of its artifacts

    def send_some(self) -> None:
        """May block for minutes, or raise ExportError."""
        try:
            batch, entries = self.journal.points()
            self._send_points(batch)
            self.journal.remove(entries)
            if sum(entry.size_bytes for entry in entries) < MAX_READ_BYTES:  # or else more points come first
                batch, entries = self.journal.the_rest()
                self._send_rest(batch)
                self.journal.remove(entries)
        except Exception:
            self._in_step, self._figures.logged = False, {}
            raise

    def conclude(self) -> None:
        if self.needs_conclusion:
            self.needs_conclusion = False
            self.exporter.conclude()

    def _export(self, batch: Batch) -> None:
        if batch.metrics or batch.tags or batch.artifacts or batch.status:
            self.exporter.export(batch)

    def _send_points(self, batch: Batch) -> None:
        if batch.resumed:
            last_steps = self.exporter.logged().last_steps
            self._redone = {key: step for key, step in last_steps.items() if SERIES.fullmatch(key)}
            if lost := self._lost(batch.resumed):
                self.journal.write(Batch(segments=lost))
        metrics = [metric for metric in batch.metrics if metric.step > self._redone.get(metric.key, -1)]
        self._export(Batch(metrics, batch.tags))

    def _lost(self, attempt: Attempt) -> list[Segment]:
        """The earlier attempts as they ended, which was after the checkpoint."""
        segments = [segment for journal in journals.left_behind() for segment in journal.segments()]
        if (address := self.exporter.address()) and attempt.earlier_run_id not in (None, address.run_id):
            with contextlib.suppress(ExportError, InputError):  # it may be in another store, or deleted
                segments += self.exporter.segments((), attempt.earlier_run_id)
        return of_training(latest(segments), attempt.training_id)

    def _send_rest(self, batch: Batch) -> None:
        if batch.unfinished is not None:
            self._unfinished = batch.unfinished
        if batch.status == RUNNING and (address := self.exporter.address()) and address.run_id and not self._in_step:
            with contextlib.suppress(ExportError):  # early, for the job's checkpoints and its table
                self._fetch()
        try:
            if batch.segments or batch.unfinished:
                self._send_figures(batch.segments)
            self._export(Batch(artifacts=batch.artifacts | self._unfinished_file(batch)))
            if batch.unfinished is not None:
                self._shows_unfinished = bool(batch.unfinished)
        except ExportError:
            if (
                status := self.journal.status()
            ) != self._forced:  # a broken artifact store must not leave the run running
                self._export(status)
                self._forced = status
            raise
        self._export(Batch(status=batch.status, status_ms=batch.status_ms))
        if batch.status:
            self._is_over = batch.ends_run
        if batch.ends_run:
            self._redone = {}
        # A later idle revises a run that is over, and then its report must be drawn again.
        self.needs_conclusion |= self._is_over and bool(batch.status or batch.segments)

    def _send_figures(self, closed: list[Segment]) -> None:
        try:
            if closed or not self._in_step:
                self._fetch()
        finally:  # the figures come first, and need no artifact store
            record = merge(latest([*self._elsewhere(), *self.stored.values(), *closed, *self._unfinished]))
            self._export(self._figures.changes(record, final=bool(closed)))
        if not closed:
            return
        self._export(Batch(artifacts=segment_files(new := self._newer(latest(closed)))))
        self._learn(new)
        self._settled |= {segment.id for segment in new}
        for _ in range(MAX_MERGES):
            record = merge(latest([*self._elsewhere(), *self.stored.values()]))
            batch = Batch() if self._unfinished else self._figures.changes(record, final=True)
            batch.artifacts = record_file(record)
            self._export(batch)
            if not self._fetch():
                return

    def _unfinished_file(self, batch: Batch) -> dict[str, Callable[[], bytes]]:
        """It outlasts a node that is taken away, journal and all. Whoever reads it cannot know that we still run."""
        if batch.unfinished is None or not self.exporter.keeps_unfinished:
            return {}
        if not (batch.unfinished or self._shows_unfinished):
            return {}
        document = segments_to_json(segment.cut_off() for segment in batch.unfinished)
        return {f"{FOLDER}/{UNFINISHED}/{self._name}.json": json_file(lambda: document)}

    def _fetch(self) -> bool:
        """Whether the run holds more than was known."""
        self._figures.learn(self.exporter.logged())
        try:
            new = self._newer(self.exporter.segments(self._settled))
        except InputError as error:
            warn_once(f"The record leaves out what {self.exporter} held before. {error}")
            new = []
        self._learn(new)
        self._settled |= {segment.id for segment in new if segment.finished}
        self._in_step = True
        return bool(new)

    def _newer(self, segments: Iterable[Segment]) -> list[Segment]:
        stored = self.stored
        return [each for each in segments if each.id not in stored or version(each) > version(stored[each.id])]

    def _learn(self, segments: Iterable[Segment]) -> None:
        self.stored = self.stored | {segment.id: segment for segment in segments}
