"""`autolog`. It imports no framework: each is hooked when the job imports it, or at once if it has."""

from __future__ import annotations

import functools
import importlib
import math
import weakref
from typing import Any

from typing_extensions import Unpack

from energy_tracking.errors import surviving, warn_once
from energy_tracking.integrations import compiling
from energy_tracking.integrations.autolog.patches import Patches
from energy_tracking.options import (
    Keywords,
    Options,
    PowerLimitOptions,
    check_count,
    check_switch,
    is_disabled,
    lists_options,
)
from energy_tracking.runtime import process

LIGHTNING_CALLS, HUGGING_FACE_CALLS = ("fit", "validate", "test", "predict"), ("train", "evaluate", "predict")
# Each Trainer's module, its calls, and our module that has its callback.
TRAINERS = {
    "lightning.pytorch.trainer.trainer": (LIGHTNING_CALLS, "integrations.lightning"),
    "pytorch_lightning.trainer.trainer": (LIGHTNING_CALLS, "integrations.lightning"),
    "transformers.trainer": (HUGGING_FACE_CALLS, "transformers"),
}
# These optimisers break a compiled graph themselves, so our hook may too. Any other may be wanted in one piece.
GRAPH_BREAKERS = ("adadelta", "adagrad", "adam", "adamax", "adamw", "asgd", "nadam", "radam", "rmsprop", "rprop", "sgd")

_patches = Patches()
_added: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()  # each Trainer's callback, if it is ours
_trainers_at_work: list[Any] = []
_missed_steps = False


@lists_options
def autolog(
    *,
    disable: bool = False,
    breakdown: bool = False,
    log_every_n_steps: int | None = None,
    power_limit: float | str | None = None,
    max_slowdown: float = 0.05,
    **options: Unpack[Keywords],
) -> None:
    """From here on, track every Lightning and Hugging Face Trainer, any plain PyTorch loop, and every `generate`.

    What has a callback or a decorator of its own is left to that. The other options are those of the callback.

    A plain loop has the tasks `train`, `validation` and `checkpoint`. Its total runs from its first step to the end of
    the MLflow run, the notebook's cell or the process. It counts no samples if it has no DataLoader, or takes over 16
    steps on one batch. These are not taken for evaluation: gradients turned off in every step, or for under a tenth of
    a step, and `eval()` on a model that no optimiser trains. What a compiled function does with those is not seen.

    Args:
        disable: Undo an earlier call.
    """
    global _patches
    if check_switch("disable", disable):
        return _patches.undo()
    checked, wish = Options.checked(**options), PowerLimitOptions.checked(power_limit, max_slowdown)
    if log_every_n_steps is not None:
        check_count("log_every_n_steps", log_every_n_steps)
    keywords: dict[str, Any] = {
        "breakdown": check_switch("breakdown", breakdown),
        "log_every_n_steps": log_every_n_steps,
    }
    keywords |= {"power_limit": power_limit, "max_slowdown": max_slowdown, **options}
    _patches.undo()
    _patches = patches = Patches()
    patches.on_undo(_take_callbacks_back)
    for name, (calls, ours) in TRAINERS.items():
        patches.when_imported(name, functools.partial(_patch_trainer, patches, calls, ours, keywords))
    hook_optimizers = functools.partial(_hook_optimizers, patches, checked, wish, log_every_n_steps, breakdown)
    patches.when_imported("torch.optim.optimizer", hook_optimizers)
    patches.when_imported("transformers.generation.utils", lambda module: _track_generate(patches, checked))
    patches.when_imported("torch", lambda torch: _start_reading(checked))


def _start_reading(options: Options) -> None:
    """Read the job's GPUs from now on, so that the quiet before its first step costs no wait."""
    if not (is_disabled() or process.is_starting_as_child()):
        importlib.import_module("energy_tracking.runs.session").current().gpus.watch(options.devices)


def _track_generate(patches: Patches, options: Options) -> None:
    hooks = importlib.import_module("energy_tracking.integrations.generation.hooks")
    hooks.track_all(options)
    patches.on_undo(functools.partial(hooks.track_all, None))


def _patch_trainer(patches: Patches, calls: tuple[str, ...], ours: str, keywords: dict[str, Any], module: Any) -> None:
    def add_callback(trainer: Any) -> None:
        kind, callbacks = importlib.import_module(f"energy_tracking.{ours}").EnergyCallback, _callbacks(trainer)
        if not any(isinstance(each, kind) for each in callbacks):
            _added[trainer] = kind(**keywords)
            # Lightning's checkpoints must come after it, and Hugging Face's flow and trackers before it.
            callbacks.insert(0 if calls is LIGHTNING_CALLS else len(callbacks), _added[trainer])
            if calls is HUGGING_FACE_CALLS:  # which has missed that hook
                _added[trainer].on_init_end(trainer.args, trainer.state, trainer.control)

    def with_callback(original: Any, trainer: Any, *args: Any, **kwargs: Any) -> Any:
        with surviving("adding the callback"):
            add_callback(trainer)
        _trainers_at_work.append(trainer)
        try:
            return original(trainer, *args, **kwargs)
        finally:
            _trainers_at_work.remove(trainer)

    for name in calls:
        patches.wrap(module.Trainer, name, with_callback, is_brief=False)


def _callbacks(trainer: Any) -> list[Any]:
    return getattr(trainer, "callback_handler", trainer).callbacks  # type: ignore[no-any-return]


def _take_callbacks_back() -> None:
    while _added:
        trainer, callback = _added.popitem()
        _callbacks(trainer)[:] = [each for each in _callbacks(trainer) if each is not callback]


def _hook_optimizers(
    patches: Patches, options: Options, wish: PowerLimitOptions, every_n_steps: int | None, breakdown: bool, module: Any
) -> None:
    @functools.cache
    def hooks() -> Any:  # not made at once, as torch is still being imported
        kind = importlib.import_module(f"{__name__}.hooks").Hooks
        return kind(options, wish, every_n_steps, breakdown, patches)

    def around_making(original: Any, optimizer: Any, *args: Any, **kwargs: Any) -> None:
        original(optimizer, *args, **kwargs)
        if not _trainers_at_work:
            hooks().made(optimizer)

    def follow(optimizer: Any) -> None:
        hooks().stepped(optimizer)

    def after_step(optimizer: Any, *_: object) -> None:
        global _missed_steps
        if compiling.is_tracing() and type(optimizer).__module__.removeprefix("torch.optim.") not in GRAPH_BREAKERS:
            _missed_steps = True
        else:
            compiling.unwatched(follow)(optimizer)

    patches.wrap(module.Optimizer, "__init__", around_making)
    patches.on_undo(module.register_optimizer_step_post_hook(after_step).remove)


def _warn_of_missed_steps() -> None:
    current = importlib.import_module("energy_tracking.runs.session").existing() if _missed_steps else None
    timelines = current.recorders.calls.timelines if current else ()
    if _missed_steps and not any(math.isfinite(each.ended_s) for each in timelines):
        warn_once(
            "autolog tracked nothing, as the optimiser's step ran inside torch.compile, where it cannot be timed. "
            "Put @track_energy outside the compiled step."
        )


process.when_main_ends(_warn_of_missed_steps)
