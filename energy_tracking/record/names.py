"""Task names. A function that is named like a Lightning stage is stored apart from that stage."""

from __future__ import annotations

from collections.abc import Container

CHECKPOINT = "checkpoint"
STAGES = ("train", "validation", "sanity_check", "test", "predict", CHECKPOINT)
_FUNCTION = "function."


def stored_name(name: str) -> str:
    """The name in segments of a task that is not a Lightning stage."""
    return _FUNCTION + name if name in STAGES else name


def shown_name(stored: str, run_tasks: Container[str]) -> str:
    """The name in records and trackers. A function keeps its own unless the run has that stage too."""
    bare = stored.removeprefix(_FUNCTION)
    return bare if bare in STAGES and bare not in run_tasks else stored


def is_step(name: str) -> bool:
    """Whether the task is a Trainer's batch, a phase of one, or a function that is named for a step."""
    return name.partition(".")[0] in STAGES or name.endswith("step")


def cleaned(qualname: str) -> str:
    return qualname.replace("<locals>.", "").replace("<lambda>", "lambda")
