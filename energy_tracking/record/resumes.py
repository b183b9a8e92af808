"""Which steps count after a resume, and what a checkpoint holds so that they can be told from those that were lost."""

from __future__ import annotations

import json
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace

from energy_tracking.analysis.totals import Totals
from energy_tracking.errors import InputError
from energy_tracking.record.names import CHECKPOINT
from energy_tracking.record.reading import parsed
from energy_tracking.record.segment import (
    FORMAT_VERSION,
    Attempt,
    Segment,
    check_version,
    segments_from_json,
    segments_to_json,
)

MAX_CAUGHT_UP_S = 1.0
CAUGHT_UP_ERROR = 0.25  # of the energy that is added
_OF_FIT = ("train", "validation", CHECKPOINT)


@dataclass(frozen=True)
class Saved:
    """A run so far."""

    training_id: str | None
    run_id: str | None
    segments: list[Segment]

    @classmethod
    def from_text(cls, text: object, origin: str) -> Saved:
        try:
            document = json.loads(text)  # type: ignore[arg-type]
            version = document["format_version"]
        except (ValueError, TypeError, KeyError) as error:
            raise InputError(f"{origin} is not as energy-tracking wrote it ({error}).") from error
        check_version(version, origin)
        return replace(parsed(cls, document, origin), segments=segments_from_json(document["segments"], origin))

    def to_text(self) -> str:
        """Text, as a checkpoint must load with weights_only=True, and without this package."""
        segments = segments_to_json(self.segments)
        return json.dumps({"format_version": FORMAT_VERSION, **vars(self), "segments": segments})

    def brief(self) -> Saved:
        return replace(self, segments=[segment.brief() for segment in self.segments])

    def next_attempt(self, training_id: str) -> Attempt:
        """The one that resumes from here. `training_id` serves if no fit had begun."""
        training_id = self.training_id or training_id
        kept = {segment.id: segment.tasks for segment in of_training(counted(self.segments), training_id)}
        return Attempt(training_id, time.time(), kept, self.run_id)


def caught_up(segment: Segment) -> Segment:
    """Extend sums that were taken in mid-run from the sensor's last update to now, at each task's mean power."""
    tasks, missed_j = dict(segment.tasks), 0.0
    for name, totals in segment.tasks.items():
        if totals.measured_s and 0 < (missed_s := totals.busy_s - totals.measured_s) < MAX_CAUGHT_UP_S:
            more_j = totals.energy_j * missed_s / totals.measured_s
            energy_j, bias_j = totals.energy_j + more_j, totals.bias_j + CAUGHT_UP_ERROR * more_j
            tasks[name] = replace(totals, measured_s=totals.busy_s, energy_j=energy_j, bias_j=bias_j)
            missed_j = max(missed_j, more_j)  # tasks may be nested
    return replace(segment, tasks=tasks, total_j=segment.total_j + missed_j)


def of_training(segments: Sequence[Segment], training_id: str) -> list[Segment]:
    joints = {each.joint for each in segments if each.attempt and each.attempt.training_id == training_id}
    return [segment for segment in segments if segment.joint in joints]


def successors(segments: Sequence[Segment]) -> dict[str, Attempt]:
    """For each pair of an attempt that was resumed, by its `joint`, the last attempt at that training."""
    attempts = {segment.joint: segment.attempt for segment in segments if segment.attempt}
    last = {each.training_id: each for each in sorted(attempts.values(), key=lambda each: each.started_unix_s)}
    return {
        joint: last[attempt.training_id]
        for joint, attempt in attempts.items()
        if attempt.started_unix_s < last[attempt.training_id].started_unix_s
    }


def counted(segments: Sequence[Segment]) -> list[Segment]:
    """Without the steps that were lost and redone. Their energy stays in each segment's total."""
    resumed = successors(segments)
    return [
        replace(each, tasks=_kept(each.tasks, resumed[each.joint].kept.get(each.id, {})))
        if each.joint in resumed
        else each
        for each in segments
    ]


def _kept(at_end: dict[str, Totals], at_checkpoint: dict[str, Totals]) -> dict[str, Totals]:
    # A function around the whole fit ends after every checkpoint, and is not redone step by step.
    tasks = {name: totals for name, totals in at_end.items() if name.partition(".")[0] not in _OF_FIT}
    for name, saved in at_checkpoint.items():
        if saved.invocations:
            whole = name in at_end and at_end[name].invocations == saved.invocations
            tasks[name] = at_end[name] if whole else saved
    return tasks
