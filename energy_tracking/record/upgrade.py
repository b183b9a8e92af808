"""Brings what earlier releases stored into today's form, as it is read. No other module knows of those releases."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, Literal

from energy_tracking.analysis.data import Z_95
from energy_tracking.analysis.flags import quality_of
from energy_tracking.analysis.sensor import READING_COST_W

# 0.1.0 raised this of any GPU at its power limit, which is normal. It spoiled nothing, and an unknown flag would.
RETIRED_FLAGS = {"power_throttling"}
OVERLAP = 0.02  # of the total: tasks that sum to more than this over it must hold some of the same joules


def upgrade(kind: Literal["segment", "record"], document: dict[str, Any]) -> dict[str, Any]:
    """Return the document with what later releases added filled in. It must have passed the check of its layout."""
    return _flagged(_segment(document) if kind == "segment" else _record(document))


def current_flags(names: Iterable[str]) -> list[str]:
    return [name for name in names if name not in RETIRED_FLAGS]


def _flagged(document: dict[str, Any]) -> dict[str, Any]:
    """Drop the retired flags. In 0.1.0 those were part of the quality, and so were the notes."""
    flags = {name: document["flags"][name] for name in current_flags(document["flags"])}
    if "quality" not in document:
        return document | {"flags": flags}
    doubted = current_flags(set(document["quality"].split(",")) - {"ok"})
    sections = {kind: _flagged(document[kind]) for kind in ("cpu", "dram") if kind in document}
    return document | sections | {"flags": flags, "quality": quality_of(doubted)}


def _segment(document: dict[str, Any]) -> dict[str, Any]:
    if "revision" in document:
        return document
    idles = [document[side] for side in ("idle_before", "idle_after") if document[side]]
    invocations = sum(int(totals.get("invocations", 0)) for totals in document["tasks"].values())
    counted_our_reads = document["given_idle_w"] is not None and (document["device"] or {}).get("source") == "counter"
    return document | {
        "revision": 2 * invocations + bool(document["idle_after"]),  # by which a later version could be told
        "waits": [idle["wait"] for idle in idles if idle.get("wait")],
        "reading_error_w": READING_COST_W / Z_95 if counted_our_reads else 0.0,
    }


def _record(document: dict[str, Any]) -> dict[str, Any]:
    document = {"recovered": bool(document.get("resumes"))} | document
    tasks = document["tasks"]
    if all("inside" in figures for figures in tasks.values()):
        return document
    parents = {name: figures.get("parent") for name, figures in tasks.items()}
    sum_j = sum(figures["energy_j"] or 0 for figures in tasks.values())
    if not any("parent" in each for each in tasks.values()) and sum_j > (1 + OVERLAP) * (document["total_j"] or sum_j):
        largest = max(tasks, key=lambda name: tasks[name]["energy_j"] or 0)  # nesting shows only by the sum
        parents = {name: None if name == largest else largest for name in tasks}
    busy_s = sum(tasks[name].get("busy_s") or 0.0 for name, parent in parents.items() if not parent)
    return document | {
        "tasks": {name: tasks[name] | {"inside": {parent: 1.0} if parent else {}} for name, parent in parents.items()},
        "duration_s": document.get("duration_s") or busy_s or None,
    }
