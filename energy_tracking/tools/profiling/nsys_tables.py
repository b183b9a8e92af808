"""The tables of `nsys stats` that hold kernels, CUDA calls or ranges."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Sequence

from energy_tracking.record.profile import Kernel, Profile, Range, Row, summed
from energy_tracking.recorder.ranges import DOMAIN
from energy_tracking.tools.profiling.tables import Line, Table

Figures = Iterator[tuple[str, int, int]]


def nsys_profile(tables: Sequence[Table]) -> Profile | None:
    """None if no table is of nsys's."""
    summaries = [table for table in tables if table.has("total time")]
    kernels = [table for table in summaries if table.has("instances", "name")]  # cuda_gpu_kern_sum and its _gb_ form
    mixed = [table for table in summaries if table.has("instances", "category", "operation")]  # cuda_gpu_sum
    launches = [table for table in tables if table.has("duration", "name", "grdx")]  # cuda_gpu_trace
    calls = [table for table in summaries if table.has("num calls", "name")]  # cuda_api_sum, and osrt_sum
    ranges = [table for table in summaries if table.has("instances", "range")]  # nvtx_sum
    if not (kernels or mixed or launches or calls or ranges):
        return None
    # Each kind of kernel table holds all the kernels, so only one kind is counted.
    kernel_figures = (
        _figures(kernels, "name", "instances") if kernels else _mixed(mixed) if mixed else _traced(launches)
    )
    return Profile(
        "nsys",
        kernels=summed(Kernel, kernel_figures),
        cuda_api=cuda_calls(row for row in _figures(calls, "name", "num calls") if row[0].startswith("cu")),
        ranges=summed(Range, ((range_name(name), ns, n) for name, ns, n in _figures(ranges, "range", "instances"))),
    )


def cuda_calls(figures: Iterable[tuple[str, int, int]]) -> list[Row]:
    """Without the version that CUPTI adds to some names."""
    return summed(Row, ((re.sub(r"_v\d{4,}$", "", name), total_ns, count) for name, total_ns, count in figures))


def range_name(with_domain: str) -> str:
    """A task's range has the task's name, and one in the default domain has its own."""
    return with_domain.removeprefix(f"{DOMAIN}:") if with_domain.startswith(DOMAIN) else with_domain.removeprefix(":")


def _figures(tables: Sequence[Table], name: str, count: str) -> Figures:
    for table in tables:
        if table.units.keys() == tables[0].units.keys():
            for line in table.lines:
                yield _row(table, line, name, "total time", count)


def _mixed(tables: Sequence[Table]) -> Figures:
    for line in tables[0].lines:
        if line("category") == "CUDA_KERNEL":
            yield _row(tables[0], line, "operation", "total time", "instances")


def _traced(tables: Sequence[Table]) -> Figures:
    for table in tables:
        for line in table.lines:
            if line("grdx"):  # a copy has no grid
                yield _row(table, line, "name", "duration", None)


def _row(table: Table, line: Line, name: str, time: str, count: str | None) -> tuple[str, int, int]:
    if not line(name):
        raise table.error(line, f"it has no {name}, so it may be cut short")
    return line(name), round(table.ns(line, time, table.units[time])), table.count(line, count) if count else 1
