"""The metric and tag names. Users' saved runs depend on them, so they never change."""

from __future__ import annotations

import itertools
import re
from collections.abc import Mapping
from typing import Any

FIGURES = (
    "idle_adjusted_mj_per_task",
    "margin_mj_per_task",
    "unadjusted_mj_per_task",
    "idle_adjusted_mj_per_sample",
    "cuda_ms_per_task",
    "wall_ms_per_task",
    "paired_idle_w",
)
COUNTS = ("invocations", "samples", "state_unchanged")
HASHES = ("state_before", "state_after", "predictions")
READINGS = (
    "power_w",
    "temperature_c",
    "graphics_clock_mhz",
    "memory_clock_mhz",
    "utilization_pct",
    "memory_used_bytes",
)
SETTINGS = ("seed", "precision", "deterministic", "git")
BOARD_TAGS = {"gpu": "name", "gpu_uuid": "uuid", "driver": "driver", "power_limit_w": "power_limit_w"}
HASH_DIGITS = 12  # a longer value squeezes its key out of MLflow's run page
MAX_TASK_CHARACTERS = 150


class Keys:
    """One run's keys. Each task keeps one spelling that MLflow accepts and that no other task has."""

    def __init__(self) -> None:
        self._spellings: dict[str, str] = {}

    def figure(self, task: str, figure: str) -> str:
        return f"energy_{self._spelling(task)}/{figure}"

    def metrics(self, record: Mapping[str, Any]) -> dict[str, float]:
        """The whole-run figures. What is missing is left out."""
        main = record["tasks"].get(record["task"], {})
        task_mj, margin_mj = main.get("idle_adjusted_mj_per_task"), main.get("margin_mj_per_task")
        values = {
            "energy/task_mj": _rounded(task_mj),
            "energy/sample_mj": _rounded(main.get("idle_adjusted_mj_per_sample")),
            "energy/margin_pct": _rounded(100 * margin_mj / abs(task_mj)) if task_mj else None,
            "energy/total_j": _rounded(record["total_j"]),
        }
        for task, figures in record["tasks"].items():
            values |= {self.figure(task, name): _rounded(figures[name]) for name in FIGURES}
            values |= {self.figure(task, name): figures[name] for name in COUNTS}
        return {key: float(value) for key, value in values.items() if value is not None}

    def tags(self, record: Mapping[str, Any]) -> dict[str, str]:
        boards = record["hardware"]
        values = {
            **{name: record[name] for name in ("task", "source", "quality")},
            **{tag: _joined(boards, field) for tag, field in BOARD_TAGS.items()},
            "gpu_count": len(boards),
            **record["software"],
            **{name: record["settings"].get(name) for name in SETTINGS},
        }
        for task, figures in record["tasks"].items():
            hashes = {name: figures[name][:HASH_DIGITS] for name in HASHES if figures[name]}
            values |= {f"{self._spelling(task)}.{name}": digits for name, digits in hashes.items()}
        return {f"energy.{name}": str(value) for name, value in values.items() if value is not None}

    def _spelling(self, task: str) -> str:
        if task not in self._spellings:
            safe = re.sub(r"[^\w.\- ]", "_", task)[:MAX_TASK_CHARACTERS]
            taken = set(self._spellings.values())
            choices = itertools.chain([safe], (f"{safe}_{number}" for number in itertools.count(2)))
            self._spellings[task] = next(choice for choice in choices if choice not in taken)
        return self._spellings[task]


def reading_key(gpu: int, reading: str) -> str:
    return f"system/energy_gpu_{gpu}/{reading}"


def _rounded(value: float | None) -> float | None:
    # MLflow's tables print every digit that they are given.
    return None if value is None else float(f"{value:.5g}")


def _joined(boards: list[dict[str, Any]], field: str) -> str | None:
    return ",".join(dict.fromkeys(str(board[field]) for board in boards if board[field] is not None)) or None
