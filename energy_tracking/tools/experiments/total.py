"""What an experiment used. It is summed from segments, as nested and resumed runs hold some of the same joules."""

from __future__ import annotations

import contextlib
from collections import Counter
from typing import TYPE_CHECKING, Any

from energy_tracking.analysis.flags import spoiling
from energy_tracking.errors import InputError
from energy_tracking.export.stored import Store
from energy_tracking.options import Tariff
from energy_tracking.record.folder import SEGMENTS, UNFINISHED, read_segments
from energy_tracking.record.footprint import footprint
from energy_tracking.record.host import headline
from energy_tracking.record.overlaps import estimated_overlaps, gpu_total_j
from energy_tracking.record.ranks import gpu_of, grouped
from energy_tracking.record.segment import Segment, latest
from energy_tracking.record.totals import covered_s, run_totals
from energy_tracking.record.upgrade import current_flags

if TYPE_CHECKING:
    from mlflow.entities import Run

TOTAL = "energy/total_j"


def total(store: Store, experiment: str, tariff: Tariff) -> dict[str, Any]:
    runs = store.runs_of(experiment)
    if not (with_figures := [run for run in runs if TOTAL in run.data.metrics]):
        raise InputError(f"No run of {experiment!r} has an energy total. Its runs had no sensor, or have just begun.")
    counted = [run for run in with_figures if not _is_simulated(run)] or with_figures
    segments = [_segments(store, run) for run in counted]
    unread = [run for run, its_own in zip(counted, segments, strict=True) if not its_own]
    distinct = latest(each for its_own in segments for each in its_own)
    by_device = grouped(distinct, gpu_of).values()
    gpus = [(own[0].device.name, own) for own in by_device if own[0].device and own[0].device.kind == "gpu"]
    total_j = sum(map(gpu_total_j, by_device)) + sum(run.data.metrics[TOTAL] for run in unread)
    estimated = {segment_id for own in by_device for segment_id in estimated_overlaps(own)}
    simulated = _is_simulated(counted[0])
    return {
        "experiment": experiment,
        "simulated": simulated,
        "runs": len(counted),
        "total_j": total_j,
        "total_margin_j": None if unread else run_totals(distinct, total_j)["total_margin_j"],
        "gpu_hours": sum(covered_s(own) for _, own in gpus) / 3600 if gpus else None,
        **(footprint(total_j, tariff) or {}),
        "hardware": dict(Counter(name or "GPU" for name, _ in gpus)),
        "runs_without_figures": [run.info.run_name for run in runs if TOTAL not in run.data.metrics],
        "runs_simulated": [run.info.run_name for run in with_figures if _is_simulated(run) and not simulated],
        "runs_without_segments": [run.info.run_name for run in unread],
        "runs_with_estimated_overlap": [
            run.info.run_name
            for run, its_own in zip(counted, segments, strict=True)
            if any(each.id in estimated for each in its_own)
        ],
        "runs_spoiled": [run.info.run_name for run in counted if _is_spoiled(run)],
    }


def _segments(store: Store, run: Run) -> list[Segment]:
    with contextlib.suppress(InputError), store.artifacts(run, SEGMENTS, UNFINISHED) as folder:
        return [each.brief() for each in headline(read_segments(folder)) if each.total_j]
    return []


def _is_simulated(run: Run) -> bool:
    return bool(run.data.tags.get("energy.source") == "simulated")


def _is_spoiled(run: Run) -> bool:
    return bool(spoiling(current_flags(set(run.data.tags.get("energy.quality", "ok").split(",")) - {"ok"})))
