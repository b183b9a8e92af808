"""One run: its segments, the record merged from them, and what its trackers are told."""

from __future__ import annotations

import time
from collections.abc import Iterable, Mapping, Sequence

from energy_tracking import console
from energy_tracking.analysis.series import Point
from energy_tracking.engine.charts import Charts, Drawn
from energy_tracking.engine.telemetry import Reading
from energy_tracking.errors import RepeatError, no_figure, warn_once
from energy_tracking.export.base import RUNNING, Batch, Metric, Mirror
from energy_tracking.export.figures import Figures, record_file, segment_files
from energy_tracking.export.keys import FOLDER, Keys, reading_key
from energy_tracking.export.outbox import Outbox
from energy_tracking.export.writer import Writer
from energy_tracking.record.folder import TRACE
from energy_tracking.record.host import HOST_KINDS
from energy_tracking.record.merge import Record, merge
from energy_tracking.record.names import shown_name
from energy_tracking.record.resumes import Saved
from energy_tracking.record.segment import Attempt, Segment, latest, updated
from energy_tracking.report import drawing

MAX_CHARTED_BOARDS = 16


class Run:
    def __init__(self, writer: Writer, outbox: Outbox | None, quiet: bool = False) -> None:
        self.outbox = outbox  # to MLflow
        self.mirrors: list[Mirror] = []  # replaced, never changed: other threads go through it
        self.charts = Charts()
        self.concluded = True  # false from its start until its figures are shown
        self._writer, self._quiet = writer, quiet
        self._closed: list[Segment] = []
        self._unfinished: list[Segment] = []
        self._unsent = False
        self._keys = outbox.keys if outbox else Keys()
        self._mirrored = Figures(self._keys)
        self._gpus: dict[str, int] = {}  # each board's number in the charts
        self._names: set[str] = set()
        self._strict: set[str] = set()

    @property
    def segments(self) -> list[Segment]:
        """The closed ones, with those that other processes have logged to the run."""
        return latest([*self._closed, *(self.outbox.stored.values() if self.outbox else ())])

    @property
    def _segments_so_far(self) -> list[Segment]:
        return latest([*self.segments, *self._unfinished])

    @property
    def record(self) -> Record:
        return merge(self.segments)

    def saved(self, training_id: str | None) -> Saved:
        return Saved(training_id, self.outbox.tracker.run_id if self.outbox else None, self._segments_so_far)

    def add_mirror(self, mirror: Mirror) -> None:
        self.mirrors = [*self.mirrors, mirror]
        mirror.submit(self._mirrored.so_far())  # of which only changes are sent from here on

    def remove_mirror(self, mirror: Mirror) -> None:
        self.mirrors = [each for each in self.mirrors if each is not mirror]

    def start(self) -> None:
        """Has the writer open the store, so that it does so during the opening idle and not during the work."""
        self.concluded = False
        self._submit(Batch(status=RUNNING))

    def mlflow_run(self, timeout_s: float) -> tuple[str, str] | None:
        """The tracking URI and the id of a run that was started. None if it has none, or its store does not answer."""
        if self.outbox is None:
            return None
        tracker = self.outbox.tracker
        if tracker.run_id is None:
            self._writer.wait(self.outbox, time.perf_counter() + timeout_s)
        return (tracker.uri, tracker.run_id) if tracker.run_id else None

    def carry_on(self, segments: Sequence[Segment], attempt: Attempt | None = None) -> None:
        """From what another process measured. With an attempt, that was the run as a checkpoint held it."""
        self._closed = latest([*segments, *self._closed])
        if attempt:
            self.charts.invocations_before = {
                task: figures["invocations"] for task, figures in merge(segments)["tasks"].items()
            }
            self._to_mirrors(Batch(artifacts=segment_files(segments)))
            self._to_mlflow(Batch(segments=list(segments), resumed=attempt))

    def name_tasks(self, names: Iterable[str]) -> None:
        self._names.update(names)

    def log_drawn(self, drawn: Drawn) -> None:
        timestamp_ms = round(1000 * time.time())
        metrics = [metric for reading in drawn.readings if (metric := self._reading(reading))]
        for task, (series, step, value) in drawn.points:
            metrics.append(Metric(self._keys.figure(shown_name(task, self._names), series), value, step, timestamp_ms))
        if metrics or drawn.traces:
            self._submit(
                Batch(metrics, artifacts={f"{FOLDER}/{TRACE}/{name}": drawn.traces[name] for name in drawn.traces})
            )

    def log_points(self, task: str, points: Iterable[Point]) -> None:
        self.log_drawn(Drawn([(task, point) for point in points]))

    def log_tags(self, tags: Mapping[str, str]) -> None:
        self._submit(Batch(tags=dict(tags)))

    def log_progress(self, unfinished: Sequence[Segment], refresh: bool = False) -> None:
        """The sums so far go to the journal. With `refresh`, the trackers get figures from them too."""
        self._unfinished = updated(self._unfinished, unfinished)
        self._to_mlflow(Batch(fallback=self._unfinished, unfinished=self._unfinished if refresh else None))
        if refresh and self.mirrors:
            self._to_mirrors(self._mirrored.changes(merge(self._segments_so_far), final=False))

    def log_segments(self, segments: Sequence[Segment], strict_tasks: Iterable[str] = ()) -> None:
        self._closed, self._unfinished = latest([*self._closed, *segments]), []
        self._strict.update(strict_tasks)
        self.concluded = False
        self._to_mlflow(Batch(segments=list(segments), unfinished=[], fallback=[]))
        if self.mirrors:
            batch = self._mirrored.changes(record := self.record, final=True)
            batch.artifacts = segment_files(segments) | record_file(record)
            self._to_mirrors(batch)

    def expect_end(self) -> None:
        if self.outbox:
            drawing.get_ready()

    def conclude(self, failed: bool, table: object = None) -> None:
        """Show the figures and the doubts, and end the run if the package started it."""
        record, self.concluded = self.record, True
        self._submit(Batch(status="FAILED" if failed else "FINISHED", status_ms=round(1000 * time.time())))
        if not self._quiet:
            prefix = "On the simulated GPU: " if record["source"] == "simulated" else ""
            for name, message in record["flags"].items():
                if name != "no_sensor":  # which was said at the start
                    warn_once(f"{prefix}{message} Flagged {name}.", key=(self, name))
            console.show(table or record)

    def wait_for_tracker(self, deadline_s: float) -> None:
        unsent, self._unsent = self._unsent, False
        if unsent and self.outbox and self._writer.drain(self.outbox, deadline_s):
            console.say(f"Logged to {self.outbox.tracker}")
        for mirror in self.mirrors:
            mirror.wait(max(deadline_s, time.perf_counter() + 0.1))

    def enforce_strict(self) -> None:
        """Raise for the tasks that asked for it and have closed since the last time."""
        if not self._strict:
            return
        record, strict, self._strict = self.record, self._strict, set()
        for name in sorted(shown_name(task, self._names) for task in strict):
            if (figures := record["tasks"].get(name)) is None:
                continue
            if figures["unadjusted_mj_per_task"] is None:
                raise no_figure(name, record["flags"])
            if figures["state_unchanged"] is False:
                raise RepeatError(f"The state changed during {name!r}, which must leave it as it is.", record)

    def _reading(self, reading: Reading) -> Metric | None:
        board, name, value, step, timestamp_ms = reading
        if board in HOST_KINDS:
            return Metric(f"system/energy_{board}/{name}", value, step, timestamp_ms)
        gpu = self._gpus.setdefault(board, len(self._gpus))
        return Metric(reading_key(gpu, name), value, step, timestamp_ms) if gpu < MAX_CHARTED_BOARDS else None

    def _submit(self, batch: Batch) -> None:
        self._to_mirrors(batch)
        self._to_mlflow(batch)

    def _to_mirrors(self, batch: Batch) -> None:
        for mirror in self.mirrors:
            mirror.submit(batch)

    def _to_mlflow(self, batch: Batch) -> None:
        if self.outbox:
            self._unsent = True
            self._writer.submit(self.outbox, batch)


class Standby(Run):
    """Holds the figures of a function that may yet open a run of its own. Only if it is killed do they get one here."""

    def __init__(self, writer: Writer, outbox: Outbox | None) -> None:
        super().__init__(writer, outbox)
        self._held = Drawn()

    def log_drawn(self, drawn: Drawn) -> None:
        self._held.absorb(drawn)

    def log_progress(self, unfinished: Sequence[Segment], refresh: bool = False) -> None:
        if self._unfinished:
            super().log_progress(unfinished)
        else:  # as it opens: most calls are over before the next
            self._unfinished = list(unfinished)

    def hand_to(self, run: Run) -> None:
        run.charts = self.charts if run.charts.is_blank else run.charts
        run.name_tasks(self._names)
        run.log_drawn(self._held)
        if self._unfinished:
            run.log_progress(self._unfinished)
            self._to_mlflow(Batch(fallback=[]))
