"""Each GPU's own figures, and whether it stands out from the job's others."""

from __future__ import annotations

import statistics
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from energy_tracking.devices.base import DeviceInfo
from energy_tracking.record.figures import task_figures
from energy_tracking.record.overlaps import gpu_total_j
from energy_tracking.record.ranks import as_one_job, gpu_of, grouped
from energy_tracking.record.segment import Segment

READINGS = ("temperature_c", "graphics_clock_mhz", "utilization_pct")
ODD_SHARE = 0.1  # beyond the typical GPU's time, clock or energy
HOT_C = 8.0  # above the typical GPU


def gpu_figures(segments: Sequence[Segment], task: str | None) -> list[dict[str, Any]]:
    """`task` is the run's main one, by its stored name."""
    gpus = [_gpu(own, task) for own in grouped((each for each in segments if each.device), gpu_of).values()]
    # Ranks in lockstep take equally long, and only its clock gives the slow one away. But one that waits slows too.
    waiting = _above(gpus, "utilization_pct", ODD_SHARE, sign=-1)
    throttled = _above(gpus, "graphics_clock_mhz", ODD_SHARE, sign=-1) - waiting
    odd = {
        "straggler": _above(gpus, "ms_per_task", ODD_SHARE) | throttled,
        "hot": _above(gpus, "temperature_c", by=HOT_C),
        "hungry": _above(gpus, "unadjusted_mj_per_task", ODD_SHARE),
    }
    return [gpu | {"stands_out": [why for why in odd if gpu["uuid"] in odd[why]]} for gpu in gpus]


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
        **{name: _mean(own, name) for name in READINGS},
        "power_limit_w": limit_in_force_w(own, device),
        "power_capped_pct": None if (capped := _mean(own, "power_throttled")) is None else 100 * capped,
    }


def _mean(own: Sequence[Segment], reading: str) -> float | None:
    read = [(each.readings[reading], each.closed_s - each.opened_s) for each in own if reading in each.readings]
    duration_s = sum(seconds for _, seconds in read)
    return round(sum(value * seconds for value, seconds in read) / duration_s, 6) if duration_s > 0 else None


def _above(gpus: Sequence[dict[str, Any]], figure: str, share: float = 0, by: float = 0, sign: int = 1) -> set[str]:
    values = {gpu["uuid"]: sign * gpu[figure] for gpu in gpus if gpu[figure] is not None}
    if not values:
        return set()
    typical = statistics.median_low(values.values())  # so that one of two can stand out
    return {uuid for uuid, value in values.items() if value > typical + share * abs(typical) + by}
