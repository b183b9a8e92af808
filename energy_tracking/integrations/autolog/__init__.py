"""`autolog`. It imports no framework: each is hooked when the job imports it, or at once if it has."""

from __future__ import annotations

import functools
import importlib
import weakref
from collections.abc import Callable
from typing import Any

import wrapt
from typing_extensions import Unpack

from energy_tracking.errors import warn_and_continue, warn_once
from energy_tracking.integrations import compiling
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
# These optimisers break a compiled graph themselves, so our hook may too. Any other may be wanted in one piece.
GRAPH_BREAKERS = ("adadelta", "adagrad", "adam", "adamax", "adamw", "asgd", "nadam", "radam", "rmsprop", "rprop", "sgd")

_undo: list[Callable[[], object]] = []
_added: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()  # each Trainer's callback, if it is ours
_turn = 0  # an import hook cannot be taken back, so one from an earlier turn does nothing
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
    """From here on, track every Lightning and Hugging Face Trainer, and any plain PyTorch loop.

    A plain loop is the task `train`, from one `optimizer.step()` to the next. What has a callback or a decorator of
    its own is left to that. `disable=True` undoes it. The options are described in docs/options.md.
    """
    if check_switch("disable", disable):
        return _disable()
    checked, _ = Options.checked(**options), PowerLimitOptions.checked(power_limit, max_slowdown)
    every_n_steps = (
        log_every_n_steps if log_every_n_steps is None else check_count("log_every_n_steps", log_every_n_steps)
    )
    keywords: dict[str, Any] = {"breakdown": check_switch("breakdown", breakdown), "log_every_n_steps": every_n_steps}
    keywords |= {"power_limit": power_limit, "max_slowdown": max_slowdown, **options}
    _disable()
    _undo.append(_take_callbacks_back)
    for namespace in ("lightning.pytorch", "pytorch_lightning"):
        _when_imported(f"{namespace}.trainer.trainer", _patch, LIGHTNING_CALLS, "integrations.lightning", keywords)
    _when_imported("transformers.trainer", _patch, HUGGING_FACE_CALLS, "transformers", keywords)
    _when_imported("torch.optim.optimizer", _hook_optimizers, checked)
    _when_imported("torch", _start_reading, checked)


def _disable() -> None:
    global _turn
    _turn += 1
    while _undo:
        _undo.pop()()


def _when_imported(name: str, hook: Callable[..., None], *arguments: Any) -> None:
    def hook_if_wanted(module: Any, turn: int = _turn) -> None:
        try:
            if turn == _turn:
                hook(module, *arguments)
        except Exception as error:
            warn_and_continue(error, f"hooking {name}")

    wrapt.register_post_import_hook(hook_if_wanted, name)


def _start_reading(torch: Any, options: Options) -> None:
    """Read the job's GPUs from now on, so that the quiet before its first step costs no wait."""
    if not (is_disabled() or process.is_starting_as_child()):
        importlib.import_module("energy_tracking.runs.session").current().gpus.watch(options.devices)


def _patch(module: Any, calls: tuple[str, ...], ours: str, keywords: dict[str, Any]) -> None:
    def with_callback(original: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(original)
        def call(trainer: Any, *args: Any, **kwargs: Any) -> Any:
            try:
                kind, callbacks = importlib.import_module(f"energy_tracking.{ours}").EnergyCallback, _callbacks(trainer)
                if not any(isinstance(each, kind) for each in callbacks):
                    _added[trainer] = kind(**keywords)
                    # Lightning's checkpoints must come after it, and Hugging Face's flow and trackers before it.
                    callbacks.insert(0 if calls is LIGHTNING_CALLS else len(callbacks), _added[trainer])
                    if calls is HUGGING_FACE_CALLS:  # which has missed that hook
                        _added[trainer].on_init_end(trainer.args, trainer.state, trainer.control)
            except Exception as error:
                warn_and_continue(error, "adding the callback")
            return original(trainer, *args, **kwargs)

        return call

    for name in calls:
        original = getattr(module.Trainer, name)
        setattr(module.Trainer, name, with_callback(original))
        _undo.append(functools.partial(setattr, module.Trainer, name, original))


def _callbacks(trainer: Any) -> list[Any]:
    return getattr(trainer, "callback_handler", trainer).callbacks  # type: ignore[no-any-return]


def _take_callbacks_back() -> None:
    while _added:
        trainer, callback = _added.popitem()
        _callbacks(trainer)[:] = [each for each in _callbacks(trainer) if each is not callback]


def _hook_optimizers(module: Any, options: Options) -> None:
    @functools.cache
    def loop() -> Any:  # made at the first step, as torch is still being imported now
        made = importlib.import_module(f"{__name__}.loop").Loop(options)
        _undo.append(made.close)
        return made

    def follow(optimizer: Any) -> None:
        loop().after_step(optimizer)

    def after_step(optimizer: Any, *_: object) -> None:
        global _missed_steps
        if compiling.is_tracing() and type(optimizer).__module__.removeprefix("torch.optim.") not in GRAPH_BREAKERS:
            _missed_steps = True
        else:
            compiling.unwatched(follow)(optimizer)

    _undo.append(module.register_optimizer_step_post_hook(after_step).remove)


def _warn_of_missed_steps() -> None:
    current = importlib.import_module("energy_tracking.runs.session").existing() if _missed_steps else None
    if _missed_steps and not (current and current.recorders.all):
        warn_once(
            "autolog tracked nothing, as the optimiser's step ran inside torch.compile, where it cannot be timed. "
            "Put @track_energy outside the compiled step."
        )


process.when_main_ends(_warn_of_missed_steps)
