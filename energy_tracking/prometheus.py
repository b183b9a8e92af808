"""`EnergyCollector`, for `prometheus_client`."""

from __future__ import annotations

import math
from collections.abc import Iterator

from energy_tracking.errors import absorb
from energy_tracking.record.host import headline
from energy_tracking.record.names import shown_name
from energy_tracking.runs import session

try:
    from prometheus_client.core import CounterMetricFamily
    from prometheus_client.registry import Collector
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(f'{error}. Run: pip install "energy-tracking[prometheus]"', name=error.name) from error

__all__ = ["EnergyCollector"]

FAMILIES = {
    "energy_task_joules": ("Energy of the finished calls, idle included.", ["task", "source"]),
    "energy_task_calls": ("Finished calls.", ["task"]),
    "energy_task_samples": ("Samples or tokens of the finished calls.", ["task", "unit"]),
    "energy_board_joules": ("All that the board drew while it was measured.", ["uuid", "name", "source"]),
}


class EnergyCollector(Collector):
    """Counters of this process's joules, calls and samples by task, and of its joules by board.

    Register it with `prometheus_client.REGISTRY.register(EnergyCollector())`. See docs/serving.md.
    """

    def __init__(self) -> None:
        self._values: dict[tuple[str, ...], float] = {}

    def describe(self) -> Iterator[CounterMetricFamily]:
        return (CounterMetricFamily(name, text, labels=labels) for name, (text, labels) in FAMILIES.items())

    def collect(self) -> Iterator[CounterMetricFamily]:
        try:
            # A later fit may revise the last moments, and a counter must never fall.
            self._values |= {key: max(value, self._values.get(key, 0)) for key, value in _read().items()}
        except Exception as error:
            absorb(error, "reading the counters for Prometheus")
        families = {family.name: family for family in self.describe()}
        for (name, *labels), value in list(self._values.items()):
            families[name].add_metric(labels, value)
        return iter(families.values())


def _read() -> dict[tuple[str, ...], float]:
    windows = current.windows(-math.inf) if (current := session.existing()) else []
    main = [segment.id for segment in headline([segment for segment, _ in windows])]
    values: dict[tuple[str, ...], float] = {}
    for segment, window in windows:
        if segment.device and window.total_j:
            values["energy_board_joules", segment.device.uuid, segment.device.name or "", segment.source] = (
                window.total_j
            )
        for task, totals in window.tasks.items() if segment.id in main else ():
            name = shown_name(task, window.tasks)
            joules = ("energy_task_joules", name, segment.source)
            values[joules] = values.get(joules, 0) + totals.energy_j
            counts = {
                ("energy_task_calls", name): totals.invocations,
                ("energy_task_samples", name, segment.units.get(task, "sample")): window.samples[task],
            }
            values |= {key: max(count, values.get(key, 0)) for key, count in counts.items()}  # each board saw each call
    return values
