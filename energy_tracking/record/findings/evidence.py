"""What segments show of the time in which a GPU did none of its tasks' work."""

from __future__ import annotations

from collections.abc import Container, Sequence
from typing import NamedTuple

from energy_tracking.analysis.data import Z_95
from energy_tracking.record.figures import attribution_error_j
from energy_tracking.record.names import is_checkpoint
from energy_tracking.record.ranks import gpu_of, grouped
from energy_tracking.record.segment import Segment
from energy_tracking.record.totals import covered_s

UTILIZATION_ERROR = 0.05  # of the time, as it is only sampled
# A GPU that draws more than both of these just after a task may still be at work.
MOST_AWAKE = 1.5  # times idle power
MOST_AWAKE_SHARE = 0.25  # of the way from idle power to that of the tasks
LEAST_WORKING = 1.25  # times the power of a wait, which is itself only estimated


class Stall(NamedTuple):
    """The time that one GPU lost to a loader in one segment."""

    segment: Segment
    seen_s: float
    most_s: float  # allowing for the error of utilisation
    most_j: float


class Gaps(NamedTuple):
    """The time between a segment's outermost tasks."""

    energy_j: float
    duration_s: float


def is_held(own: Sequence[Segment]) -> bool:
    """Tell whether the job had memory or a CUDA context on the GPU of those segments."""
    return any(each.peaks.get("own_memory_bytes") or each.clock == "cuda" for each in own)


def each_gpu_once(segments: Sequence[Segment]) -> list[Segment]:
    """Keep one of the segments that the ranks on a GPU measured together, as each saw all of that GPU."""
    alike = grouped(segments, lambda each: (each.joint, gpu_of(each)))
    return [max(own, key=lambda each: each.total_j) for own in alike.values()]


def task_j(segments: Sequence[Segment], task: str) -> float:
    return sum(each.tasks[task].whole_j for each in each_gpu_once(segments) if task in each.tasks)


def stalls(segments: Sequence[Segment], left_out: Container[str]) -> list[Stall]:
    """Find the time that each GPU lost to a loader, in all tasks but those that are `left_out`.

    The host must have waited, and the GPU must have been idle too: a wait behind queued work costs nothing.
    """
    found = []
    for together in grouped(segments, lambda each: each.joint).values():
        if not any(each.loading_s for each in together):
            continue
        # Ranks keep in step, so the one that stalls for longest holds up all.
        seen_s, most_s = max(_own_stall_s(each, left_out) for each in together)
        for segment in each_gpu_once(together):
            # A GPU that was not idle meanwhile spun in a collective, and drew no more than in its work.
            was_idle = _idle_s(segment, left_out) >= seen_s / 2
            power_w = _waiting_w(segment) if was_idle else segment.total_j / (covered_s([segment]) or 1)
            if power_w:
                found.append(Stall(segment, seen_s, most_s, most_s * power_w))
    return found


def waited_j(own: Sequence[Segment], seconds: float) -> float:
    """Give what a GPU drew in up to that much of the time between its tasks."""
    gaps = [_gaps(each) for each in each_gpu_once(own) if _has_all_calls(each)]
    gaps_s = sum(each.duration_s for each in gaps)
    return sum(each.energy_j for each in gaps) * min(1.0, seconds / gaps_s) if min(gaps_s, seconds) > 0 else 0.0


def work_outside_j(segment: Segment) -> float:
    """Give what the GPU drew between the tasks beyond the power of a wait, or 0 if that is not clearly work."""
    waiting_w, gaps = _waiting_w(segment), _gaps(segment)
    idle_s = (1 - segment.readings.get("working_pct", 0) / 100) * covered_s([segment])
    was_seen_working = gaps.duration_s - idle_s > UTILIZATION_ERROR * covered_s([segment])
    if segment.given_idle_w is not None or not was_seen_working:
        # Raised clocks, or an idle power that was given too low, must not pass for work.
        waiting_w = segment.after_work_w and max(segment.after_work_w, waiting_w or 0)
    if not (waiting_w and _has_all_calls(segment)):
        return 0.0
    resting_j = waiting_w * max(0.0, gaps.duration_s)
    doubt_j = Z_95 * attribution_error_j(list(segment.tasks.values()))
    return gaps.energy_j - resting_j if gaps.energy_j - doubt_j > LEAST_WORKING * resting_j else 0.0


def _own_stall_s(segment: Segment, left_out: Container[str]) -> tuple[float, float]:
    """Give the time for which a GPU was seen to wait for its own process's loader, and the most that it may have."""
    loading_s = sum(seconds for task, seconds in segment.loading_s.items() if task not in left_out)
    idle_s = _idle_s(segment, left_out)
    return min(loading_s, idle_s), min(loading_s, idle_s + UTILIZATION_ERROR * covered_s([segment]))


def _idle_s(segment: Segment, left_out: Container[str]) -> float:
    """Give the time for which a GPU was seen to be idle, less what checkpoints and other tasks' loaders explain."""
    if "working_pct" not in segment.readings:
        return 0.0
    idle_s = (1 - segment.readings["working_pct"] / 100) * covered_s([segment])
    saving_s = sum(totals.busy_s for task, totals in segment.tasks.items() if is_checkpoint(task))
    others_s = sum(seconds for task, seconds in segment.loading_s.items() if task in left_out)
    return max(0.0, idle_s - saving_s - others_s)


def _waiting_w(segment: Segment) -> float | None:
    """Give the power of a short wait. The GPU's clocks stay up in one, so it draws what it did just after the work."""
    idles_w = [baseline.power_w for totals in segment.tasks.values() if (baseline := segment.baseline(totals))]
    idle_w, after_w = max(idles_w, default=None), segment.after_work_w
    if idle_w is None or after_w is None:
        return after_w if idle_w is None else idle_w
    working_w = max((each.energy_j / each.measured_s for each in segment.tasks.values() if each.measured_s), default=0)
    most_awake_w = max(MOST_AWAKE * idle_w, idle_w + MOST_AWAKE_SHARE * (working_w - idle_w))
    return after_w if idle_w <= after_w <= most_awake_w else idle_w


def _has_all_calls(segment: Segment) -> bool:
    """Tell whether its tasks hold every call in its total. If not, the missing calls would pass for gaps."""
    return segment.finished and not segment.aliases and not any(each.running_s for each in segment.tasks.values())


def _gaps(segment: Segment) -> Gaps:
    outermost = [(1 - sum(segment.usage_of(task).inside.values()), totals) for task, totals in segment.tasks.items()]
    return Gaps(
        segment.total_j - sum(share * totals.whole_j for share, totals in outermost),
        covered_s([segment]) - sum(share * totals.busy_s for share, totals in outermost),
    )
