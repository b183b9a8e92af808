"""The tables of `ncu --csv`: the raw page with a row for each launch, and the details page with one for each metric."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from energy_tracking import console
from energy_tracking.errors import InputError
from energy_tracking.record.profile import Kernel, Profile, largest_first
from energy_tracking.tools.profiling.tables import Line, Table

DURATION = "duration"
# By name, and by label in newer and older versions.
METRICS = {
    "gpu__time_duration.sum": DURATION,
    "duration": DURATION,
    "sm__throughput.avg.pct_of_peak_sustained_elapsed": "compute_pct",
    "compute (sm) throughput": "compute_pct",
    "compute (sm) [%]": "compute_pct",
    "gpu__compute_memory_throughput.avg.pct_of_peak_sustained_elapsed": "memory_pct",
    "memory throughput": "memory_pct",
    "memory [%]": "memory_pct",
    "sm__warps_active.avg.pct_of_peak_sustained_active": "occupancy_pct",
    "achieved occupancy": "occupancy_pct",
}
_ABSENT = ("", "n/a", "nan", "(!) n/a", "(!) nan")
_LAUNCH_KEY = ("id", "process id", "kernel name", "block size", "grid size", "device")


@dataclass
class Launch:
    """One kernel launch in ncu's output, or a summary of several."""

    name: str
    count: int = 1  # more in the table of --print-summary
    ns: int | None = None
    percentages: dict[str, float] = field(default_factory=dict)


def ncu_profile(tables: Sequence[Table]) -> Profile | None:
    """None if no table is of ncu's."""
    if not (ours := [table for table in tables if _is_ncus(table)]):
        return None
    found = launches(ours)
    timed = [launch for launch in found if launch.ns is not None]
    if found and not timed:
        raise InputError(f"{ours[0].origin} has no kernel's duration. Add gpu__time_duration.sum to ncu's --metrics.")
    if len(timed) < len(found):
        console.say(f"energy-tracking: {len(found) - len(timed):,} launches have no duration, and are left out.")
    by_name = defaultdict(list)
    for launch in timed:
        by_name[launch.name].append(launch)
    return Profile("ncu", kernels=largest_first(_kernel(name, group) for name, group in by_name.items()))


def launches(tables: Sequence[Table]) -> list[Launch]:
    return [launch for table in tables for launch in (_details if table.has("metric name") else _raw)(table)]


def _is_ncus(table: Table) -> bool:
    return table.has("kernel name") and (table.has("metric name") or any("__" in column for column in table.units))


def _raw(table: Table) -> Iterator[Launch]:
    units = table.units
    for line in table.lines:
        if line is table.lines[0] and not line("kernel name"):
            units = line.cells
            continue
        launch = _launch(table, line)
        for column in METRICS.keys() & table.units.keys():
            _take(launch, METRICS[column], table, line, column, units.get(column, ""))
        yield launch


def _details(table: Table) -> Iterator[Launch]:
    found: dict[tuple[str, ...], Launch] = {}
    column = "average" if table.has("average", "invocations") else "metric value"
    if not (table.has(column) and (table.has("id") or column == "average")):
        raise InputError(f"{table.origin} lacks ncu's ID or Metric Value column. Export it again with all its columns.")
    for line in table.lines:
        launch = found.setdefault(tuple(map(line, _LAUNCH_KEY)), _launch(table, line))
        if metric := METRICS.get(line("metric name").casefold()):
            launch.count = table.count(line, "invocations") if column == "average" else 1
            _take(launch, metric, table, line, column, line("metric unit"))
    yield from found.values()


def _launch(table: Table, line: Line) -> Launch:
    if not line("kernel name"):
        raise table.error(line, "it has no kernel name, so it may be cut short")
    return Launch(line("kernel name"))


def _take(launch: Launch, metric: str, table: Table, line: Line, column: str, unit: str) -> None:
    if line(column).casefold() in _ABSENT:
        return
    if metric == DURATION:
        launch.ns = round(launch.count * table.ns(line, column, unit, whole=column != "average"))
    elif unit == "%":  # Memory Throughput is also given in bytes a second
        launch.percentages[metric] = float(table.number(line, column))


def _kernel(name: str, group: Sequence[Launch]) -> Kernel:
    means = {}
    for metric in {metric for launch in group for metric in launch.percentages}:
        known = [(launch.percentages[metric], launch.ns or 1) for launch in group if metric in launch.percentages]
        means[metric] = round(sum(value * ns for value, ns in known) / sum(ns for _, ns in known), 2)
    return Kernel(name, sum(launch.ns or 0 for launch in group), sum(launch.count for launch in group), **means)
