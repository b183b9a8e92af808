"""`track_energy`, as a decorator and as a context manager, and `flush`."""

from __future__ import annotations

import contextlib
import functools
import inspect
import math
import sys
import threading
from collections.abc import Callable
from typing import Any, TypeVar, cast, overload

from typing_extensions import Unpack

from energy_tracking import session
from energy_tracking.analysis.flags import Flags, flag
from energy_tracking.capture.timeline import Tally
from energy_tracking.engine.calls import Call
from energy_tracking.engine.task import Task
from energy_tracking.errors import absorb, warn_once
from energy_tracking.frontends import compiling, wrappers
from energy_tracking.options import (
    Keywords,
    Options,
    check_function,
    check_text,
    count_samples,
    is_disabled,
    lists_options,
)
from energy_tracking.record.merge import Record, merge
from energy_tracking.record.names import cleaned, stored_name
from energy_tracking.runtime import process

F = TypeVar("F", bound=Callable[..., Any])
BLOCK_NAME = "block"

_Begun = tuple[session.Session, Call]


@overload
def track_energy(function: F, /) -> F: ...
@overload
def track_energy(
    *,
    name: str | None = ...,
    synchronize: Callable[[Any], object] | None = ...,
    **options: Unpack[Keywords],
) -> Tracking: ...
@lists_options
def track_energy(
    function: Any = None,
    /,
    *,
    name: str | None = None,
    synchronize: Callable[[Any], object] | None = None,
    **options: Unpack[Keywords],
) -> Any:
    """Track the GPU energy of each call of a function, or of each pass through a `with` block.

    The first call waits for the GPU's idle power. `flush()`, or the end of the process, waits for it again and logs the
    figures. The options are described in docs/options.md.
    """
    if function is None and compiling.is_tracing():
        compiling.traced[name or BLOCK_NAME] = True
        return contextlib.nullcontext()
    tracking = Tracking(
        check_text("name", name), Options.checked(**options), check_function("synchronize", synchronize)
    )
    return tracking if function is None else tracking(function)


def flush() -> Record:
    """Measure the closing idle, log the figures, and return the record of the run that was used last."""
    flags = _warn_of_compiled()
    try:
        runs = current.flush(flags=flags) if (current := session.existing()) else []
    except Exception as error:
        absorb(error, "flushing")
        runs = []
    for run in runs:
        run.enforce_strict()
    return runs[-1].record if runs else merge([])


class Tracking:
    """What `track_energy(...)` returns: a decorator, and a context manager."""

    def __init__(self, name: str | None, options: Options, synchronize: Callable[[Any], object] | None) -> None:
        self._name, self._options, self._synchronize = name, options, synchronize
        self._blocks: dict[int, list[Callable[[object], None]]] = {}  # what ends each open one, by thread

    def __call__(self, function: F) -> F:
        if isinstance(function, staticmethod | classmethod):
            return cast(F, type(function)(self(function.__func__)))
        if not callable(function):
            raise TypeError(f"track_energy takes a function, not {function!r}. Give options by keyword, as in name=...")
        named = function.func if isinstance(function, functools.partial) else function
        name = self._name or cleaned(getattr(named, "__qualname__", type(named).__qualname__))
        site = _Site(name, self._options, self._synchronize)
        # Only a function's attributes are copied: those of a module or a class are its innards.
        copied = functools.WRAPPER_UPDATES if inspect.isfunction(function) else ()
        return cast(F, functools.update_wrapper(wrappers.wrap(function, site), function, updated=copied))

    def __enter__(self) -> None:
        site = wrappers.reach(_Site(self._name or BLOCK_NAME, self._options, self._synchronize))
        tally = site.tally((), {})
        self._blocks.setdefault(threading.get_ident(), []).append(functools.partial(site.end, site.begin(), tally))

    def __exit__(self, raised: object = None, *_: object) -> None:
        # A generator can enter a block on one thread and leave it on another.
        blocks = self._blocks.get(threading.get_ident()) or next(filter(None, self._blocks.values()))
        blocks.pop()(None if raised is None else wrappers.RAISED)


class _Site:
    """One tracked function or block. Its own failures stay out of the job."""

    def __init__(self, name: str, options: Options, synchronize: Callable[[Any], object] | None) -> None:
        self.name, self.synchronize = name, synchronize
        self.task = Task(stored_name(name), options)
        self.disabled = is_disabled()
        samples = math.nan if self.disabled or options.samples is None else options.samples
        self._fixed = None if callable(samples) else (1, samples, math.nan, math.nan)

    def tally(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tally:
        return self._fixed or (1, count_samples(self.task.options, args, kwargs), math.nan, math.nan)

    def begin(self) -> _Begun | None:
        try:
            if self.disabled or not (current := session.existing() or _new_session()):
                return None
            return (current, call) if (call := current.begin(self.task)) else None
        except Exception as error:
            absorb(error, f"starting {self.name!r}", strict=self.task.options.strict)
            return None

    def end(self, begun: _Begun | None, tally: Tally, result: object) -> None:
        if begun is None:
            return
        current, call = begun
        if current is not session.existing():  # as in a child that was forked meanwhile
            return
        try:
            try:
                if self.synchronize and result is not wrappers.RAISED:
                    self.synchronize(result)
            finally:
                current.end(call, tally, raised=result is wrappers.RAISED and process.is_failure(sys.exc_info()[1]))
        except Exception as error:
            absorb(error, f"ending {self.name!r}", strict=self.task.options.strict and result is not wrappers.RAISED)


def _new_session() -> session.Session | None:
    """None in a DataLoader worker, whose calls are no GPU work and must not start runs of their own."""
    data = sys.modules.get("torch.utils.data")
    return None if is_disabled() or (data and data.get_worker_info()) else session.current()


def _warn_of_compiled() -> Flags:
    flags: Flags = {}
    while compiling.traced and not is_disabled():
        flags = flag("task_compiled", task=compiling.traced.popitem()[0])
        warn_once(flags["task_compiled"])
    return flags


process.at_exit(_warn_of_compiled)
