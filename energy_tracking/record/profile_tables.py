"""A profile as tables, for the terminal, a notebook and the report."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from energy_tracking.record.profile import Baseline, Profile, Range, Row, read_profiles
from energy_tracking.record.table import Table, invocation
from energy_tracking.record.text import MISSING, number

TOP = 10
MAX_NAME = 150
NCU_COLUMNS = {"compute_pct": "compute, %", "memory_pct": "memory, %", "occupancy_pct": "occupancy, %"}


def profile_tables(profile: Profile, top: int = TOP) -> list[Table]:
    tables = [_kernel_table(profile, top)]
    if profile.cuda_api:
        tables.append(_table("CUDA calls by host time", "call", profile.cuda_api, top))
    if profile.ranges:
        table = _table("NVTX ranges by host time", "range", profile.ranges, top)
        steps = [_steps(row) for row in profile.ranges]
        tables.append(_widened(table, "steps", steps) if set(steps) != {MISSING} else table)
    return tables


def stored_tables(folder: Path | None) -> list[Table]:
    """Of every profile in a run's energy/ folder."""
    return [
        table for profile in (read_profiles(folder) if folder else ()) for table in profile_tables(profile, 2 * TOP)
    ]


def _kernel_table(profile: Profile, top: int) -> Table:
    kernels = profile.kernels
    steps = "" if profile.steps in (None, ":") else f" {profile.steps}"
    scope = f" in {profile.task}{steps}" if profile.task else ""
    table = _table(f"Kernels by GPU time{scope}, from {profile.tool}", "kernel", kernels, top)
    total_ns = sum(kernel.total_ns for kernel in kernels)
    shares_pct = [100 * kernel.total_ns / total_ns if total_ns else None for kernel in kernels]
    table = _widened(table, "share, %", list(map(_percent, shares_pct)))
    for key, heading in NCU_COLUMNS.items() if profile.tool == "ncu" else ():
        table = _widened(table, heading, [_percent(getattr(kernel, key)) for kernel in kernels])
    if profile.baseline:
        table = _widened(table, "estimated mJ", [number(kernel.estimated_mj_per_task) for kernel in kernels])
    notes = [
        table.note if kernels else "No CUDA kernel was recorded.",
        _baseline_note(profile.baseline, bool(kernels)) if profile.baseline else "",
    ]
    return table._replace(note=" ".join(filter(None, notes)))


def _baseline_note(baseline: Baseline, has_kernels: bool) -> str:
    energy = "simulated mJ" if baseline.source == "simulated" else "mJ"
    fact = (
        f"Unprofiled, in {baseline.run}, each {invocation(baseline.task)} took "
        f"{number(baseline.mj_per_task, baseline.margin_mj_per_task)} {energy} "
        f"{'above' if baseline.idle_adjusted else 'with'} idle."
    )
    caveat = " A kernel's mJ is an estimate: its share of GPU time times that, as if all drew the same power."
    return fact + caveat if has_kernels else fact


def _table(title: str, noun: str, rows: Sequence[Row], top: int) -> Table:
    cells = [
        (
            _short(row.name),
            f"{row.count:,}",
            number(row.total_ns / 1e6),
            number(row.total_ns / row.count / 1e3 if row.count else None),
        )
        for row in rows[:top]
    ]
    note = f"{len(rows) - top:,} smaller {noun}s are left out." if len(rows) > top else ""
    return Table(title, (noun, "count", "total ms", "mean us"), cells, note)


def _widened(table: Table, heading: str, cells: Sequence[str]) -> Table:
    rows = [(*row, cell) for row, cell in zip(table.rows, cells, strict=False)]
    return table._replace(headings=(*table.headings, heading), rows=rows)


def _short(name: str) -> str:
    """Without what most of torch's kernels share, and without anything that a terminal would obey."""
    name = name.removeprefix("void ").replace("at::native::", "")
    name = name if len(name) <= MAX_NAME else name[: MAX_NAME - 3] + "..."
    return "".join(character if character.isprintable() else " " for character in name)


def _percent(value: float | None) -> str:
    return MISSING if value is None else f"{value:.1f}"


def _steps(row: Range) -> str:
    return MISSING if row.first_step is None else f"{row.first_step} to {row.last_step}"
