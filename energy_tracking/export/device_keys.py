"""The metric and tag names of a run's peaks, and of the CPU and its memory. Like the others, they never change."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from energy_tracking.record.host import HOST_KINDS

HOST_FIGURES = ("idle_adjusted_mj_per_task", "margin_mj_per_task", "unadjusted_mj_per_task", "paired_idle_w")


def peak_metrics(record: Mapping[str, Any]) -> dict[str, float | None]:
    return {f"system/energy_peak/{name}": value for name, value in record.get("peaks", {}).items()}


def host_metrics(record: Mapping[str, Any], figure_key: Callable[[str, str], str]) -> dict[str, float | None]:
    values = {}
    for kind in filter(record.get, HOST_KINDS):
        values[f"energy/{kind}_total_j"] = record[kind]["total_j"]
        for task, figures in record[kind]["tasks"].items():
            values |= {figure_key(task, f"{kind}_{name}"): figures[name] for name in HOST_FIGURES}
    return values


def device_tags(record: Mapping[str, Any]) -> dict[str, str | None]:
    """Without their prefix."""
    tags = {f"{kind}_quality": record[kind]["quality"] for kind in filter(record.get, HOST_KINDS)}
    if "cpu" in record:
        tags["cpu"] = record["cpu"]["hardware"][0]["name"]
        tags["headline"] = "gpu" if record["hardware"] == gpus_of(record) else "cpu"
    if peaks := record.get("peaks"):
        tags["own_use"] = "unknown" if peaks["own_memory_bytes"] is peaks["own_sm_pct"] is None else "known"
    return tags


def gpus_of(record: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Its hardware is the host's where no GPU was asked for."""
    return [device for device in record["hardware"] if device.get("kind", "gpu") == "gpu"]
