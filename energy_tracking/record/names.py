"""Task names, and what they say of a task. A function named like a Lightning stage is stored apart from that stage."""

from __future__ import annotations

import re
from collections.abc import Container

CHECKPOINT = "checkpoint"
STAGES = ("train", "validation", "sanity_check", "test", "predict", CHECKPOINT)
_FUNCTION = "function."

_TRAINING_WORDS = {"train", "training", "fit", "finetune", "finetuning", "pretrain", "pretraining"}
_EVALUATION_WORDS = {
    *("val", "valid", "validate", "validating", "validation", "sanity"),
    *("eval", "evaluate", "evaluating", "evaluation", "test", "testing"),
    *("predict", "predicting", "prediction", "infer", "inference"),
}
_CHECKPOINT_WORDS = {"checkpoint", "checkpoints", "checkpointing", "ckpt", "save", "saving"}
_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")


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


def is_training(name: str) -> bool:
    """Say whether the name is one for training, such as `train_step` or `Trainer.fit`."""
    return _kind(name) == "training"


def is_evaluation(name: str) -> bool:
    """Say whether the name is one for running a model without training it, such as `val_step` or `predict`."""
    return _kind(name) == "evaluation"


def is_checkpoint(name: str) -> bool:
    """Say whether the name is one for saving a model, such as `save_checkpoint`."""
    return _kind(name) == "checkpoint"


def _kind(name: str) -> str | None:
    """Tell the kind of a task from the whole words of its name, or return None where they do not say.

    The last part of a dotted name that says anything decides, so `test_model.train_step` trains. Within that
    part the first such word decides, so `train_and_evaluate` trains and `evaluate_checkpoint` evaluates.
    """
    for part in reversed(name.split(".")):
        for word in map(str.lower, _WORD.findall(part)):
            if word in _TRAINING_WORDS:
                return "training"
            if word in _EVALUATION_WORDS:
                return "evaluation"
            if word in _CHECKPOINT_WORDS:
                return "checkpoint"
    return None


def cleaned(qualname: str) -> str:
    return qualname.replace("<locals>.", "").replace("<lambda>", "lambda")
