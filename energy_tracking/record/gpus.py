"""Each GPU's name and own figures, and whether it stands out from the job's others."""

from __future__ import annotations

import statistics
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict
from typing import Any

from energy_tracking.analysis.flags import Flags
from energy_tracking.console import printable
from energy_tracking.devices.base import DeviceInfo, gpu_name
from energy_tracking.record.figures import task_figures
from energy_tracking.record.overlaps import gpu_total_j
from energy_tracking.record.ranks import as_one_job, gpu_of, grouped
from energy_tracking.record.segment import Segment
from energy_tracking.record.totals import covered_s

READINGS = ("temperature_c", "graphics_clock_mhz", "utilization_pct")
ODD_SHARE = 0.1  # beyond the typical GPU's time, clock or energy
HOT_C = 8.0  # above the typical GPU
UNUSED_PCT = 2.0


def gpu_names(hardware: Iterable[Mapping[str, Any]]) -> dict[str, str]:
    """Name each of a record's devices, by its UUID. They come in the order of their hosts and numbers."""
    in_order = sorted(hardware, key=lambda each: (each.get("host") or "", each.get("index") or 0))
    names = {
        each["uuid"]: printable(gpu_name(each["uuid"], each.get("index"), each.get("host"), each.get("kind", "gpu")))
        for each in in_order
    }
    counts = Counter(names.values())  # two containers on one host may each have a GPU 0
    return {uuid: name if counts[name] == 1 else f"{name} ({printable(uuid)})" for uuid, name in names.items()}


def names_of(segments: Iterable[Segment]) -> dict[str, str]:
    """Name the devices of those segments, by their UUIDs."""
    return gpu_names(asdict(each.device) for each in segments if each.device)


def with_gpus_named(flags: Flags, segments: Sequence[Segment]) -> Flags:
    """Begin each flag's message with the GPU that raised it, unless all of them did."""
    names, named = names_of(segments), {}
    for name, message in flags.items():
        raising = [each for each in segments if each.device and name in each.flags]
        speaker = next((each.device for each in raising if each.flags[name] == message), None)
        if speaker and (count := len(set(map(gpu_of, raising)))) < len(names):
            others = f" and {count - 1} more" if count > 1 else ""
            named[name] = f"{names[speaker.uuid]}{others}: {message}"
    return flags | named


def unused_gpus(segments: Sequence[Segment]) -> dict[str, list[Segment]]:
    """Give the segments of each GPU that was never seen at work."""
    gpus = grouped((each for each in segments if each.device and each.device.kind == "gpu"), gpu_of)
    return {str(uuid): own for uuid, own in gpus.items() if all(map(_shows_no_work, own))}


def mean_reading(own: Sequence[Segment], reading: str) -> float | None:
    """Give a reading's mean over the work in those segments."""
    read = [(each.readings[reading], covered_s([each])) for each in own if reading in each.readings]
    duration_s = sum(seconds for _, seconds in read)
    return round(sum(value * seconds for value, seconds in read) / duration_s, 6) if duration_s > 0 else None


def gpu_figures(segments: Sequence[Segment], task: str | None) -> list[dict[str, Any]]:
    """`task` is the run's main one, by its stored name."""
    every = [_gpu(own, task) for own in grouped((each for each in segments if each.device), gpu_of).values()]
    unused = set(unused_gpus(segments))
    if len(unused) == len(every):  # the work may have been too short to show
        unused = set()
    gpus = [gpu for gpu in every if gpu["uuid"] not in unused]  # beside an unused one, any would be hot and hungry
    # Ranks in lockstep take equally long, and only its clock gives the slow one away. But one that waits slows too.
    waiting = _above(gpus, "utilization_pct", ODD_SHARE, sign=-1)
    throttled = _above(gpus, "graphics_clock_mhz", ODD_SHARE, sign=-1) - waiting
    odd = {
        "straggler": _above(gpus, "ms_per_task", ODD_SHARE) | throttled,
        "hot": _above(gpus, "temperature_c", by=HOT_C),
        "hungry": _above(gpus, "unadjusted_mj_per_task", ODD_SHARE),
        "unused": unused,
    }
    return [gpu | {"stands_out": [why for why in odd if gpu["uuid"] in odd[why]]} for gpu in every]


def limit_in_force_w(segments: Sequence[Segment], device: DeviceInfo) -> float | None:
    """Give the power limit that a GPU had for longest in those segments, or else the one with which it was found."""
    seconds: defaultdict[float, float] = defaultdict(float)
    for each in segments:
        if each.device and each.device.uuid == device.uuid and (limit_w := each.readings.get("power_limit_w")):
            seconds[limit_w] += each.closed_s - each.opened_s
    return max(seconds, key=seconds.__getitem__, default=device.power_limit_w)


def _gpu(own: Sequence[Segment], task: str | None) -> dict[str, Any]:
    device = own[-1].device
    assert device is not None
    held = as_one_job(own, task) if task else []
    figures = task_figures(held, task) if task and held else {}
    return {
        "uuid": device.uuid,
        "name": device.name,
        "ranks": sorted({each.rank for each in own}),
        "total_j": gpu_total_j(own) or None,
        **{name: figures.get(name) for name in ("idle_adjusted_mj_per_task", "unadjusted_mj_per_task", "invocations")},
        "ms_per_task": figures.get("cuda_ms_per_task") or figures.get("wall_ms_per_task"),
        **{name: mean_reading(own, name) for name in READINGS},
        "power_limit_w": limit_in_force_w(own, device),
        "power_capped_pct": None if (capped := mean_reading(own, "power_throttled")) is None else 100 * capped,
    }


def _shows_no_work(segment: Segment) -> bool:
    peak_pct = segment.peaks.get("utilization_pct")
    return peak_pct is not None and peak_pct <= UNUSED_PCT


def _above(gpus: Sequence[dict[str, Any]], figure: str, share: float = 0, by: float = 0, sign: int = 1) -> set[str]:
    values = {gpu["uuid"]: sign * gpu[figure] for gpu in gpus if gpu[figure] is not None}
    if not values:
        return set()
    typical = statistics.median_low(values.values())  # so that one of two can stand out
    return {uuid for uuid, value in values.items() if value > typical + share * abs(typical) + by}
