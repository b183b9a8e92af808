"""What a run could save. Each saving is the most that the change could give, estimated from the run's own figures."""

from __future__ import annotations

import statistics
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from energy_tracking.record.names import CHECKPOINT
from energy_tracking.record.ranks import gpu_of, grouped
from energy_tracking.record.segment import Segment
from energy_tracking.record.totals import covered_s

LEAST_SHARE = 0.03  # of the run's energy
LARGE_EVALUATION, LARGE_CHECKPOINTS = 0.15, 0.05
MIN_STEPS = 10
LEAST_WAIT = 0.1  # of the time; a well-fed GPU too shows a little under 100%
UNUSED_PCT, BUSY_PCT = 2.0, 70.0
EVALUATION = ("valid", "eval", "sanity_check")

_Record = Mapping[str, Any]


class Finding(NamedTuple):
    """A waste that a run shows, what ending it could save, and how."""

    kind: str
    evidence: str
    saving_j: float | None
    remedy: str


def findings(record: _Record, segments: Sequence[Segment]) -> list[dict[str, Any]]:
    """The largest first. `segments` are those behind the record's own figures."""
    if record["spoiled"] or not record["total_j"]:
        return []
    gpus = grouped((each for each in segments if each.device and each.device.kind == "gpu"), gpu_of)
    unused = {uuid: own for uuid, own in gpus.items() if _is_unused(own)}
    used = [own for uuid, own in gpus.items() if uuid not in unused]
    found = [*_waiting(record, used), *_chores(record), *_unused(record, unused if used else {}), *_straggler(record)]
    found = sorted(
        (each for each in found if (each.saving_j or 0) >= LEAST_SHARE * record["total_j"]),
        key=lambda each: -(each.saving_j or 0),
    )
    return [each._asdict() for each in (*found, *_power_limit(record, used))]


def _waiting(record: _Record, gpus: Sequence[Sequence[Segment]]) -> Iterator[Finding]:
    tasks = record["tasks"]
    if (
        max((figures["invocations"] for figures in tasks.values()), default=0) < MIN_STEPS
        or "tasks_overlap" in record["flags"]
    ):
        return
    saving_s = tasks.get(CHECKPOINT, {}).get("busy_s", 0.0)  # which has a finding of its own
    saving_j, shares = 0.0, []
    for own in gpus:
        duration_s, working_pct, waiting_w = covered_s(own), _mean(own, "working_pct"), _waiting_w(own)
        if working_pct is not None and waiting_w and duration_s:
            idle_s = max(0.0, (1 - working_pct / 100) * duration_s - saving_s)
            # Utilisation is only sampled. A gap between tasks that drew no more than a wait is known exactly.
            gaps_j, gaps_s = _gaps(own)
            idle_s = max(idle_s, gaps_s) if gaps_j < 1.1 * waiting_w * gaps_s else idle_s
            saving_j += idle_s * waiting_w
            shares.append(idle_s / duration_s)
    if shares and (share := statistics.fmean(shares)) >= LEAST_WAIT:
        yield Finding(
            "waiting_for_data",
            f"The GPU stood idle for {share:.0%} of the time, between or inside steps.",
            saving_j,
            "Give the DataLoader more workers and pin_memory=True, or prepare the data beforehand.",
        )


def _chores(record: _Record) -> Iterator[Finding]:
    own_j = {name: figures.get("own_j") or 0.0 for name, figures in record["tasks"].items()}
    evaluating = [name for name in own_j if name.lower().startswith(EVALUATION)]
    evaluation_j = 0.0
    for figures in (record["tasks"][name] for name in evaluating):
        counted_already = sum(part for outer, part in figures["inside"].items() if outer in evaluating)
        evaluation_j += (1 - counted_already) * (figures["energy_j"] or 0)
    if (
        len(evaluating) < len(own_j)
        and (share := evaluation_j / record["total_j"]) >= LARGE_EVALUATION
        and share < 0.98
    ):
        yield Finding(
            "evaluation",
            f"Evaluation took {share:.0%} of the energy.",
            evaluation_j,
            "Evaluate less often, or on a subset.",
        )
    if (share := own_j.get(CHECKPOINT, 0) / record["total_j"]) >= LARGE_CHECKPOINTS:
        remedy = "Save less often, to a faster disk, or in the background."
        yield Finding("checkpoints", f"Saving checkpoints took {share:.0%} of the energy.", own_j[CHECKPOINT], remedy)


