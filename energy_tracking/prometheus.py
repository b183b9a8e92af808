"""`EnergyCollector`, for `prometheus_client`."""

from __future__ import annotations

import math
import os
import weakref
from collections.abc import Iterator
from pathlib import Path

from prometheus_client.core import Metric
from prometheus_client.registry import Collector

from energy_tracking.errors import surviving, warn_and_continue
from energy_tracking.runs import session
from energy_tracking.runs.counters import Counters, Series, publish, read_published

__all__ = ["EnergyCollector"]

FAMILIES = {
    "energy_task_joules": ("counter", "Energy of the finished calls, idle included.", ["task", "parent", "source"]),
    "energy_task_calls": ("counter", "Finished calls.", ["task", "parent"]),
    "energy_task_samples": ("counter", "Samples or tokens of the finished calls.", ["task", "parent", "unit"]),
    "energy_tokens": ("counter", "Prompt and output tokens of a model's generate.", ["kind"]),
    "energy_token_joules": ("counter", "Energy of those tokens, idle included.", ["kind", "source"]),
    "energy_board_joules": ("counter", "All that the GPU drew while it was measured.", ["uuid", "name", "source"]),
    "energy_flag": ("gauge", "1 for each doubt about a GPU's figures.", ["uuid", "flag", "spoils"]),
}
FOLDER_VARIABLE = "PROMETHEUS_MULTIPROC_DIR"  # prometheus_client's own, for a server with several workers
PUBLISH_EVERY_S = 3.0

_counters: weakref.WeakKeyDictionary[session.Session, Counters] = weakref.WeakKeyDictionary()
_published_s: weakref.WeakKeyDictionary[session.Session, float] = weakref.WeakKeyDictionary()


class EnergyCollector(Collector):
    """Counters of joules, calls and samples by task, and of joules by GPU, each labelled with its worker process.

    Register it with `prometheus_client.REGISTRY.register(EnergyCollector())`. If `PROMETHEUS_MULTIPROC_DIR` names a
    folder, any worker answers for all that share it. The series are listed in docs/reference.md.
    """

    def describe(self) -> Iterator[Metric]:
        yield from _families().values()

    def collect(self) -> Iterator[Metric]:
        families = _families()
        with surviving("reading the counters for Prometheus"):
            for name, values, value in _scrape():
                kind, _, keys = FAMILIES[name]
                # An empty label is left out: a task that is inside no other has no `parent`.
                labels = {key: text for key, text in zip([*keys, "worker"], values, strict=True) if text}
                families[name].add_sample(f"{name}_total" if kind == "counter" else name, labels, value)
        yield from families.values()


def _families() -> dict[str, Metric]:
    return {name: Metric(name, text, kind) for name, (kind, text, _) in FAMILIES.items()}


def _scrape() -> list[Series]:
    if current := session.existing():
        current.time_marks()  # or a quiet server's last calls would never be settled
    if folder := os.environ.get(FOLDER_VARIABLE):
        # Our own series come from the file too. Were they newer, they would fall when another worker next answers.
        return read_published(Path(folder))
    return _own_series(current) if current else []


def _own_series(current: session.Session) -> list[Series]:
    return _counters.setdefault(current, Counters()).update(current.ledgers.settled())


def _publish(current: session.Session) -> None:
    folder, now_s = os.environ.get(FOLDER_VARIABLE), current.clock.now()
    if folder and now_s >= _published_s.get(current, -math.inf) + PUBLISH_EVERY_S:
        _published_s[current] = now_s
        try:
            publish(_own_series(current), Path(folder))
        except OSError as error:
            warn_and_continue(error, f"writing this worker's counters to the folder that {FOLDER_VARIABLE} names")


session.after_collecting.append(_publish)
