"""One side of a comparison: a run, or the repeats of one configuration."""

from __future__ import annotations

import math
import statistics
from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

from energy_tracking.analysis.flags import spoiling
from energy_tracking.export.stored import StoredRun


class Figure(NamedTuple):
    key: str
    adjusted: bool
    per_sample: bool

    @property
    def label(self) -> str:
        return f"per {'sample' if self.per_sample else 'task'}, {'above' if self.adjusted else 'with'} idle"


FIGURES = (
    Figure("idle_adjusted_mj_per_task", adjusted=True, per_sample=False),
    Figure("idle_adjusted_mj_per_sample", adjusted=True, per_sample=True),
    Figure("unadjusted_mj_per_task", adjusted=False, per_sample=False),
    Figure("unadjusted_mj_per_sample", adjusted=False, per_sample=True),
)


class Estimate(NamedTuple):
    mean_mj: float
    margin_mj: float | None  # of the measurement alone
    spread_mj: float | None  # the standard deviation between repeats
    runs: int


class Side:
    def __init__(self, name: str, runs: Sequence[StoredRun]) -> None:
        """A spoiled repeat is left out, unless all are."""
        sound = [run for run in runs if not spoiling(run.record["flags"])]
        self.name, self.runs = name, sound or list(runs)
        self.left_out = [run for run in runs if sound and spoiling(run.record["flags"])]
        self.records = [run.record for run in self.runs]
        self._estimates: dict[tuple[str, Figure], Estimate | None] = {}

    @cached_property
    def sources(self) -> set[str]:
        return {record["source"] for record in self.records}

    @cached_property
    def kinds(self) -> set[str]:
        return {device.get("kind", "gpu") for record in self.records for device in record["hardware"]}

    @cached_property
    def flags(self) -> dict[str, str]:
        return {name: message for record in self.records for name, message in record["flags"].items()}

    @cached_property
    def tasks(self) -> list[str]:
        """The main one first, and then the largest."""
        first = self.records[0]
        energy_j = {name: figures["energy_j"] or 0 for each in self.records for name, figures in each["tasks"].items()}
        return sorted(energy_j, key=lambda name: (name != first["task"], -energy_j[name]))

    @cached_property
    def sensors(self) -> dict[Hashable, float]:
        """The share of its runs that each set of boards and way of reading them measured."""
        counts = Counter(
            (frozenset(board["uuid"] for board in record["hardware"]), record["source"]) for record in self.records
        )
        return {sensor: count / len(self.records) for sensor, count in counts.items()}

    def estimate(self, task: str, figure: Figure) -> Estimate | None:
        """None if none of its runs has that figure."""
        if (task, figure) not in self._estimates:
            found = (_reading(record["tasks"][task], figure) for record in self.records if task in record["tasks"])
            self._estimates[task, figure] = _pooled(list(filter(None, found)))
        return self._estimates[task, figure]


def _reading(figures: Mapping[str, Any], figure: Figure) -> tuple[float, float | None] | None:
    """A value and its margin. The idle-adjusted margin holds every error of the unadjusted figure too."""
    value_mj = figures["idle_adjusted_mj_per_task" if figure.adjusted else "unadjusted_mj_per_task"]
    if value_mj is None or (figure.per_sample and not figures["samples"]):
        return None
    scale = figures["invocations"] / figures["samples"] if figure.per_sample else 1
    margin_mj = figures["margin_mj_per_task"]
    return value_mj * scale, None if margin_mj is None else margin_mj * scale


def _pooled(readings: Sequence[tuple[float, float | None]]) -> Estimate | None:
    if not readings:
        return None
    values, margins = zip(*readings, strict=True)
    return Estimate(
        statistics.fmean(values),
        None if None in margins else math.hypot(*margins) / len(margins),
        statistics.stdev(values) if len(values) > 1 else None,
        len(values),
    )
