"""The record: a pure merge of a run's segments."""

from __future__ import annotations

import math
from collections.abc import Container, Mapping, Sequence
from dataclasses import asdict, replace
from typing import Any

from energy_tracking.analysis.data import Z_95
from energy_tracking.analysis.flags import Flags, flag, quality_of, spoiling
from energy_tracking.analysis.totals import MAX_MISSED, Totals
from energy_tracking.record.figures import attribution_error_j, task_figures
from energy_tracking.record.findings import LARGE_OUTSIDE, findings
from energy_tracking.record.findings.evidence import work_outside_j
from energy_tracking.record.footprint import footprint
from energy_tracking.record.generation import run_tokens
from energy_tracking.record.gpus import gpu_figures, limit_in_force_w, with_gpus_named
from energy_tracking.record.host import headline, host_sections
from energy_tracking.record.main_task import main_task
from energy_tracking.record.names import CHECKPOINT, shown_name
from energy_tracking.record.overlaps import gpu_drawn_j, gpu_total_j
from energy_tracking.record.peaks import highest
from energy_tracking.record.ranks import as_one_job, gpu_of, grouped, joint_checks, rank_flags
from energy_tracking.record.resumes import counted, successors
from energy_tracking.record.segment import FORMAT_VERSION, Attempt, Segment
from energy_tracking.record.text import record_table
from energy_tracking.record.totals import run_totals, task_totals
from energy_tracking.record.tuning import latest_tuning

SENSOR_GAIN_ERROR_PCT = 5.0  # in no margin: it cancels on one GPU, and not between two
MINOR_SHARE = 0.05  # of the run's energy; a wide margin on a smaller task is no reason to doubt the run
UNRESOLVED_SHARE = 0.25
QUEUED = 3  # times the energy of the calls. More work than that between them is probably their own
CUT_SHORT = ("interrupted", "killed")  # the flags of a job that stopped before its end
SOURCES = ("simulated", "power_samples", "counter")  # a run is named for the coarsest that it has


class Record(dict[str, Any]):
    """A run's figures, hardware, software, hashes and flags. It prints as a short table."""

    def __repr__(self) -> str:
        return record_table(self).text()

    def _repr_html_(self) -> str:
        return record_table(self).html()


def merge(segments: Sequence[Segment]) -> Record:
    resumed, apart = successors(segments), _unaliased(_finished_calls(counted(segments)))
    record = _merged(headline(apart), resumed)
    record |= host_sections(apart, lambda its_own: _merged(its_own, resumed))
    if peaks := highest(segment.peaks for segment in segments):
        record["peaks"] = peaks
    if tokens := run_tokens(segments, headline(apart)):
        record["tokens"] = tokens
    record["tuning"] = latest_tuning(segments, record["flags"])
    record["findings"] = findings(record, headline(apart))
    record["resumes"] = len({(attempt.training_id, attempt.started_unix_s) for attempt in _attempts(segments, resumed)})
    record["stopped_by"] = next((segment.stopped_by for segment in reversed(segments) if segment.attempt), None)
    record["recovered"] = _has_recovered(segments)
    record["repeated"] = bool(segments) and all(segment.trial is not None for segment in segments)
    record["segments"] = [segment.id for segment in segments]
    return record


def _merged(segments: Sequence[Segment], resumed: Container[str]) -> Record:
    by_rank = sorted(segments, key=lambda segment: segment.rank)
    stored = {task: as_one_job(by_rank, task) for task in dict.fromkeys(t for each in by_rank for t in each.tasks)}
    names = {shown_name(task, stored): task for task in stored}
    tasks = {name: _figures(by_rank, stored[task], task) | _checks(by_rank, task) for name, task in names.items()}
    devices = {segment.device.uuid: segment.device for segment in by_rank if segment.device}
    measured = [each for each in segments if each.total_j or any(totals.measured_s for totals in each.tasks.values())]
    total_j = sum(map(gpu_total_j, grouped(measured, gpu_of).values())) if measured else None
    for name, figures in task_totals(by_rank, names, tasks, total_j).items():
        tasks[name] |= figures
    main = main_task(tasks)

    notable = {
        name: figures
        for name, figures in tasks.items()
        if name != CHECKPOINT  # which is brief, and rightly idle
        if name == main or _is_phase(name) or (figures["energy_j"] or 0) >= MINOR_SHARE * (total_j or 0)
    }
    flags = _figure_flags(notable, {name: _blur(stored[names[name]], names[name], tasks[name]) for name in notable})
    if any(totals.share_error_j for each in segments for totals in each.tasks.values()):
        flags.pop("not_above_idle", None)  # it is the share that is in doubt, which has a flag of its own
    for name, task in reversed(names.items()):
        flags |= _coverage_flags(stored[task], task, name)
    flags |= with_gpus_named(rank_flags(by_rank, resumed), by_rank) | _queued_work_flags(measured)
    sources = {segment.source for segment in segments}
    own = [segment for segment in segments if segment.rank == by_rank[0].rank]
    return Record(
        format_version=FORMAT_VERSION,
        source=next((source for source in SOURCES if source in sources), "none"),
        quality=quality_of(flags),
        flags=dict(sorted(flags.items())),
        spoiled=bool(spoiling(flags)),
        task=main,
        tasks=tasks,
        total_j=total_j,
        whole_gpu_j=sum(map(gpu_drawn_j, grouped(measured, gpu_of).values())) if "share_estimated" in flags else None,
        **run_totals(measured, total_j),
        footprint=footprint(total_j, next((each.tariff for each in reversed(own) if each.tariff), None)),
        idle_source=_idle_source(measured),
        context_w=_context_w(measured),
        sensor_gain_error_pct=SENSOR_GAIN_ERROR_PCT if sources & {"counter", "power_samples"} else None,
        scope=" ".join(dict.fromkeys(segment.scope for segment in segments if segment.scope)) or None,
        hardware=[asdict(each) | {"power_limit_w": limit_in_force_w(segments, each)} for each in devices.values()],
        boards=gpu_figures(by_rank, names.get(main or "")),
        ranks=len({segment.rank for segment in segments}),
        **(own[-1].environment if own else {}),
    )


