"""The metric and tag names. Users' saved runs depend on them, so they never change."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterable, Mapping
from typing import Any

from energy_tracking.export.device_keys import device_tags, gpus_of, host_metrics, peak_metrics
from energy_tracking.record.totals import with_idle_mj_per_sample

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
TOKEN_COUNTS = ("prompt_tokens", "cached_prompt_tokens", "output_tokens")
TOKEN_FIGURES = (
    "prompt_mj_per_token",
    "prompt_margin_mj",
    "output_mj_per_token",
    "output_margin_mj",
    "with_prefill_mj_per_token",
    "with_prefill_margin_mj",
    "mean_batch_size",
    "mean_prompt_length",
    "mean_output_length",
)
HASHES = ("state_before", "state_after", "predictions")
SETTINGS = ("seed", "precision", "deterministic", "git")
GPU_TAGS = {"gpu": "name", "gpu_uuid": "uuid", "driver": "driver", "power_limit_w": "power_limit_w"}
FOLDER, RECORD, REPORT = "energy", "record.json", "report.html"  # of a run's artifacts
SERIES = re.compile(r"energy_(?P<task>[^/]*)/\w+_by_(?P<axis>step|epoch|trial)")
CUMULATIVE = "energy/cumulative_j"
MAX_CHARTED_SERIES = 4
HASH_DIGITS = 12  # a longer value squeezes its key out of MLflow's run page
MAX_TASK_CHARACTERS = 150


class Keys:
    """One run's keys. Each task keeps one spelling that MLflow accepts and that no other task has."""

    def __init__(self) -> None:
        self._spellings: dict[str, str] = {}

    def figure(self, task: str, figure: str) -> str:
        return f"energy_{self.spelling(task)}/{figure}"

    def metrics(self, record: Mapping[str, Any]) -> dict[str, float]:
        """The whole-run figures. What is missing is left out."""
        main = record["tasks"].get(record["task"], {})
        task_mj, margin_mj = main.get("idle_adjusted_mj_per_task"), main.get("margin_mj_per_task")
        values = {
            "energy/task_mj": _rounded(task_mj),
            "energy/sample_mj": _rounded(main.get("idle_adjusted_mj_per_sample")),
            "energy/margin_pct": _rounded(100 * margin_mj / abs(task_mj)) if task_mj else None,
            "energy/total_j": _rounded(record["total_j"]),
            "energy/unit_mj": _rounded(with_idle_mj_per_sample(main)),
            "energy/samples": main.get("samples"),
            **{f"energy/{name}": _rounded(_footprint(record).get(name)) for name in ("co2_g", "cost")},
        }
        for task, figures in record["tasks"].items():
            values |= {self.figure(task, name): _rounded(figures[name]) for name in FIGURES}
            values |= {self.figure(task, name): figures[name] for name in COUNTS}
        values |= {key: _rounded(value) for key, value in host_metrics(record, self.figure).items()}
        values |= peak_metrics(record) | tuning_metrics(record.get("tuning")) | token_metrics(record.get("tokens"))
        return {key: float(value) for key, value in values.items() if value is not None}

    def tags(self, record: Mapping[str, Any]) -> dict[str, str]:
        gpus = gpus_of(record)
        values = {
            **{name: record[name] for name in ("task", "source", "quality")},
            "unit": record["tasks"].get(record["task"], {}).get("unit"),
            **{tag: _joined(gpus, field) for tag, field in GPU_TAGS.items()},
            "gpu_count": len(gpus),
            **device_tags(record),
            "footprint": _footprint(record).get("covers"),
            **record["software"],
            **{name: record["settings"].get(name) for name in SETTINGS},
        }
        for task, figures in record["tasks"].items():
            hashes = {name: figures[name][:HASH_DIGITS] for name in HASHES if figures[name]}
            values |= {f"{self.spelling(task)}.{name}": digits for name, digits in hashes.items()}
        return {f"energy.{name}": str(value) for name, value in values.items() if value is not None}

    def spelling(self, task: str) -> str:
        if task not in self._spellings:
            safe = re.sub(r"[^\w.\- ]", "_", task)[:MAX_TASK_CHARACTERS]
            taken = set(self._spellings.values())
            choices = itertools.chain([safe], (f"{safe}_{number}" for number in itertools.count(2)))
            self._spellings[task] = next(choice for choice in choices if choice not in taken)
        return self._spellings[task]


def tuning_metrics(tuning: Mapping[str, Any] | None) -> dict[str, float]:
    if not tuning:
        return {}
    figures = {"saving_pct": tuning["saving_pct"], "saving_margin_pct": tuning["margin_pct"]}
    figures |= {"slowdown_pct": tuning["slowdown_pct"], "power_limit_w": tuning["best"]["power_limit_w"]}
    return {f"energy/{name}": float(f"{value:.5g}") for name, value in figures.items() if value is not None}


def token_metrics(tokens: Mapping[str, Any] | None) -> dict[str, float | None]:
    """Name the figures of a record's `tokens` block. Its counts are exact, and the rest are rounded."""
    if not tokens:
        return {}
    counts = {f"energy/{name}": tokens[name] for name in TOKEN_COUNTS}
    return counts | {f"energy/{name}": _rounded(tokens[name]) for name in TOKEN_FIGURES}


def reading_key(gpu: int, reading: str) -> str:
    return f"system/energy_gpu_{gpu}/{reading}"


def gpu_tag(gpu: int) -> str:
    """Give the tag that says which GPU the readings under that number are of."""
    return f"energy.gpu_{gpu}"


def is_reading(key: str) -> bool:
    """Whether it is logged by time. A peak is under system/ too, but is a whole-run figure."""
    return key.startswith("system/") and not key.startswith("system/energy_peak/")


def charted_series(metrics: Mapping[str, float], tasks: Iterable[str]) -> dict[str, str]:
    """The keys of the series by step that a report draws, by each task's name as typed, the largest first."""

    def energy_mj(task: str) -> float:
        return metrics.get(f"energy_{task}/unadjusted_mj_per_task", 0) * metrics.get(f"energy_{task}/invocations", 0)

    keys = {found["task"]: key for key in metrics if (found := SERIES.fullmatch(key)) and found["axis"] == "step"}
    spelled = Keys()
    names = {spelled.spelling(task): task for task in tasks}
    return {
        names.get(task, task): keys[task] for task in sorted(keys, key=energy_mj, reverse=True)[:MAX_CHARTED_SERIES]
    }


def _footprint(record: Mapping[str, Any]) -> Mapping[str, Any]:
    return record.get("footprint") or {}


def _rounded(value: float | None) -> float | None:
    # MLflow's tables print every digit that they are given.
    return None if value is None else float(f"{value:.5g}")


def _joined(gpus: list[dict[str, Any]], field: str) -> str | None:
    return ",".join(dict.fromkeys(str(gpu[field]) for gpu in gpus if gpu[field] is not None)) or None
