"""Wraps each kind of function so that the work it does, and only that, is tracked."""

from __future__ import annotations

import inspect
import sys
from collections.abc import AsyncGenerator, Callable, Generator
from types import AsyncGeneratorType, CoroutineType, GeneratorType, SimpleNamespace
from typing import Any, cast

from energy_tracking.integrations import compiling
from energy_tracking.integrations.function import RAISED, TrackedFunction
from energy_tracking.integrations.handle import TrackedCall

_LAZY = (GeneratorType, CoroutineType, AsyncGeneratorType)


class _Untracked:
    """Stands in for a tracked function while torch.compile traces it, and does nothing."""

    def new(self, *_: object) -> None:
        pass

    begin = end = new


_UNTRACKED = cast(TrackedFunction, _Untracked())


def wrap(function: Callable[..., Any], site: TrackedFunction) -> Callable[..., Any]:
    if inspect.isgeneratorfunction(function):
        wrapper = _wrap_generator(function, site)
    elif inspect.isasyncgenfunction(function):
        wrapper = _wrap_async_generator(function, site)
    elif inspect.iscoroutinefunction(function):
        wrapper = _wrap_coroutine(function, site)
    else:
        wrapper = _wrap_function(function, site)
    return compiling.with_own_code(wrapper, getattr(function, "__name__", "wrapper"))


def reach(site: TrackedFunction) -> TrackedFunction:
    """The site as it may be used from here, which differs only under torch.compile."""
    if "torch._dynamo" not in sys.modules:
        return site
    if compiling.is_tracing():
        compiling.note_traced(site.name)
        return _UNTRACKED
    if not compiling.is_watching():
        return site
    methods = {name: compiling.unwatched(getattr(site, name)) for name in ("new", "begin", "end")}
    return cast(TrackedFunction, SimpleNamespace(**methods))


def _wrap_function(function: Callable[..., Any], site: TrackedFunction) -> Callable[..., Any]:
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        here, result = reach(site), RAISED
        here.begin(handle := here.new(args, kwargs))
        try:
            result = function(*args, **kwargs)
        finally:
            lazy = type(result) in _LAZY
            here.end(handle, None if lazy else result, not lazy)
        return _followed(result, site, handle) if lazy and handle else result

    return wrapper


def _wrap_coroutine(
    function: Callable[..., Any], site: TrackedFunction, begun: TrackedCall | None = None
) -> Callable[..., Any]:
    async def wrapper(*args: Any, **kwargs: Any) -> Any:
        await site.begin_async(handle := begun or site.new(args, kwargs))
        result = RAISED
        try:
            result = await function(*args, **kwargs)
        finally:
            lazy = isinstance(result, _LAZY)
            site.end(handle, None if lazy else result, not lazy)
        return _followed(result, site, handle) if lazy else result

    return wrapper


def _wrap_generator(function: Callable[..., Any], site: TrackedFunction) -> Callable[..., Any]:
    def wrapper(*args: Any, **kwargs: Any) -> Generator[Any, Any, Any]:
        generator, handle = function(*args, **kwargs), reach(site).new(args, kwargs)
        return (yield from _iterate(generator, site, handle) if handle else generator)

    return wrapper


def _iterate(
    generator: Generator[Any, Any, Any], site: TrackedFunction, handle: TrackedCall, primed: bool = False
) -> Generator[Any, Any, Any]:
    """One invocation, made of the stretches in which the generator runs. Its consumer's work is not its own."""
    resume: Callable[[Any], Any] = (lambda _: None) if primed else generator.send
    sent, _ = None, handle._watch()
    while True:
        here, result, is_last = reach(site), RAISED, True
        here.begin(handle)
        try:
            result, is_last = resume(sent), False
        except StopIteration as stop:
            result = None
            return stop.value
        finally:
            here.end(handle, result, is_last)
        try:
            resume, sent = generator.send, (yield result)
        except GeneratorExit:
            handle._is_over = True
            generator.close()
            raise
        except BaseException as error:
            resume, sent = generator.throw, error


def _wrap_async_generator(
    function: Callable[..., Any], site: TrackedFunction, begun: TrackedCall | None = None
) -> Callable[..., Any]:
    async def wrapper(*args: Any, **kwargs: Any) -> AsyncGenerator[Any, Any]:
        generator, handle = function(*args, **kwargs), (begun or site.new(args, kwargs))._watch()
        resume, sent = generator.asend, None
        while True:
            await site.begin_async(handle)
            result, is_last = RAISED, True
            try:
                result, is_last = await resume(sent), False
            except StopAsyncIteration:
                result = None
                return
            finally:
                site.end(handle, result, is_last)
            try:
                resume, sent = generator.asend, (yield result)
            except GeneratorExit:
                handle._is_over = True
                await generator.aclose()
                raise
            except BaseException as error:
                resume, sent = generator.athrow, error

    return wrapper


def _followed(result: Any, site: TrackedFunction, handle: TrackedCall) -> Any:
    """The rest of a call that has returned its work undone, as another decorator around a generator does."""
    if isinstance(result, CoroutineType):
        return _wrap_coroutine(lambda: result, site, handle)()
    if isinstance(result, AsyncGeneratorType):
        return _wrap_async_generator(lambda: result, site, handle)()
    if inspect.isawaitable(result):  # made by types.coroutine, and a plain generator could not be awaited
        return result
    primed = inspect.getgeneratorstate(result) == inspect.GEN_SUSPENDED
    followed = _iterate(result, site, handle, primed)
    if primed:  # so that it too can be sent a value at once
        next(followed)
    return followed
