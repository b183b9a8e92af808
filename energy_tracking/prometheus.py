"""`EnergyCollector`, for `prometheus_client`."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import TypeAlias

from energy_tracking.analysis.costs import as_totals
from energy_tracking.analysis.flags import spoiling
from energy_tracking.errors import warn_and_continue
from energy_tracking.record.host import headline
from energy_tracking.record.names import shown_name
from energy_tracking.runs import session
from energy_tracking.runs.live import LiveGpu

try:
    from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
    from prometheus_client.registry import Collector
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(f'{error}. Run: pip install "energy-tracking[prometheus]"', name=error.name) from error

__all__ = ["EnergyCollector"]

FAMILIES = {
    "energy_task_joules": ("Energy of the finished calls, idle included.", ["task", "parent", "source"]),
    "energy_task_calls": ("Finished calls.", ["task", "parent"]),
    "energy_task_samples": ("Samples or tokens of the finished calls.", ["task", "parent", "unit"]),
    "energy_board_joules": ("All that the GPU drew while it was measured.", ["uuid", "name", "source"]),
}
DOUBTS = "energy_flag"

_Values: TypeAlias = dict[tuple[str, ...], float]  # by the name of a counter, and its labels


class EnergyCollector(Collector):
    """Counters of this process's joules, calls and samples by task, and of its joules by GPU.

    Register it with `prometheus_client.REGISTRY.register(EnergyCollector())`. See docs/serving.md.
    """

    def __init__(self) -> None:
        self._values: _Values = {}

    def describe(self) -> Iterator[Metric]:
        yield from _counters().values()
        yield _doubts([])

    def collect(self) -> Iterator[Metric]:
        gpus = []
        try:
            gpus = current.live(-math.inf) if (current := session.existing()) else []
            # A later fit may revise the last moments, and a counter must never fall.
            self._values |= {key: max(value, self._values.get(key, 0)) for key, value in _read(gpus).items()}
        except Exception as error:
            warn_and_continue(error, "reading the counters for Prometheus")
        counters = _counters()
        for (name, *labels), value in list(self._values.items()):
            named = {key: label for key, label in zip(FAMILIES[name][1], labels, strict=True) if label}
            counters[name].add_sample(f"{name}_total", named, value)  # a task that is inside no other has no `parent`
        yield from counters.values()
        yield _doubts(gpus)


def _counters() -> dict[str, CounterMetricFamily]:
    return {name: CounterMetricFamily(name, text, labels=labels) for name, (text, labels) in FAMILIES.items()}


def _doubts(gpus: Sequence[LiveGpu]) -> Metric:
    gauge = GaugeMetricFamily(DOUBTS, "1 for each doubt about a GPU's figures.", labels=["uuid", "flag", "spoils"])
    for segment in (gpu.latest for gpu in gpus):
        if segment and segment.device:
            for name in segment.flags:
                gauge.add_metric([segment.device.uuid, name, "true" if spoiling([name]) else "false"], 1)
    return gauge


def _read(gpus: Sequence[LiveGpu]) -> _Values:
    segments = [gpu.latest for gpu in gpus if gpu.latest]
    main = [segment.id for segment in headline(segments)]
    units = {task: unit for segment in segments for task, unit in segment.units.items()}
    tasks = {task for gpu in gpus for task, _ in gpu.sums.by_place}
    values: _Values = defaultdict(float)
    for sums, segment in gpus:
        if segment and segment.device and (total_j := as_totals(sums.whole, segment.reading_w).energy_j):
            values["energy_board_joules", segment.device.uuid, segment.device.name or "", segment.source] = total_j
        for (task, parent), cost in sums.by_place.items():
            place = shown_name(task, tasks), shown_name(parent or "", tasks)
            values[("energy_task_calls", *place)] += float(cost["calls"][0])
            values[("energy_task_samples", *place, units.get(task, "sample"))] += float(cost["samples"][0])
            if segment and segment.id in main and segment.source != "none":
                values[("energy_task_joules", *place, segment.source)] += as_totals(cost, segment.reading_w).energy_j
    return values
