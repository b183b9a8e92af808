"""One run: its segments, the record merged from them, and what its trackers are told."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Iterable, Mapping, Sequence

from energy_tracking import console
from energy_tracking.analysis.flags import doubts
from energy_tracking.analysis.series import Point
from energy_tracking.errors import RepeatError, no_figure, warn
from energy_tracking.export.base import RUNNING, Batch, Metric
from energy_tracking.export.destination import Destination
from energy_tracking.export.enclosing import HandBack
from energy_tracking.export.keys import FOLDER, gpu_tag, reading_key
from energy_tracking.record.chart_data import ChartData, TelemetryPoint
from energy_tracking.record.folder import TRACE
from energy_tracking.record.gpus import names_of
from energy_tracking.record.host import HOST_KINDS
from energy_tracking.record.merge import Record, merge
from energy_tracking.record.names import shown_name
from energy_tracking.record.resumes import Saved
from energy_tracking.record.segment import Attempt, Segment, latest, updated
from energy_tracking.report import drawing
from energy_tracking.runs.charts import Charts

MAX_CHARTED_GPUS = 16


class Run:
    """Where one run's figures go, and the segments that they are merged from."""

    def __init__(self, destination: Destination, *, quiet: bool = False, provisional: bool = False) -> None:
        self.destination = destination
        self.provisional = provisional  # it stands in until the router can name the real one
        self.bound_to: Run | None = None  # that real one
        self.thread: threading.Thread | None = None  # which prepared its latest task
        self.charts = Charts()
        self.is_active = False  # from its start until its figures are shown
        self.resumed_invocations: dict[str, int] = {}  # of each task, as a checkpoint held them
        self.awaits_idle = False  # its closing one, which it shares with the short runs that follow
        self.is_handed_back = False  # to `energy-tracking run`, which then shows its figures
        self._quiet = quiet
        self._before_reset: set[str] = set()  # the ids of the segments that its record leaves out
        self._closed: list[Segment] = []
        self._by_ledger: dict[int, list[Segment]] = {}  # the unfinished ones
        self._unsent_charts = ChartData()  # for as long as it is provisional
        self._warned: set[str] = set()
        self._gpus: dict[str, int] = {}  # each GPU's number in the charts
        self._gpu_tags: dict[str, str] = {}  # which say what GPU each of those is
        self._names: set[str] = set()
        self._strict: set[str] = set()

    def __str__(self) -> str:
        trackers = " and ".join(str(each) for each in self.destination.exporters if not each.quiet)
        return "a provisional run" if self.provisional else trackers or "no tracker"

    @property
    def segments(self) -> list[Segment]:
        """The closed ones, with those that other processes have logged to the run."""
        return latest([*self._closed, *self.destination.stored.values()])

    @property
    def own_segments(self) -> list[Segment]:
        """The closed ones that this job has measured or restored."""
        return self._closed

    @property
    def segments_since_reset(self) -> list[Segment]:
        return [each for each in self.segments if each.id not in self._before_reset]

    @property
    def record(self) -> Record:
        """The figures since the last reset. Until a call has finished, they are of those that are running."""
        return merge(self.segments_since_reset or self._unfinished)

    @property
    def _unfinished(self) -> list[Segment]:
        return [segment for segments in list(self._by_ledger.values()) for segment in segments]

    def reset(self) -> None:
        """Start its record anew. What its trackers hold stays."""
        self._before_reset = {segment.id for segment in self.segments if segment.finished}

    def saved(self, training_id: str | None) -> Saved:
        mlflow = self.destination.mlflow
        return Saved(training_id, mlflow.run_id if mlflow else None, latest([*self.segments, *self._unfinished]))

    def start(self) -> None:
        """Have the exporter open the store, so that it does so during the opening idle and not during the work."""
        if not self.is_active:
            self.is_active = True
            self.destination.submit(Batch(status=RUNNING))

    def bind_to(self, run: Run) -> None:
        """Hand all that a provisional run has gathered to the real one."""
        self.bound_to, run.thread = run, run.thread or self.thread
        if not (run.own_segments or run._by_ledger):
            run.charts = self.charts
        run.log_charts(self._unsent_charts, self._names)
        for ledger, segments in self._by_ledger.items():
            run.log_progress(ledger, segments)
            self.destination.submit(Batch(fallback=[]))

    def hand_back_to(self, folder: str) -> None:
        """Leave its segments in that folder too, for the `energy-tracking run` around this process."""
        if not self.is_handed_back:
            self.is_handed_back = True
            self.destination.add(HandBack(folder))

    def restore(self, segments: Sequence[Segment], attempt: Attempt | None = None) -> None:
        """From what another process measured. With an attempt, that was the run as a checkpoint held it."""
        self._closed = latest([*segments, *self._closed])
        if attempt:
            self.resumed_invocations = {
                task: figures["invocations"] for task, figures in merge(segments)["tasks"].items()
            }
            self.destination.submit(Batch(segments=list(segments), resumed=attempt))

    def log_charts(self, data: ChartData, task_names: Iterable[str] = ()) -> None:
        self._names.update(task_names)
        if self.provisional:
            self._unsent_charts.extend(data)
            return
        timestamp_ms = round(1000 * time.time())
        metrics = [metric for reading in data.readings if (metric := self._reading(reading))]
        for task, (series, step, value) in data.points:
            metrics.append(
                Metric(self.destination.keys.figure(shown_name(task, self._names), series), value, step, timestamp_ms)
            )
        if metrics or data.traces:
            self.destination.submit(
                Batch(metrics, artifacts={f"{FOLDER}/{TRACE}/{name}": render for name, render in data.traces.items()})
            )

    def log_points(self, task: str, points: Iterable[Point]) -> None:
        self.log_charts(ChartData([(task, point) for point in points]))

    def log_files(self, files: dict[str, Callable[[], bytes]], figures: Mapping[str, float]) -> None:
        metrics = [Metric(key, value, 0, round(1000 * time.time())) for key, value in figures.items()]
        self.destination.submit(Batch(metrics, artifacts=files))

    def log_tags(self, tags: Mapping[str, str]) -> None:
        self.destination.submit(Batch(tags=dict(tags)))

    def log_progress(self, ledger: int, unfinished: Sequence[Segment], refresh: bool = False) -> None:
        """Send a ledger's sums so far to the journal. With `refresh`, the trackers get figures from them too."""
        self._by_ledger[ledger] = updated(self._by_ledger.get(ledger, ()), unfinished)
        self._tag_gpus()
        self.destination.submit(Batch(fallback=self._unfinished, unfinished=self._unfinished if refresh else None))

    def log_segments(self, ledger: int | None, segments: Sequence[Segment], strict_tasks: Iterable[str] = ()) -> None:
        """Send closed segments, which take the place of that ledger's unfinished ones."""
        self._closed = latest([*self._closed, *segments])
        self._by_ledger = {number: each for number, each in self._by_ledger.items() if number != ledger}
        self._strict.update(strict_tasks)
        self.is_active = True
        self._tag_gpus()
        self.destination.submit(Batch(segments=list(segments), unfinished=[], fallback=self._unfinished))

    def revise(self, segment: Segment) -> None:
        """Send a closed segment again, now with the idle after its work."""
        self._closed, self.awaits_idle = latest([*self._closed, segment]), False
        self.destination.submit(Batch(segments=[segment]))

    def prepare_report(self) -> None:
        if self.destination.mlflow:
            drawing.get_ready()

    def end(self, failed: bool, table: object = None) -> None:
        """Shows the figures and the doubts, once."""
        if not self.is_active:
            return
        record, self.is_active = self.record, False
        self.set_status(failed)
        if self._quiet or (self.is_handed_back and table is None):
            return
        unsaid = self._warned | {"no_sensor"}  # which was said at the start
        if self.awaits_idle:
            unsaid.add("idle_unpaired")
        prefix = "On the simulated GPU: " if record["source"] == "simulated" else ""
        for doubt in doubts({name: message for name, message in record["flags"].items() if name not in unsaid}):
            self._warned.update(doubt.causes)
            warn(f"{prefix}{doubt} Flagged {', '.join(doubt.causes)}.")
        console.show(table or record)
        if self.awaits_idle:
            console.say("The idle after this run is added when the GPU is next at rest, and lifts idle_unpaired.")

    def set_status(self, failed: bool) -> None:
        """Trackers take it only for a run that the package started."""
        self.destination.submit(Batch(status="FAILED" if failed else "FINISHED", status_ms=round(1000 * time.time())))

    def enforce_strict(self, record: Record | None = None) -> None:
        """Raise for the tasks that asked for it and have closed since the last time."""
        if not self._strict:
            return
        record, strict, self._strict = record or self.record, self._strict, set()
        for name in sorted(shown_name(task, self._names) for task in strict):
            if (figures := record["tasks"].get(name)) is None:
                continue
            if figures["unadjusted_mj_per_task"] is None:
                raise no_figure(name, record["flags"])
            if figures["state_unchanged"] is False:
                raise RepeatError(f"The state changed during {name!r}, which must leave it as it is.", record)

    def _tag_gpus(self) -> None:
        if len(self._gpu_tags) < min(len(self._gpus), MAX_CHARTED_GPUS):
            names = names_of([*self._closed, *self._unfinished])
            tags = {gpu_tag(n): names[uuid] for uuid, n in self._gpus.items() if uuid in names and n < MAX_CHARTED_GPUS}
            if tags != self._gpu_tags:
                self._gpu_tags = tags
                self.log_tags(tags)

    def _reading(self, reading: TelemetryPoint) -> Metric | None:
        device, name, value, step, timestamp_ms = reading
        if device in HOST_KINDS:
            return Metric(f"system/energy_{device}/{name}", value, step, timestamp_ms)
        gpu = self._gpus.setdefault(device, len(self._gpus))
        return Metric(reading_key(gpu, name), value, step, timestamp_ms) if gpu < MAX_CHARTED_GPUS else None
