"""What `energy-tracking run` prints at its end."""

from __future__ import annotations

import statistics
from collections.abc import Mapping, Sequence
from typing import Any

from energy_tracking import console
from energy_tracking.export.device_keys import gpus_of
from energy_tracking.record.text import number

UNKNOWN = "unknown"


def summary(record: Mapping[str, Any], energies_mj: Sequence[float]) -> str:
    return "\n".join(filter(None, [str(record), _spread(energies_mj), _use(record)]))


def _spread(energies_mj: Sequence[float]) -> str:
    if len(energies_mj) < 2:
        return ""
    return (
        f"Spread of {len(energies_mj)} executions: SD {number(statistics.stdev(energies_mj))} mJ above idle, from "
        f"{number(min(energies_mj))} to {number(max(energies_mj))}."
    )


def _use(record: Mapping[str, Any]) -> str:
    count, peaks = len(gpus_of(record)), record.get("peaks", {})
    heading = f"Devices: {count} {'simulated ' * (record['source'] == 'simulated')}GPU{'s' * (count != 1)}."
    if not count:
        return heading

    def row(label: str, memory: str, utilization: str) -> tuple[str, str, str]:
        size_bytes, share_pct = peaks.get(memory), peaks.get(utilization)
        return (
            label,
            UNKNOWN if size_bytes is None else f"{size_bytes / 2**20:,.0f} MiB",
            UNKNOWN if share_pct is None else f"{share_pct:.0f}%",
        )

    rows = [
        row("whole GPU", "memory_used_bytes", "utilization_pct"),
        row("process tree", "own_memory_bytes", "own_sm_pct"),
    ]
    return f"{heading}\n" + console.table(("on any one GPU" * (count > 1), "peak memory", "peak utilisation"), rows)
