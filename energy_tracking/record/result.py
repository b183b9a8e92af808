"""What `measure` returns: segments in the layout of the paired-idle protocol, whose formulas hold on it."""

from __future__ import annotations

import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from energy_tracking.analysis.data import CounterValue, Window
from energy_tracking.analysis.idle import Idle
from energy_tracking.record.figures import task_figures
from energy_tracking.record.host import HOST_KINDS, headline
from energy_tracking.record.merge import merge
from energy_tracking.record.segment import FORMAT_VERSION, Segment
from energy_tracking.record.text import result_table

FIGURES = ("idle_adjusted_mj_per_task", "unadjusted_mj_per_task", "cuda_ms_per_task", "wall_ms_per_task")
READINGS = ("temperature_c", "power_w", "graphics_clock_mhz", "memory_clock_mhz")
SOFTWARE = ("python", "torch", "numpy", "cuda", "nvidia_ml_py")


class Result(dict[str, Any]):
    """The trials and their summary. It prints as a short table."""

    def __repr__(self) -> str:
        return result_table(self).text()

    def _repr_html_(self) -> str:
        return result_table(self).html()


@dataclass(frozen=True)
class Trial:
    """One trial of `measure`, with the telemetry on either side of it."""

    segments: Sequence[Segment]  # one a device
    telemetry_before: Mapping[str, float | None]
    telemetry_after: Mapping[str, float | None]


def build_result(task: str, trials: Sequence[Trial], cuda_pci_address: str | None, **rest: Any) -> Result:
    segments = [segment for trial in trials for segment in trial.segments]
    record, rows = merge(segments), [_trial(task, number, trial) for number, trial in enumerate(trials)]
    summary = {figure: _summary([row[figure] for row in rows]) for figure in FIGURES}
    summary["idle_adjusted_mj_per_task"]["margin"] = task_figures(segments, task)["margin_mj_per_task"]
    gpu = record["hardware"][0] if record["hardware"] else {}
    return Result(
        format_version=FORMAT_VERSION,
        **{key: record[key] for key in ("source", "quality", "flags", "idle_source", *HOST_KINDS) if key in record},
        footprint=record.get("footprint"),
        unit=next((figures["unit"] for figures in record["tasks"].values()), None),
        trials=rows,
        summary=summary,
        hardware={
            "gpu": gpu.get("name"),
            "uuid": gpu.get("uuid"),
            "index": gpu.get("index"),
            "host": gpu.get("host"),
            "total_memory_bytes": gpu.get("memory_bytes"),
            "power_limit_w": gpu.get("power_limit_w"),
            "driver": gpu.get("driver"),
            "cuda_pci_bus_id": cuda_pci_address,
            "nvml_pci_bus_id": gpu.get("pci_address"),
            "nvml_handle_selected_by_cuda_pci_bus_id": bool(cuda_pci_address and gpu),
            "gpu_count": len(record["hardware"]),
            "kind": gpu.get("kind", "gpu"),
        },
        software={name: record["software"][name] for name in SOFTWARE},
        **rest,
    )


def plain(value: Any) -> Any:
    """A copy of a user's metadata that `json.dumps` takes."""
    if isinstance(value, np.generic):
        return plain(value.item())
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, Mapping):
        return {key if isinstance(key, str | int) else str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    return plain(value.tolist()) if hasattr(value, "tolist") else str(value)


def _trial(task: str, number: int, trial: Trial) -> dict[str, Any]:
    segments = headline(trial.segments)
    figures, totals = task_figures(segments, task), [segment.tasks[task] for segment in segments]
    active = _window(
        [Window.starting(t.first, t.measured_s, t.energy_j) if t.first else None for t in totals], totals[0].busy_s
    )
    return {
        "trial": number,
        "invocations": figures["invocations"],
        "samples": figures["samples"],
        "idle_before": _idle([segment.idle_before for segment in segments]),
        "active": active,
        "idle_after": _idle([segment.idle_after for segment in segments]),
        "telemetry_before": {name: trial.telemetry_before.get(name) for name in READINGS},
        "telemetry_after": {name: trial.telemetry_after.get(name) for name in READINGS},
        "paired_idle_w": figures["paired_idle_w"],
        **{figure: figures[figure] for figure in FIGURES},
        # The protocol's wall time is its active window's. The GPU is idle at both edges, so that is host time too.
        "wall_ms_per_task": 1000 * totals[0].busy_s / totals[0].invocations,
    }


def _idle(idles: Sequence[Idle | None]) -> dict[str, Any] | None:
    if idles[0] is None:
        return None
    window = _window([idle.window if idle else None for idle in idles], idles[0].window.duration_s)
    return window and window | {"settle_seconds": idles[0].settle_s}


def _window(windows: Sequence[Window | None], duration_s: float) -> dict[str, Any] | None:
    """The devices' windows as one, at their summed power."""
    known = [window for window in windows if window]
    if len(known) < len(windows):
        return None
    start = CounterValue(known[0].start.time_s, sum(window.start.energy_mj for window in known))
    power_w = sum(window.average_power_w for window in known)
    end = Window.starting(start, duration_s, power_w * duration_s).end
    return {
        "start": _reading(start),
        "end": _reading(end),
        "duration_s": duration_s,
        "energy_j": power_w * duration_s,
        "average_power_w": power_w,
    }


def _reading(reading: CounterValue) -> dict[str, Any]:
    # No read lies behind an inferred reading, so it has no latency. The reads are in the trace.
    return {"energy_mj": reading.energy_mj, "time_s": reading.time_s, "query_latency_s": None, "inferred": True}


def _summary(values: list[float | None]) -> dict[str, Any]:
    known = [value for value in values if value is not None]
    return {
        "mean": statistics.mean(known) if known else None,
        "sample_sd": statistics.stdev(known) if len(known) > 1 else None,
        "values": values,
    }