def _finished_calls(segments: Sequence[Segment]) -> list[Segment]:
    """Leave out what unfinished calls have used, so that a task's energy and its counts cover the same calls.

    A task with no finished call has nothing else to show.
    """
    has_calls = {task for each in segments for task, totals in each.tasks.items() if totals.invocations}
    last = {  # a stored call may have gone on in a later segment
        (each.process, gpu_of(each), task): each.id
        for each in sorted(segments, key=lambda each: each.opened_s)
        for task in has_calls & each.tasks.keys()
    }

    def finished(segment: Segment, task: str, totals: Totals) -> Totals:
        if not totals.running_s or last.get((segment.process, gpu_of(segment), task)) != segment.id:
            return totals
        covered, busy_s = totals.measured_s / totals.busy_s, max(0.0, totals.busy_s - totals.running_s)
        energy_j = max(0.0, totals.energy_j - covered * totals.running_j)
        return replace(totals, busy_s=busy_s, measured_s=covered * busy_s, energy_j=energy_j)

    return [
        replace(each, tasks={task: finished(each, task, totals) for task, totals in each.tasks.items()})
        for each in segments
    ]


def _unaliased(segments: Sequence[Segment]) -> list[Segment]:
    """A task's calls on a second set of devices are further invocations, so they become a pair of their own."""
    apart = []
    for segment in segments:
        aliased = {alias: segment.tasks[alias] for alias in segment.aliases if alias in segment.tasks}
        own = {task: totals for task, totals in segment.tasks.items() if task not in aliased}
        apart.append(replace(segment, tasks=own) if aliased else segment)
        apart += [
            replace(
                segment,
                tasks={segment.aliases[alias]: totals},
                pair_id=segment.pair_id + alias,
                joint_id=segment.joint + alias,
                total_j=0.0,
                busy_until_s=None,
                checks={},
                usage=segment.usage and {segment.aliases[alias]: segment.usage_of(alias)},
                flags={},
            )
            for alias, totals in aliased.items()
        ]
    return apart


def _attempts(segments: Sequence[Segment], joints: Container[str]) -> list[Attempt]:
    return [segment.attempt for segment in segments if segment.attempt and segment.joint in joints]


def _figures(segments: Sequence[Segment], joined: Sequence[Segment], task: str) -> dict[str, Any]:
    figures = task_figures(joined, task)
    if not all(segment.finished for segment in joined):  # a figure per step may be levelled, and a sum may not
        as_they_are = task_figures(as_one_job(segments, task, level=False), task)
        figures |= {name: as_they_are[name] for name in ("samples", "energy_j")}
    units = {segment.units[task] for segment in segments if task in segment.units}
    if len(units) > 1:  # tokens and examples have no sum
        figures |= dict.fromkeys(("samples", "idle_adjusted_mj_per_sample"))
    blur = _blur(joined, task, figures)
    return figures | {
        "unit": min(units) if units and figures["samples"] else None,
        "scatter_above_idle_j": _scatter_above_idle_j(segments, task),
        "resolved": None if blur is None else blur <= UNRESOLVED_SHARE,
    }


