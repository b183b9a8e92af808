"""What a run could save. Each finding has evidence of its cause, and a saving that is the most its remedy could give.

No joule is promised twice. An unused GPU has all its own. On the others, evaluation and checkpoints have their tasks',
a slow loader has its stalls in the remaining tasks, and a slow rank has what is left of the others' waits.
"""

from __future__ import annotations

import statistics
from collections.abc import Container, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from energy_tracking.record.findings import evidence, remedies
from energy_tracking.record.findings.chores import CHECKPOINTS, EVALUATION, chore_shares
from energy_tracking.record.gpus import UNUSED_PCT, gpu_names, unused_gpus
from energy_tracking.record.names import NO_GRADIENTS_SCOPE, shown_name
from energy_tracking.record.ranks import gpu_of, grouped
from energy_tracking.record.resumes import successors
from energy_tracking.record.segment import Segment
from energy_tracking.record.totals import covered_s
from energy_tracking.units import listed

# Shares of the run's energy, from which a finding is listed.
LEAST_SHARE = 0.03
LARGE_CHORES = {EVALUATION: 0.15, CHECKPOINTS: 0.05}
LARGE_OUTSIDE = 0.1

LEAST_WAIT = 0.1  # of the time; a well-fed GPU too shows a little under 100%
BUSY_PCT = 70.0
SLOW_CLOCK = 0.1  # below that of the other GPUs
LOWERED_LIMIT = 0.99  # of the limit that the GPU had at first
MAX_NAMED = 4  # GPUs in one sentence

_Record = Mapping[str, Any]


class Finding(NamedTuple):
    """A waste that a run shows, what ending it could save, and how."""

    kind: str
    evidence: str
    saving_j: float | None
    remedy: str


def findings(record: _Record, segments: Sequence[Segment]) -> list[dict[str, Any]]:
    """List the largest saving first, and those with no figure last. `segments` are behind the record's figures."""
    # On a shared GPU, neither its utilisation nor its power tells of this job.
    if record["spoiled"] or "share_estimated" in record["flags"] or not record["total_j"]:
        return []
    unused = unused_gpus(segments)
    used = [each for each in segments if gpu_of(each) not in unused] or list(segments)
    stored = {task for each in segments for task in each.tasks}
    names = {shown_name(task, stored): task for task in stored}

    chores = list(_chores(record, used, names))
    chore_tasks = {names[name] for each in chores for name in chore_shares(record["tasks"], names, each.kind)}
    found = [*_unused(record, unused), *chores]
    if "tasks_overlap" not in record["flags"]:  # or else the time of no task is its own
        stalls = evidence.stalls(used, chore_tasks)
        found += _waiting(used, stalls, chore_tasks)
        slow_rank = list(_straggler(record, used, stalls))
        found += slow_rank or _outside(record, used)  # a GPU that spins for a slower rank does no work of its own
    savings = [each for each in found if (each.saving_j or 0) >= LEAST_SHARE * record["total_j"]]
    savings.sort(key=lambda each: -(each.saving_j or 0))
    without_figure = [each for each in found if each.saving_j is None]
    return [each._asdict() for each in (*savings, *without_figure, *_power_limit(record, used))]


def _unused(record: _Record, unused: Mapping[str, Sequence[Segment]]) -> Iterator[Finding]:
    """Find the GPUs that did no work. Only one that the job held can be given up, and so promises a saving."""
    total_j = {gpu["uuid"]: gpu["total_j"] or 0 for gpu in record["boards"]}
    held = [uuid for uuid, own in unused.items() if evidence.is_held(own)]
    well_read = [uuid for uuid, own in unused.items() if any("working_pct" in each.readings for each in own)]
    only_measured = [uuid for uuid in well_read if uuid not in held]
    if len(unused) == len(total_j):
        held = []  # there is no other GPU to keep, and the work may have been too light to show
    if held:
        text = f"The job held {_listed(record, held)} without using {'them' if held[1:] else 'it'}."
        yield Finding("unused_boards", text, sum(total_j[uuid] for uuid in held), "Ask for fewer GPUs.")
    if only_measured:
        share = sum(total_j[uuid] for uuid in only_measured) / record["total_j"]
        yield Finding(
            "idle_boards_measured",
            f"{_listed(record, only_measured)} drew {share:.0%} of the total, and "
            f"{'were' if only_measured[1:] else 'was'} never seen over {UNUSED_PCT:g}% busy.",
            None,
            "Name in devices only the GPUs that do the work, which `energy-tracking gpus` shows.",
        )


def _listed(record: _Record, uuids: Sequence[str]) -> str:
    """Name the first few of those GPUs."""
    names = gpu_names(record["hardware"])
    return listed([names[uuid] for uuid in uuids], MAX_NAMED, "more GPUs")


def _chores(record: _Record, used: Sequence[Segment], names: Mapping[str, str]) -> Iterator[Finding]:
    """Find evaluation and checkpoints that take much of the run."""
    tasks = record["tasks"]
    used_gpus = {gpu_of(each) for each in used}
    for kind, large in LARGE_CHORES.items():
        shares, energy_j = chore_shares(tasks, names, kind), 0.0
        for name, share in shares.items():
            own_j = tasks[name]["own_j"] or 0.0
            if any(gpu["uuid"] not in used_gpus for gpu in record["boards"]):
                own_j *= min(1.0, evidence.task_j(used, names[name]) / (tasks[name]["energy_j"] or 1))
            energy_j += share * own_j
        if (part := energy_j / record["total_j"]) >= large:
            if kind == EVALUATION and NO_GRADIENTS_SCOPE in (record["scope"] or ""):
                continue  # it may be work that the training needs
            if kind == EVALUATION:
                yield Finding(kind, f"Evaluation took {part:.0%} of the energy.", energy_j, remedies.evaluation(used))
            else:
                saves = max(tasks[name]["invocations"] for name in shares)
                remedy = remedies.checkpoints(used, saves)
                yield Finding(kind, f"Saving checkpoints took {part:.0%} of the energy.", energy_j, remedy)


