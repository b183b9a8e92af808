"""A run's stored trace, reduced to a fixed number of bins however long the run was."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from energy_tracking.analysis.data import Floats, Mask, Rows, between
from energy_tracking.analysis.readout import POWER_SAMPLES
from energy_tracking.analysis.updates import fit_updates
from energy_tracking.record.folder import TRACE, read_trace
from energy_tracking.record.names import shown_name
from energy_tracking.record.segment import Segment

BINS = 500
FINE_BIN_S = 0.2  # where updates are fitted
COARSE_BIN_S = 2.0  # where they are not, and a read may come 60 ms after its update
MAX_FITTED_S = 600.0  # over all GPUs
FIT_READINGS = 256
MAX_PAUSE_S = 60.0  # in which nothing was measured; a longer one is cut out
MAX_GPUS = 8
READINGS = ("temperature_c", "graphics_clock_mhz", "memory_clock_mhz")


class _Means:
    """A weighted mean for each bin."""

    def __init__(self, edges_s: Floats) -> None:
        self._edges_s = edges_s
        self._sums, self._weights = np.zeros((2, len(edges_s) - 1))

    def add_readings(self, time_s: Floats, values: Floats) -> None:
        known = np.isfinite(values)
        self._sums += np.histogram(time_s[known], self._edges_s, weights=values[known])[0]
        self._weights += np.histogram(time_s[known], self._edges_s)[0]

    def add_counter(self, time_s: Floats, energy_j: Floats) -> None:
        """Gives watts. The time in which the counter fell, as it does when reset, counts for nothing."""
        if len(time_s) > 1:
            rose = np.diff(energy_j) > 0
            for total, counter in ((self._sums, energy_j), (self._weights, time_s)):
                total += np.diff(np.interp(self._edges_s, time_s, np.r_[0, np.cumsum(np.diff(counter) * rose)]))

    def line(self) -> tuple[Floats, Floats]:
        """Times and means, broken by a NaN where readings stop for far longer than they usually do."""
        known = self._weights > 1e-6
        time_s = ((self._edges_s[:-1] + self._edges_s[1:]) / 2)[known]
        means, gap_s = self._sums[known] / self._weights[known], np.diff(time_s)
        breaks = 1 + np.flatnonzero(gap_s > max(5 * np.median(gap_s) if len(gap_s) else 0, 2))
        return np.insert(time_s, breaks, math.nan), np.insert(means, breaks, math.nan)


@dataclass
class History:
    """Times are in seconds from the start of the first idle."""

    edges_s: Floats
    has_cuts: bool = False  # whether a long pause was cut out
    idles: list[tuple[float, float]] = field(default_factory=list)
    running: dict[str, Mask] = field(default_factory=dict)  # for each task, the bins in which it ran
    _means: dict[str, dict[str, _Means]] = field(default_factory=dict)

    def lines(self, reading: str) -> dict[str, tuple[Floats, Floats]]:
        """By the UUID of each GPU that gave that reading."""
        lines = {uuid: means.line() for uuid, means in self._means.get(reading, {}).items()}
        return {uuid: line for uuid, line in lines.items() if len(line[0])}

    def means(self, reading: str, uuid: str) -> _Means:
        return self._means.setdefault(reading, {}).setdefault(uuid, _Means(self.edges_s))

    def add_spans(self, task: str, start_s: Floats, end_s: Floats) -> None:
        bins = len(self.edges_s) - 1
        first, last = (np.searchsorted(self.edges_s[1:-1], time_s) for time_s in (start_s, end_s))
        under_way = np.cumsum(np.bincount(first, minlength=bins + 1) - np.bincount(last + 1, minlength=bins + 1))
        self.running[task] = self.running.get(task, False) | (under_way[:-1] > 0)


def read_history(folder: Path, segments: Sequence[Segment], gpus: Sequence[str]) -> History | None:
    """Of the first few of `boards`, which are UUIDs, that have a trace. None if none has."""
    traced = {file.stem.rpartition("-")[0] for file in (folder / TRACE).glob("*.npz")}
    available = {segment.device.uuid for segment in segments if segment.device and segment.id in traced}
    drawn = [uuid for uuid in gpus if uuid in available][:MAX_GPUS]
    placed = list(
        _placed([each for each in segments if each.id in traced and each.device and each.device.uuid in drawn])
    )
    if not placed:
        return None
    length_s = max(segment.closed_s + shift_s for segment, shift_s in placed)
    fitted = length_s * len(drawn) <= MAX_FITTED_S
    bins = int(np.clip(length_s / (FINE_BIN_S if fitted else COARSE_BIN_S), 1, BINS))
    origins_s = [segment.unix_s(0) - shift_s for segment, shift_s in placed]
    history = History(np.linspace(0, length_s, bins + 1), has_cuts=max(origins_s) - min(origins_s) > 1)
    stored = {task for segment in segments for task in segment.tasks}
    for segment, shift_s in placed:
        for idle in filter(None, (segment.idle_before, segment.idle_after)):
            history.idles.append((idle.window.start.time_s + shift_s, idle.window.end.time_s + shift_s))
        if segment.device is None or (trace := read_trace(folder, segment.id)) is None:
            continue
        uuid, start_s = segment.device.uuid, _start_s(segment)
        readings, telemetry = (between(rows, start_s, math.inf) for rows in (trace.readings, trace.telemetry))
        _add_power(history.means("power_w", uuid), segment.source, readings, shift_s, fitted)
        for reading in READINGS:
            history.means(reading, uuid).add_readings(telemetry["time_s"] + shift_s, telemetry[reading])
        for number, task in enumerate(trace.tasks):
            if len(spans := trace.spans[trace.spans["task"] == number]):
                name = shown_name(segment.aliases.get(task, task), stored)
                history.add_spans(name, spans["start_s"] + shift_s, spans["end_s"] + shift_s)
    return history


def _placed(segments: Sequence[Segment]) -> Iterator[tuple[Segment, float]]:
    """Each with what to add to its times, which puts all processes on one clock and cuts out the long pauses."""
    origin_s, end_s = 0.0, 0.0  # the time of day at the chart's zero, and the chart's end so far
    for place, segment in enumerate(sorted(segments, key=lambda each: each.unix_s(_start_s(each)))):
        start_s = segment.unix_s(_start_s(segment))
        if place == 0 or start_s - origin_s > end_s + MAX_PAUSE_S:
            origin_s = start_s - end_s
        end_s = max(end_s, segment.unix_s(segment.closed_s) - origin_s)
        yield segment, segment.unix_s(0) - origin_s


def _start_s(segment: Segment) -> float:
    idle_s = segment.idle_before.window.start.time_s if segment.idle_before else segment.opened_s
    return max(idle_s, segment.opened_s - MAX_PAUSE_S)


def _add_power(means: _Means, source: str, readings: Rows, shift_s: float, fitted: bool) -> None:
    if source == POWER_SAMPLES:
        means.add_readings(readings["time_s"] + shift_s, readings["power_w"])
    elif source != "none" and len(readings := readings[np.isfinite(readings["energy_mj"])]):
        chunks = np.array_split(readings, math.ceil(len(readings) / FIT_READINGS) if fitted else 1)
        time_s, energy_j = np.concatenate([_updates(chunk, fitted) for chunk in chunks], axis=1)
        in_order = np.diff(np.maximum.accumulate(time_s), prepend=-math.inf) > 0.005  # two chunks may share an update
        means.add_counter(time_s[in_order] + shift_s, energy_j[in_order])


def _updates(readings: Rows, fitted: bool) -> tuple[Floats, Floats]:
    if fitted and (updates := fit_updates(readings)):
        return updates.time_s, updates.energy_j
    moved = readings[1:][np.diff(readings["energy_mj"]) != 0]
    return moved["time_s"], moved["energy_mj"] / 1000
