"""Audits one of our runs: its record from its segments, and its segments from their traces."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from energy_tracking.analysis import quality
from energy_tracking.analysis.data import between
from energy_tracking.analysis.fitter import SensorModel
from energy_tracking.analysis.idle import Idle, measure_idle
from energy_tracking.analysis.readout import COUNTER, POWER_SAMPLES
from energy_tracking.analysis.replay import replay
from energy_tracking.errors import InputError
from energy_tracking.export.stored import StoredRun
from energy_tracking.record.folder import Trace, read_segments, read_trace
from energy_tracking.record.host import headline
from energy_tracking.record.merge import merge
from energy_tracking.record.segment import Segment
from energy_tracking.tools.audit.findings import Findings, Row

ADJUSTED, UNADJUSTED, MARGIN = "idle_adjusted_mj_per_task", "unadjusted_mj_per_task", "margin_mj_per_task"
SUMS = (ADJUSTED, UNADJUSTED, "idle_adjusted_mj_per_sample", "paired_idle_w", "energy_j")
COUNTS = ("invocations", "samples", "cuda_ms_per_task", "wall_ms_per_task")
REFIT = 0.005  # of a figure with no margin: how far another release's fit may move it
UPDATE_SLACK_S = 0.005  # an idle's ends are updates, which a new fit moves a little


def audit_run(run: StoredRun) -> Findings:
    record, folder = run.record, run.folder()
    findings = Findings(run.name, "own sums", record["source"] == "simulated", flags=dict(record["flags"]))
    if folder is None:
        _check_own_sums(findings, record)
        return findings

    segments = [segment for segment in read_segments(folder) if segment.id in record["segments"]]
    if lost := set(record["segments"]) - {segment.id for segment in segments}:
        raise InputError(f"{run.name} lacks energy/segments/{min(lost)}.json, which its record names. Fetch it again.")
    _compare(findings, "", record, merged := merge(segments), refitted=False)

    replayed = [_replayed(segment, read_trace(folder, segment.id)) for segment in segments]
    again = merge([new or old for new, old in zip(replayed, segments, strict=True)])
    traced = sum(segment is not None for segment in replayed)
    findings.recomputed_from = f"segments, {traced} of {len(segments)} with a whole trace"
    if traced:
        _compare(findings, "by the trace, ", merged, again, refitted=True)
    findings.flags = again["flags"] | findings.flags
    findings.trials = _trials([new or old for new, old in zip(replayed, segments, strict=True)]) or _rows(again, None)
    return findings


def _replayed(segment: Segment, trace: Trace | None) -> Segment | None:
    """None where the trace does not hold all that the segment was made from."""
    if trace is None or trace.thinned or not (segment.finished and segment.is_replayable):
        return None
    if segment.device is None or segment.source == "none":
        return None
    source = POWER_SAMPLES if segment.source == POWER_SAMPLES else COUNTER
    idle = segment.idle_before or segment.idle_after
    sensor = SensorModel(source, segment.device.power_window_s, segment.opening_idle_w or math.inf)
    # A segment whose idles have no temperature was made without the conditions, and is audited likewise.
    telemetry = trace.telemetry if idle and idle.temperature_c is not None else trace.telemetry[:0]
    sums = replay(trace.readings, trace.spans, telemetry, segment.opened_s, segment.closed_s, sensor)
    watch, read = quality.Watch(segment.opened_s, source), between(trace.telemetry, -math.inf, segment.closed_s)
    watch.add(
        between(trace.readings, -math.inf, segment.closed_s), quality.once_a_second(read, -math.inf, segment.opened_s)
    )
    before, after = (_measured_again(idle, trace) for idle in (segment.idle_before, segment.idle_after))
    idle_flags = quality.idle_faults(before, after, segment.pauses) if before or after else {}
    if not (segment.idle_after or "idle_unpaired" in segment.flags):  # it was not meant to have one
        idle_flags.pop("idle_unpaired", None)
    total = sums.total()
    return replace(
        segment,
        idle_before=before,
        idle_after=after,
        total_j=total.energy_j - segment.reading_w * total.read_s if total else 0.0,
        tasks={trace.tasks[task]: totals for task, totals in sums.totals(segment.reading_w).items()},
        flags=sums.flags | watch.flags | idle_flags | segment.flags,
    )


def _measured_again(idle: Idle | None, trace: Trace) -> Idle | None:
    if idle is None:
        return None
    start_s, end_s = idle.window.start.time_s - UPDATE_SLACK_S, idle.window.end.time_s + UPDATE_SLACK_S
    return measure_idle(trace.readings, trace.telemetry, start_s, end_s, idle.settle_s, idle.source) or idle


def _compare(
    findings: Findings, place: str, stated: Mapping[str, Any], again: Mapping[str, Any], refitted: bool
) -> None:
    """A new fit agrees if it is within the margin. Sums must agree to the last digits."""
    findings.check(f"{place}total_j", stated["total_j"], again["total_j"], refitted * REFIT * (again["total_j"] or 0))
    for task in stated["tasks"] | again["tasks"]:
        old, new = (record["tasks"].get(task, {}) for record in (stated, again))
        for name in (*COUNTS, *((ADJUSTED, UNADJUSTED) if refitted else SUMS)):
            slack_mj = max(old.get(MARGIN) or 0, REFIT * abs(new.get(UNADJUSTED) or 0) * (not old.get(MARGIN)))
            findings.check(
                f"{place}{task}'s {name}", old.get(name), new.get(name), refitted * (name in SUMS) * slack_mj
            )


def _check_own_sums(findings: Findings, record: Mapping[str, Any]) -> None:
    """A record on its own has no raw data, but its figures must follow from its joules, seconds and counts."""
    tasks = {}
    for task, stated in record["tasks"].items():
        again = tasks[task] = dict(stated)
        if (invocations := stated["invocations"]) and stated["energy_j"] is not None:
            again[UNADJUSTED] = 1000 * stated["energy_j"] / invocations
            busy_s = stated.get("busy_s")  # which older records lack
            busy_ms = 1000 * busy_s / invocations if isinstance(busy_s, float) else None
            busy_ms = busy_ms or stated["cuda_ms_per_task"] or stated["wall_ms_per_task"]
            if (idle_w := stated.get("idle_w", stated["paired_idle_w"])) is not None and busy_ms is not None:
                again[ADJUSTED] = again[UNADJUSTED] - idle_w * busy_ms
        for name in (ADJUSTED, UNADJUSTED):
            findings.check(f"{task}'s {name}", stated[name], again[name], stated[MARGIN] or 0)
    findings.trials = _rows({"tasks": tasks}, None)


def _trials(segments: Sequence[Segment]) -> list[Row]:
    """Empty unless every segment is of a trial."""
    pairs: dict[str, list[Segment]] = {}
    for segment in headline(segments):
        pairs.setdefault(segment.pair_id, []).append(segment)
    if any(segment.trial is None for segment in segments):
        return []
    return [row for pair in pairs.values() for row in _rows(merge(pair), pair[0].trial)]


def _rows(record: Mapping[str, Any], trial: int | None) -> list[Row]:
    return [Row(trial, task, *(figures[name] for name in Row._fields[2:])) for task, figures in record["tasks"].items()]
