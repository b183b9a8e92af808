"""Short runs that follow each other share one pair of idles. Each closes at once, and gets its closing idle later."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from energy_tracking.analysis.quality import idle_faults
from energy_tracking.engine.idling import Idles
from energy_tracking.options import IdlePlan
from energy_tracking.processing.pipeline import Pipeline
from energy_tracking.record.segment import Segment
from energy_tracking.recorder.sampler import Sampler
from energy_tracking.runs.run import Run

SHORT_S = 30.0  # beside a longer run, an idle is little to wait for
SHARED_S = 120.0  # for which one idle may serve


class Sweep:
    def __init__(self) -> None:
        self.plan = IdlePlan()
        self._waiting: list[tuple[Run, Segment, Sampler]] = []
        self._last_tasks: set[str] = set()
        self._last_closed_s = 0.0

    @property
    def sensors(self) -> list[Sampler]:
        """Those whose closing idle is owed."""
        return list(dict.fromkeys(sensor for _, _, sensor in self._waiting))

    def can_share(self, pipelines: Sequence[Pipeline], now_s: float) -> bool:
        return all(
            each.coordinator.size == 1 and each.measurement.can_share_idles(now_s - SHORT_S, now_s - SHARED_S)
            for each in pipelines
        )

    def repeats(self, pipelines: Sequence[Pipeline]) -> bool:
        """Whether they do what has just been done, so that more of the kind are likely."""
        return all(
            each.measurement.task_names == self._last_tasks and each.created_s < self._last_closed_s + SHORT_S
            for each in pipelines
        )

    def note(self, pipeline: Pipeline, segments: Sequence[Segment], sensors: Sequence[Sampler], now_s: float) -> None:
        """A pair has closed. `sensors` are those that it left without a closing idle."""
        self._last_tasks, self._last_closed_s = pipeline.measurement.task_names, now_s
        by_uuid = {sensor.device.info.uuid: sensor for sensor in sensors}
        for segment in segments:
            if segment.device and (sensor := by_uuid.get(segment.device.uuid)):
                self._waiting.append((pipeline.run, segment, sensor))
                self.plan, pipeline.run.awaits_idle = pipeline.measurement.plan, True

    def fill_in(self, idles: Idles) -> None:
        waiting, self._waiting = self._waiting, []
        for run, segment, sensor in waiting:
            idle = idles.get(sensor)
            if idle is None or idle.window.start.time_s < (segment.busy_until_s or segment.closed_s):
                self._waiting.append((run, segment, sensor))
            elif segment.idle_before and idle.source == segment.idle_before.source:
                flags = {name: message for name, message in segment.flags.items() if name != "idle_unpaired"}
                flags |= idle_faults(segment.idle_before, idle, segment.pauses)
                run.amend(replace(segment, idle_after=replace(idle, wait=None), flags=flags))

    def give_up(self) -> None:
        self._waiting = []