def _scatter_above_idle_j(segments: Sequence[Segment], task: str) -> float | None:
    """Give the standard deviation of the task's energy above idle if its calls were run again, where that is known."""
    joints = grouped((each for each in segments if task in each.tasks), lambda each: each.joint)
    by_joint = [[each.usage_of(task).scatter_above_idle_j for each in joint] for joint in joints.values()]
    if any(None in on_each_gpu for on_each_gpu in by_joint):
        return None
    # A slow step is slow on all of a job's GPUs at once, so their scatters add.
    return math.hypot(*(sum(filter(None, on_each_gpu)) for on_each_gpu in by_joint))


def _has_recovered(segments: Sequence[Segment]) -> bool:
    """Say whether the run was cut short, and each time went on later with the task that it had spent longest in."""

    def went_on(stopped: Segment) -> bool:
        task = max(stopped.tasks, key=lambda name: stopped.tasks[name].busy_s, default=None)
        later = [each for each in segments if each.unix_s(each.opened_s) > stopped.unix_s(stopped.closed_s)]
        return any(task is None or task in each.tasks for each in later)

    resumed = successors(segments)
    stopped = [each for each in segments if not each.flags.keys().isdisjoint(CUT_SHORT)]
    return bool(stopped) and all(each.joint in resumed or went_on(each) for each in stopped)


def _idle_source(segments: Sequence[Segment]) -> str:
    if any(segment.given_idle_w is not None for segment in segments):
        return "given"
    return "measured" if any(segment.paired for segment in segments) else "none"


def _context_w(segments: Sequence[Segment]) -> float | None:
    """Summed over the GPUs that were seen both with the job's context and without."""
    by_gpu = {gpu_of(each): power_w for each in segments if (power_w := each.idles.context_w) is not None}
    return sum(by_gpu.values()) if by_gpu else None


def _checks(segments: Sequence[Segment], task: str) -> dict[str, Any]:
    checks = joint_checks(segments, task)
    compared = [check for check in checks if check.state_must_repeat and check.state_before and check.state_after]
    return {
        "state_before": next((check.state_before for check in checks if check.state_before), None),
        "state_after": next((check.state_after for check in reversed(checks) if check.state_after), None),
        "state_unchanged": all(check.state_before == check.state_after for check in compared) if compared else None,
        "predictions": next((check.predictions for check in reversed(checks) if check.predictions), None),
    }


def _coverage_flags(segments: Sequence[Segment], task: str, name: str) -> Flags:
    totals = [segment.tasks[task] for segment in segments if segment.source != "none"]
    busy_s, measured_s = sum(each.busy_s for each in totals), sum(each.measured_s for each in totals)
    return (
        flag("partly_measured", task=name, share=measured_s / busy_s) if measured_s < (1 - MAX_MISSED) * busy_s else {}
    )


def _queued_work_flags(segments: Sequence[Segment]) -> Flags:
    """Doubt calls whose clock cannot see all that they may have queued, if much of the GPU's work came between them."""
    unawaited = [each for each in segments if each.may_queue_work and "share_estimated" not in each.flags]
    blind = [each for each in unawaited if each.clock == "host" or each.has_side_streams]
    inside_j = sum(totals.energy_j for each in blind for totals in each.tasks.values())
    outside_j = sum(map(work_outside_j, blind))
    # A job with side streams most often joins them, and has only left some of its work untracked.
    if outside_j > QUEUED * inside_j and all(each.clock == "host" for each in blind):
        return flag("work_not_awaited", outside_j=outside_j, inside_j=inside_j)
    is_large = outside_j > LARGE_OUTSIDE * sum(each.total_j for each in blind)
    return flag("maybe_queued", outside_j=outside_j) if outside_j and is_large else {}


def _blur(segments: Sequence[Segment], task: str, figures: Mapping[str, Any]) -> float | None:
    """How much of the task's energy may be that of the work around it."""
    sharing_j = Z_95 * attribution_error_j([segment.tasks[task] for segment in segments])
    return sharing_j / figures["energy_j"] if figures["energy_j"] else None


def _is_phase(name: str) -> bool:
    return name.startswith("train.")


def _figure_flags(tasks: Mapping[str, Mapping[str, Any]], blurs: Mapping[str, float | None]) -> Flags:
    flags: Flags = {}
    if unresolved := [name for name, figures in tasks.items() if figures["resolved"] is False]:
        first, *others = unresolved
        nor = f" Nor can it tell {', '.join(map(repr, others))}." if others else ""
        flags = flag("tasks_unresolved", task=first, share=blurs[first], others=nor)
    for name, figures in reversed(list(tasks.items())):
        energy_mj, margin_mj = figures["idle_adjusted_mj_per_task"], figures["margin_mj_per_task"]
        # A phase that waits for data is rightly idle.
        if energy_mj is not None and energy_mj <= margin_mj and name not in unresolved and not _is_phase(name):
            flags |= flag("not_above_idle", task=name, energy_mj=energy_mj, margin_mj=margin_mj)
    return flags
