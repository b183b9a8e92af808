"""`track_energy`, as a decorator and as a context manager, with `flush` and `snapshot`."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar, cast, overload

from typing_extensions import Unpack

from energy_tracking.analysis.flags import Flags, flag
from energy_tracking.analysis.recent import KEPT_S
from energy_tracking.errors import MeasurementError, RepeatError, warn_and_continue, warn_once
from energy_tracking.integrations import compiling, wrappers
from energy_tracking.integrations.function import RAISED, TrackedFunction
from energy_tracking.integrations.handle import TrackedCall
from energy_tracking.integrations.showing import shown_once
from energy_tracking.options import (
    Keywords,
    Options,
    check_amount,
    check_function,
    check_switch,
    check_text,
    is_disabled,
    lists_options,
)
from energy_tracking.record.merge import Record, merge
from energy_tracking.record.names import cleaned
from energy_tracking.recorder.calls import enclosing_calls
from energy_tracking.recorder.recorders import UPDATES_S
from energy_tracking.runs import live, session
from energy_tracking.runtime import process

F = TypeVar("F", bound=Callable[..., Any])
BLOCK_NAME = "block"


@overload
def track_energy(function: F, /) -> F: ...
@overload
def track_energy(
    *,
    name: str | None = ...,
    synchronize: Callable[[Any], object] | None = ...,
    wait: bool = ...,
    **options: Unpack[Keywords],
) -> Tracking: ...
@lists_options
def track_energy(
    function: Any = None,
    /,
    *,
    name: str | None = None,
    synchronize: Callable[[Any], object] | None = None,
    wait: bool = True,
    **options: Unpack[Keywords],
) -> Any:
    """Track the GPU energy of each call of a function, or of each pass through a `with` block.

    The first call waits for the GPU's idle power. `flush()`, or the end of the process, waits for it again and logs the
    figures. A block gives a handle, with the call's own result. A coroutine is tracked while it is awaited, and a
    generator only while it runs. A process may have 1,000 names. The shared options are in docs/reference.md.

    Args:
        name: The task's name. By default, the function's.
        synchronize: A function of the call's result, which waits for GPU work that torch's current stream cannot see.
        wait: Whether to pause for idle power. If not, it is learned when the GPU happens to be quiet.
    """
    if function is None and compiling.is_tracing():
        compiling.note_traced(name or BLOCK_NAME)
        return _UntrackedBlock()
    checked = Options.checked(**options)
    if not check_switch("wait", wait):
        checked = replace(checked, idle=replace(checked.idle, waits=False))
    tracking = Tracking(check_text("name", name), checked, check_function("synchronize", synchronize))
    return tracking if function is None else tracking(function)


def flush(*, reset: bool = False) -> Record:
    """Measure the closing idle, log the figures, and return the record of the run that this thread used last.

    The main thread flushes every run, and another thread its own. While other threads or coroutines are making calls on
    a GPU, it takes no idle there, and gives the figures of the calls that have finished. With `reset`, the next record
    holds only what comes after. The record's table is printed once: by you, or else when you let go of the record.
    """
    flags, reset = _warn_of_compiled(), check_switch("reset", reset)
    try:
        if current := session.existing():
            return shown_once(functools.partial(current.flush, reset=reset, flags=flags))
        return merge([])
    except (MeasurementError, RepeatError):  # under `strict`
        raise
    except Exception as error:
        warn_and_continue(error, "flushing")
        return merge([])


def snapshot(last_s: float = 60.0) -> Record:
    """A record of the calls that finished in the last `last_s` seconds, up to an hour, and of all the energy meanwhile.

    It waits for nothing, logs nothing, and leaves the measurement running.
    """
    if not 0 < check_amount("last_s", last_s) <= KEPT_S:
        raise ValueError(f"last_s={last_s!r} is not valid. Give a number of seconds above 0, up to {KEPT_S:,.0f}.")
    try:
        gpus = current.live(current.clock.now() - UPDATES_S - last_s) if (current := session.existing()) else []
        return merge(live.as_segments(gpus))
    except Exception as error:
        warn_and_continue(error, "taking a snapshot")
        return merge([])


class _UntrackedBlock:
    """Not a `nullcontext`: dynamo fails on one that has a value, if the graph breaks inside it."""

    def __enter__(self) -> TrackedCall:
        return TrackedCall()

    def __exit__(self, *_: object) -> None:
        pass


class Tracking:
    """What `track_energy(...)` returns: a decorator, and a context manager that gives the call's handle."""

    def __init__(self, name: str | None, options: Options, synchronize: Callable[[Any], object] | None) -> None:
        self._name, self._options, self._synchronize = name, options, synchronize
        self._blocks: dict[TrackedCall, TrackedFunction] = {}  # the open ones

    def __call__(self, function: F) -> F:
        if isinstance(function, staticmethod | classmethod):
            return cast(F, type(function)(self(function.__func__)))
        if not callable(function):
            raise TypeError(f"track_energy takes a function, not {function!r}. Give options by keyword, as in name=...")
        named = function.func if isinstance(function, functools.partial) else function
        name = self._name or cleaned(getattr(named, "__qualname__", type(named).__qualname__))
        site = TrackedFunction(name, self._options, self._synchronize)
        # Only a function's attributes are copied: those of a module or a class are its innards.
        copied = functools.WRAPPER_UPDATES if inspect.isfunction(function) else ()
        return cast(F, functools.update_wrapper(wrappers.wrap(function, site), function, updated=copied))

    def __enter__(self) -> TrackedCall:
        site = wrappers.reach(TrackedFunction(self._name or BLOCK_NAME, self._options, self._synchronize))
        site.begin(handle := (site.new() or TrackedCall())._watch())
        self._blocks[handle] = site
        return handle

    def __exit__(self, raised: object = None, *_: object) -> None:
        handle, *others = list(self._blocks)
        handle = self._innermost() if others else handle
        self._blocks.pop(handle).end(handle, None if raised is None else RAISED)

    async def __aenter__(self) -> TrackedCall:
        site = TrackedFunction(self._name or BLOCK_NAME, self._options, self._synchronize)
        await site.begin_async(handle := site.new()._watch())
        self._blocks[handle] = site
        return handle

    async def __aexit__(self, raised: object = None, *_: object) -> None:
        self.__exit__(raised)

    def _innermost(self) -> TrackedCall:
        """A generator can enter a block on one thread and leave it on another."""
        own = (call.handle for call in enclosing_calls() if call.handle in self._blocks)
        return cast(TrackedCall, next(own, None) or list(self._blocks)[-1])


def _warn_of_compiled() -> Flags:
    flags: Flags = {}
    for task in () if is_disabled() else compiling.take_traced():
        flags = flag("task_compiled", task=task)
        warn_once(flags["task_compiled"])
    return flags


process.at_exit(_warn_of_compiled)
