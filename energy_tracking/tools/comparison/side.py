"""One side of a comparison: a run, or the repeats of one configuration."""

from __future__ import annotations

import math
import statistics
from collections import Counter
from collections.abc import Hashable, Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

from energy_tracking.analysis.flags import spoiling
from energy_tracking.export.stored import StoredRun
from energy_tracking.record import totals

RUN, SAMPLE, TASK = "run", "sample", "task"


class Figure(NamedTuple):
    """Which figure is compared: for what unit of work, and whether above idle."""

    per: str
    adjusted: bool

    @property
    def key(self) -> str:
        return f"{'idle_adjusted' if self.adjusted else 'unadjusted'}_mj_per_{self.per}"


FIGURES = tuple(Figure(per, adjusted) for adjusted in (True, False) for per in (TASK, SAMPLE))


class Estimate(NamedTuple):
    """One side's value of a figure, and how sure it is."""

    mean_mj: float
    margin_mj: float | None  # as one run shows it
    spread_mj: float | None  # the standard deviation between repeats
    runs: int
    time_ms: float = 0.0  # for which the figure holds idle power


class Side:
    """One run, or a group of repeats, in a comparison."""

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
        """The share of its runs that each set of GPUs and way of reading them measured."""
        counts = Counter(
            (frozenset(gpu["uuid"] for gpu in record["hardware"]), record["source"]) for record in self.records
        )
        return {sensor: count / len(self.records) for sensor, count in counts.items()}

    @cached_property
    def work_task(self) -> str:
        """The main task or, if that counts no samples, the largest one inside it that does."""
        tasks, main = self.records[0]["tasks"], self.tasks[0]
        inner = [name for name in self.tasks if tasks.get(name, {}).get("parent") == main]
        return next((name for name in (main, *inner) if tasks.get(name, {}).get("samples")), main)

    @cached_property
    def models(self) -> set[tuple[str, ...]]:
        return {tuple(sorted(str(gpu["name"]) for gpu in record["hardware"])) for record in self.records}

    @cached_property
    def idle_w(self) -> float | None:
        """Of all its GPUs together, where it was measured."""
        mains = [each["tasks"].get(each["task"], {}) for each in self.records if each["idle_source"] == "measured"]
        return mean(main.get("idle_w") or main.get("paired_idle_w") for main in mains)

    def gpu_mean(self, reading: str) -> float | None:
        return mean(gpu.get(reading) for record in self.records for gpu in record.get("boards", ()))

    def parts_j(self, adjusted: bool) -> dict[str | None, float]:
        """What its total is made of, by task. None stands for what lies between the tasks."""
        parts = [_parts_j(record, adjusted) for record in self.records]
        tasks = dict.fromkeys(task for each in parts for task in each)
        return {task: statistics.fmean(each.get(task, 0) for each in parts) for task in tasks}

    def estimate(self, task: str, figure: Figure) -> Estimate | None:
        """None if none of its runs has that figure."""
        if (task, figure) not in self._estimates:
            found = (
                _of_run(record, figure.adjusted) if figure.per == RUN else _of_task(record["tasks"][task], figure)
                for record in self.records
                if task in record["tasks"]
            )
            self._estimates[task, figure] = _pooled(list(filter(None, found)))
        return self._estimates[task, figure]


def mean(values: Iterable[float | None]) -> float | None:
    """Of those that are known."""
    known = [value for value in values if value is not None]
    return statistics.fmean(known) if known else None


def _of_task(figures: Mapping[str, Any], figure: Figure) -> Estimate | None:
    value_mj = figures[Figure(TASK, figure.adjusted).key]
    if value_mj is None or (figure.per == SAMPLE and not figures["samples"]):
        return None
    scale = figures["invocations"] / figures["samples"] if figure.per == SAMPLE else 1
    # Where a record has no margin with idle, the one above idle serves: it holds every error of measurement.
    margin_mj = figures["margin_mj_per_task"]
    if not figure.adjusted and figures.get("margin_j") is not None and figures["invocations"]:
        margin_mj = 1000 * figures["margin_j"] / figures["invocations"]
    time_ms = 0 if figure.adjusted else figures["cuda_ms_per_task"] or figures["wall_ms_per_task"] or 0
    return Estimate(value_mj * scale, None if margin_mj is None else margin_mj * scale, None, 1, time_ms * scale)


def _of_run(record: Mapping[str, Any], adjusted: bool) -> Estimate | None:
    if record["total_j"] is None:
        return None
    tasks = [figures for figures in totals.outermost(record).values() if figures["energy_j"] is not None]
    margins_mj = [each["margin_mj_per_task"] and each["margin_mj_per_task"] * each["invocations"] for each in tasks]
    margin_mj = None if None in margins_mj else math.hypot(*margins_mj)
    if adjusted:
        parts_j = _parts_j(record, adjusted)
        return Estimate(1000 * sum(parts_j.values()), margin_mj, None, 1) if parts_j else None
    if record.get("total_margin_j") is not None:
        margin_mj = 1000 * record["total_margin_j"]
    return Estimate(1000 * record["total_j"], margin_mj, None, 1, 1000 * (record.get("duration_s") or 0))


def _parts_j(record: Mapping[str, Any], adjusted: bool) -> dict[str | None, float]:
    tasks = totals.outermost(record)
    if adjusted:
        each_mj = {name: figures["idle_adjusted_mj_per_task"] for name, figures in tasks.items()}
        return {name: mj * tasks[name]["invocations"] / 1000 for name, mj in each_mj.items() if mj is not None}
    own_j = {share.task: share.own_j for share in totals.shares(record) if share.own_j is not None}
    if own_j or record["total_j"] is None:
        return own_j
    own_j = {name: figures["energy_j"] for name, figures in tasks.items() if figures["energy_j"] is not None}
    return own_j | {None: max(0.0, record["total_j"] - sum(own_j.values()))}


def _pooled(readings: Sequence[Estimate]) -> Estimate | None:
    if not readings:
        return None
    values, margins, _, _, times_ms = zip(*readings, strict=True)
    return Estimate(
        statistics.fmean(values),
        None if None in margins else math.hypot(*margins) / len(margins),
        statistics.stdev(values) if len(values) > 1 else None,
        len(values),
        statistics.fmean(times_ms),
    )
