"""One run: its segments, the record merged from them, and what its tracker has been told."""

from __future__ import annotations

import functools
import json
import time
from collections.abc import Iterable, Mapping, Sequence

from energy_tracking import console
from energy_tracking.analysis.series import Point, Series, across_devices
from energy_tracking.devices.base import Device
from energy_tracking.errors import RepeatError, no_figure, warn_once
from energy_tracking.measuring.meter import Harvest
from energy_tracking.measuring.telemetry import TelemetryChart
from energy_tracking.record.merge import Record, merge
from energy_tracking.record.names import shown_name
from energy_tracking.record.segment import Segment
from energy_tracking.trackers.base import Batch, Metric, Tracker
from energy_tracking.trackers.keys import Keys
from energy_tracking.trackers.writer import Writer


class Run:
    def __init__(self, writer: Writer, tracker: Tracker | None, quiet: bool = False) -> None:
        self.tracker = tracker
        self.segments: list[Segment] = []
        self.concluded = True  # false from its start until its figures are shown
        self._writer, self._quiet = writer, quiet
        self._unsent = False
        self._keys = Keys()
        self._series: dict[str, Series] = {}
        self._telemetry: dict[Device, TelemetryChart] = {}
        self._names: set[str] = set()
        self._strict: set[str] = set()
        self._logged: dict[str, float | str] = {}
        self._timestamp_ms = 0

    @property
    def record(self) -> Record:
        return merge(self.segments)

    def start(self) -> None:
        """Has the writer open the store, so that it does so during the opening idle and not during the work."""
        self.concluded = False
        self._submit(Batch(status="RUNNING"))

    def log_harvests(
        self, harvests: Mapping[Device | None, Harvest], names: Sequence[str], every_n_steps: Sequence[int]
    ) -> None:
        self._names.update(names)
        batch = Batch()
        for device, harvest in harvests.items():
            if device:
                chart = self._telemetry.setdefault(device, TelemetryChart(len(self._telemetry)))
                batch.metrics += chart.add(harvest.stamps, harvest.telemetry)
                if trace := harvest.trace:
                    batch.artifacts[f"energy/trace/{trace.file_name}"] = functools.partial(trace.to_bytes, names)
        for charges in across_devices([harvest.charges for harvest in harvests.values()]):
            series = self._series.setdefault(names[charges.task], Series(every_n_steps[charges.task]))
            batch.metrics += self._points(names[charges.task], series.add(charges))
        if batch.metrics or batch.artifacts:
            self._submit(batch)

    def log_points(self, task: str, points: Iterable[Point]) -> None:
        self._submit(Batch(self._points(task, points)))

    def log_progress(self, unfinished: Sequence[Segment]) -> None:
        """Whole-run figures so far, on the opening idle alone."""
        self._submit(self._changes(merge([*self.segments, *unfinished])))

    def log_segments(self, segments: Sequence[Segment], strict_tasks: Iterable[str]) -> None:
        self.segments += segments
        self._strict.update(strict_tasks)
        self.concluded = False
        batch = self._changes(record := self.record)
        for task, series in self._series.items():
            batch.metrics += self._points(task, series.end_epoch())
        documents = {f"energy/segments/{segment.id}.json": segment.to_json() for segment in segments}
        for path, document in (documents | {"energy/record.json": record}).items():
            batch.artifacts[path] = functools.partial(_json_bytes, document)
        self._submit(batch)

    def conclude(self, failed: bool, table: object = None) -> None:
        """Show the figures and the doubts, and end the run if the package started it."""
        record, self.concluded = self.record, True
        self._submit(Batch(status="FAILED" if failed else "FINISHED"))
        if not self._quiet:
            prefix = "On the simulated GPU: " if record["source"] == "simulated" else ""
            for name, message in record["flags"].items():
                if name != "no_sensor":  # which was said at the start
                    warn_once(f"{prefix}{message} Flagged {name}.", key=(self, name))
            console.say(str(table or record))

    def wait_for_tracker(self, deadline_s: float) -> None:
        unsent, self._unsent = self._unsent, False
        if unsent and self.tracker and self._writer.drain(self.tracker, deadline_s - time.perf_counter()):
            console.say(f"Logged to {self.tracker}")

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

    def _changes(self, record: Record) -> Batch:
        metrics, tags = self._keys.metrics(record), self._keys.tags(record)
        logged, self._logged = self._logged, {**metrics, **tags}
        # Of two values at one step, MLflow shows the later, and of two at one moment, the larger.
        self._timestamp_ms = timestamp_ms = max(self._timestamp_ms + 1, round(1000 * time.time()))
        return Batch(
            [Metric(key, value, 0, timestamp_ms) for key, value in metrics.items() if logged.get(key) != value],
            {key: value for key, value in tags.items() if logged.get(key) != value},
        )

    def _points(self, task: str, points: Iterable[Point]) -> list[Metric]:
        name, timestamp_ms = shown_name(task, self._names), round(1000 * time.time())
        return [Metric(self._keys.figure(name, series), value, step, timestamp_ms) for series, step, value in points]

    def _submit(self, batch: Batch) -> None:
        if self.tracker:
            self._unsent = True
            self._writer.submit(self.tracker, batch)


def _json_bytes(document: object) -> bytes:
    return json.dumps(document, indent=1, allow_nan=False).encode()
