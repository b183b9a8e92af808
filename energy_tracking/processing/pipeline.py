"""One measurement's output, on its way: measurement -> coordinator -> run."""

from __future__ import annotations

from collections.abc import Sequence

from energy_tracking.engine.idling import Idles
from energy_tracking.engine.measurement import Measurement, Preview
from energy_tracking.record.chart_data import ChartData
from energy_tracking.record.segment import Segment
from energy_tracking.runs.charts import Charts, Collected
from energy_tracking.runs.ranks.coordinator import Coordinator
from energy_tracking.runs.run import Run
from energy_tracking.runtime.clock import Clock

REFRESH_S = 15.0  # between a tracker's whole-run figures, at first
MAX_REFRESH_S = 30.0
REFRESH_SHARE = 0.01  # of the measurement's age


class Pipeline:
    def __init__(self, measurement: Measurement, run: Run, charts: Charts, clock: Clock) -> None:
        self.measurement, self.run, self.charts = measurement, run, charts
        self.coordinator = Coordinator()
        self.created_s = self._refreshed_s = self._progress_s = clock.now()
        self._clock = clock
        self._pending = ChartData()  # for as long as the run is provisional

    def opened(self) -> None:
        self._refreshed_s = self._clock.now()
        segments = self.coordinator.gather(self.measurement.progress())
        if self.run.provisional:  # most calls are over, and have their run, before a journal is of any use
            self.run.is_active = True
        else:
            self._log_progress(segments)

    def collect(self) -> None:
        """Analyses and logs what has come in. Makes no CUDA call, so any thread may do it."""
        self._log_charts(self.measurement.collect())
        now_s = self._clock.now()
        refresh_s = min(MAX_REFRESH_S, max(REFRESH_S, REFRESH_SHARE * (now_s - self.created_s)))
        refresh = now_s >= self._refreshed_s + refresh_s
        if label := self.coordinator.snapshot_request:
            self.snapshot(label)
        elif refresh or now_s >= self._progress_s + self.coordinator.progress_every_s:
            self._refreshed_s = now_s if refresh else self._refreshed_s
            self._log_progress(self.coordinator.gather(self.measurement.progress()), refresh)

    def snapshot(self, label: str) -> None:
        """Brings the run's sums up to now, with those of every rank that takes one under this label."""
        self._log_charts(self.measurement.collect())
        self._log_progress(self.coordinator.gather(self.measurement.snapshot(), label=label))

    def preview(self) -> list[Preview]:
        self.measurement.time_marks()
        self._log_charts(self.measurement.collect())
        return self.measurement.preview()

    def refresh(self) -> None:
        """Logs the figures of the calls that have finished."""
        self._log_progress(self.coordinator.gather([each.segment for each in self.preview()]), refresh=True)

    def close(self, idles: Idles, shared: Idles | None = None) -> list[Segment]:
        """Returns this rank's segments."""
        collected, segments = self.measurement.close(idles, shared)
        self._log_charts(collected, closing=True)
        self.run.log_segments(self.coordinator.gather(segments, closing=True), self.measurement.strict_tasks)
        if self.measurement.meters:  # calls that were still running have gone on into a new pair
            self.coordinator.new_pair()
        return segments

    def log_late_ranks(self, wait: bool) -> None:
        """Adds what the other ranks have measured since this one closed its pair."""
        if wait:
            self.coordinator.wait_to_close(patient=True)
            self.coordinator.wait_for_segments(failed=False, idle_s=self.measurement.idle_length_s)
        if segments := self.coordinator.gather([], closing=True):
            self.run.log_charts(self.coordinator.reduce_charts(ChartData(), closing=True))
            self.run.log_segments(segments)
        self.coordinator.close(failed=True, idle_s=0)

    def move_to(self, run: Run) -> None:
        """From a provisional run. What has waited follows at the next collection."""
        provisional, self.run = self.run, run
        if unfinished := provisional.discard_progress():
            run.log_progress(unfinished)

    def _log_charts(self, collected: Collected, closing: bool = False) -> None:
        coordinator = self.coordinator
        data = self.charts.add(collected, self.run.resumed_invocations, coordinator.rank, coordinator.size, closing)
        self._pending.extend(coordinator.reduce_charts(data, closing))
        if not self.run.provisional:
            self.run.log_charts(self._pending, [lane.task for lane in collected.lanes])
            self._pending = ChartData()

    def _log_progress(self, segments: Sequence[Segment], refresh: bool = False) -> None:
        self._progress_s = self._clock.now()
        self.run.log_progress(segments, refresh and not self.run.provisional)
