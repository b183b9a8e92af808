"""What a search found, as a record holds it. The search is `tune`'s, or a training's for its own power limit."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from energy_tracking.analysis.flags import Flags, spoiling
from energy_tracking.record.names import stored_name
from energy_tracking.record.segment import Segment

TUNE = "tune"  # under the key `by`


def latest_tuning(segments: Sequence[Segment], flags: Flags) -> dict[str, Any] | None:
    """Give the last search's result. `tune` returns none from spoiled trials, so then its run has none either."""
    tuning = next((segment.tuning for segment in reversed(segments) if segment.tuning), None)
    return None if tuning and tuning.get("by") == TUNE and spoiling_a_search(flags) else tuning


def spoiling_a_search(flags: Flags) -> Flags:
    """Pick the flags that spoil a search. Its figures include idle, so a doubt about idle power does not."""
    return {name: flags[name] for name in spoiling(flags) if not name.startswith("idle_")}


def is_search(record: Mapping[str, Any]) -> bool:
    """Say whether the run's main task is one of `tune`'s candidates, whose mean over all its trials tells nothing."""
    tuning = record.get("tuning") or {}
    names = [row["name"] for row in tuning["candidates"]] if tuning.get("by") == TUNE else []
    return record["task"] in (*names, *map(stored_name, names))


def setting_name(row: Mapping[str, Any]) -> str:
    """Name a candidate with the power limit under which it was tried."""
    return f"{row['name']} at {row['power_limit_w']:g} W" if row["power_limit_w"] else str(row["name"])
