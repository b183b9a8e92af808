"""Figures while the job runs. They wait for no idle, and leave every pair open."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from energy_tracking.analysis.recent import Window
from energy_tracking.processing.pipeline import Pipeline
from energy_tracking.record.segment import Segment
from energy_tracking.recorder.gpus import Boards


def windows(boards: Boards, pipelines: Sequence[Pipeline], since_s: float) -> list[tuple[Segment, Window]]:
    """Each board's, with the latest segment that it has given."""
    previews = [preview for pipeline in pipelines for preview in pipeline.preview()]
    found = []
    for key, (recent, segment) in list(boards.recent.items()):
        own = [each for each in previews if each.key == key]
        if latest := own[-1].segment if own else segment:
            unsettled = [(block, each.names) for each in own[-1:] for block in each.blocks]
            unsettled += [(replace(block, curve=None), each.names) for each in own[:-1] for block in each.blocks]
            found.append((latest, recent.window(since_s, unsettled)))
    return found


def as_segment(latest: Segment, window: Window) -> Segment:
    """The window, with that segment's board, idles and doubts."""
    tasks = {
        task: replace(totals, conditions=latest.tasks.get(task, totals).conditions)
        for task, totals in window.tasks.items()
    }
    return replace(
        latest,
        pair_id="window",
        joint_id=None,
        tasks=tasks,
        aliases={},
        checks={},
        attempt=None,
        total_j=window.total_j,
        opened_s=window.start_s,
        busy_until_s=window.end_s if math.isfinite(window.end_s) else None,
        idle_before=latest.idle_before and replace(latest.idle_before, wait=None),
        idle_after=latest.idle_after and replace(latest.idle_after, wait=None),
        usage={task: replace(usage, scatter_j=0.0) for task, usage in (latest.usage or {}).items()},
    )