def _unused(record: _Record, unused: Mapping[Any, Sequence[Segment]]) -> Iterator[Finding]:
    held = {
        uuid
        for uuid, own in unused.items()
        if any(each.peaks.get("own_memory_bytes") or each.clock == "cuda" for each in own)
    }
    if held:
        yield Finding(
            "unused_boards",
            f"The job held {len(held)} of its {len(record['boards'])} GPUs without using them.",
            sum(gpu["total_j"] or 0 for gpu in record["boards"] if gpu["uuid"] in held),
            "Ask for fewer GPUs, or spread the work over all of them.",
        )


def _straggler(record: _Record) -> Iterator[Finding]:
    gpus = record["boards"]
    slow, others = ([each for each in gpus if ("straggler" in each["stands_out"]) == which] for which in (True, False))
    lags = []
    for key, sign in (("ms_per_task", 1), ("graphics_clock_mhz", -1)) if slow and others else ():
        if usual := [each[key] for each in others if each[key]]:
            lags += [(1 - (statistics.median(usual) / each[key]) ** sign, each) for each in slow if each[key]]
    if lags:
        lag, gpu = max(lags, key=lambda each: each[0])
        yield Finding(
            "straggler",
            f"{gpu['uuid']}, of rank {gpu['ranks'][0]}, was {lag:.0%} slower than the others, which waited.",
            lag * sum(each["total_j"] or 0 for each in others),
            "Check its cooling and power limit, and that the ranks get equal work.",
        )


def _power_limit(record: _Record, gpus: Sequence[Sequence[Segment]]) -> Iterator[Finding]:
    busy_pct = [_mean(own, "working_pct") or 0 for own in gpus]
    is_nvidia = all(each["uuid"].startswith("GPU-") and each["power_limit_w"] for each in record["boards"])
    if is_nvidia and not record["tuning"] and max(busy_pct, default=0) >= BUSY_PCT:
        yield Finding(
            "try_power_limit",
            f"The GPU was {max(busy_pct):.0f}% busy, so a lower power limit may save energy for little time.",
            None,
            'Pass power_limit="auto" to EnergyCallback, or power_limits="auto" to tune.',
        )


def _is_unused(own: Sequence[Segment]) -> bool:
    peaks = [each.peaks.get("utilization_pct") for each in own]
    return all(peak is not None and peak <= UNUSED_PCT for peak in peaks)


def _mean(own: Sequence[Segment], reading: str) -> float | None:
    read = [(each.readings[reading], covered_s([each])) for each in own if reading in each.readings]
    duration_s = sum(seconds for _, seconds in read)
    return sum(value * seconds for value, seconds in read) / duration_s if duration_s else None


def _waiting_w(own: Sequence[Segment]) -> float | None:
    """In a short wait a GPU's clocks stay up, so it draws what it did just after the work."""
    last = own[-1]
    idle = next(filter(None, map(last.baseline, last.tasks.values())), None)
    if idle is None or last.after_work_w is None:
        return idle.power_w if idle else last.after_work_w
    return last.after_work_w if idle.power_w <= last.after_work_w <= 1.5 * idle.power_w else idle.power_w


def _gaps(own: Sequence[Segment]) -> tuple[float, float]:
    """The joules and seconds between the outermost tasks."""
    outermost = [
        (1 - sum(each.usage_of(task).inside.values()), totals) for each in own for task, totals in each.tasks.items()
    ]
    gaps_j = sum(each.total_j for each in own) - sum(share * totals.energy_j for share, totals in outermost)
    return gaps_j, sum(covered_s([each]) for each in own) - sum(share * totals.busy_s for share, totals in outermost)