def _waiting(
    used: Sequence[Segment], stalls: Sequence[evidence.Stall], chore_tasks: Container[str]
) -> Iterator[Finding]:
    duration_s = sum(covered_s([each.segment]) for each in stalls)
    if duration_s and (share := sum(each.seen_s for each in stalls) / duration_s) >= LEAST_WAIT:
        waits = [(segment, task) for segment in used for task in segment.loading_s if task not in chore_tasks]
        segment, task = max(waits, key=lambda each: each[0].loading_s[each[1]])
        whose = f" of rank {segment.rank}" if any(each.rank for each in used) else ""
        yield Finding(
            "waiting_for_data",
            f"The GPU waited for the DataLoader{whose} in {task!r} for {share:.0%} of the time.",
            sum(each.most_j for each in stalls),
            remedies.loader(segment.loaders.get(task), segment.tracked_by),
        )


def _straggler(record: _Record, used: Sequence[Segment], stalls: Sequence[evidence.Stall]) -> Iterator[Finding]:
    own = grouped(used, gpu_of)
    gpus = [each for each in record["boards"] if each["uuid"] in own]
    slow = [each for each in gpus if "straggler" in each["stands_out"]]
    others = [each for each in gpus if each not in slow]
    if not (slow and others and record["ranks"] > 1):
        return
    clocks_mhz = [each["graphics_clock_mhz"] for each in others if each["graphics_clock_mhz"]]
    gpu = min(slow, key=lambda each: each["graphics_clock_mhz"] or float("inf"))
    is_stalled = any(each.seen_s >= LEAST_WAIT * covered_s([each.segment]) for each in stalls)
    if clocks_mhz and gpu["graphics_clock_mhz"] and not is_stalled:  # a GPU that waits for data slows too
        lag = 1 - gpu["graphics_clock_mhz"] / statistics.median(clocks_mhz)
        if lag >= SLOW_CLOCK:
            # At a higher clock it would draw more, which may outweigh all that the others' waits cost.
            text = f"{_with_rank(record, gpu)} ran at a clock {lag:.0%} below the others'."
            yield Finding("straggler", text, None, "Check its cooling and its power limit.")
            return
    gpu = max(slow, key=lambda each: each["ms_per_task"] or 0)
    saving_j = 0.0
    for other in others:
        if other["ms_per_task"] and gpu["ms_per_task"]:
            ahead_s = (gpu["ms_per_task"] - other["ms_per_task"]) * other["invocations"] / 1000
            ahead_s -= sum(each.most_s for each in stalls if gpu_of(each.segment) == other["uuid"])
            saving_j += evidence.waited_j(own[other["uuid"]], ahead_s)
    if saving_j >= LEAST_SHARE * record["total_j"]:
        longer = gpu["ms_per_task"] / statistics.median(filter(None, (each["ms_per_task"] for each in others))) - 1
        text = f"{_with_rank(record, gpu)} took {longer:.0%} longer than the others, which waited."
        yield Finding("straggler", text, saving_j, "Give the ranks equal work.")


def _with_rank(record: _Record, gpu: Mapping[str, Any]) -> str:
    return f"{_listed(record, [gpu['uuid']])}, of rank {gpu['ranks'][0]},"


def _outside(record: _Record, used: Sequence[Segment]) -> Iterator[Finding]:
    """Find GPU work that is in the total and in no task. It may be needed, so no saving is promised."""
    resumed = successors(used)  # whose lost steps are in no task either
    work_j = sum(evidence.work_outside_j(each) for each in evidence.each_gpu_once(used) if each.joint not in resumed)
    if (share := work_j / record["total_j"]) > LARGE_OUTSIDE:
        yield Finding(
            "work_outside_tasks",
            f"The GPU did about {work_j:,.0f} J of work outside every task, {share:.0%} of the energy, which the "
            "tasks' figures leave out.",
            None,
            remedies.work_outside(used),
        )


def _power_limit(record: _Record, used: Sequence[Segment]) -> Iterator[Finding]:
    well_read = {gpu_of(each) for each in used if "working_pct" in each.readings}
    busy_pct = {gpu["uuid"]: gpu["utilization_pct"] or 0 for gpu in record["boards"] if gpu["uuid"] in well_read}
    busiest = max(busy_pct, key=busy_pct.__getitem__, default=None)
    is_nvidia = all(each["uuid"].startswith("GPU-") and each["power_limit_w"] for each in record["boards"])
    if is_nvidia and busiest and busy_pct[busiest] >= BUSY_PCT and not any(map(_is_limited, used)):
        yield Finding(
            "try_power_limit",
            f"{_listed(record, [busiest])} was {busy_pct[busiest]:.0f}% busy, so a lower power limit may save energy "
            "for little time.",
            None,
            remedies.power_limit(used),
        )


def _is_limited(segment: Segment) -> bool:
    """Tell whether a power limit was asked for, searched for, or seen to be lowered."""
    first_w, during_w = segment.device and segment.device.power_limit_w, segment.readings.get("power_limit_w")
    was_lowered = first_w and during_w and during_w < LOWERED_LIMIT * first_w
    return bool(segment.has_power_limit or segment.tuning or was_lowered)
