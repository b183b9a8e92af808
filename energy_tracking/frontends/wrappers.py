"""Wraps each kind of function so that the work it does, and only that, is tracked."""

from __future__ import annotations

import inspect
import sys
from collections.abc import AsyncGenerator, Callable, Generator
from types import AsyncGeneratorType, CoroutineType, GeneratorType, SimpleNamespace
from typing import Any, Protocol

from energy_tracking.capture.timeline import NOTHING, Tally
from energy_tracking.frontends import compiling

RAISED = object()  # in place of a result


class Site(Protocol):
    """One tracked function or block."""

    name: str

    def tally(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tally:
        """What a call with these arguments adds to the task."""

    def begin(self) -> Any:
        """Starts a call, or one resumption of a generator, and returns what `end` needs."""

    def end(self, begun: Any, tally: Tally, result: object) -> None: ...


class _Untracked:
    name = ""

    def tally(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tally:
        return NOTHING

    def begin(self) -> None:
        pass

    def end(self, begun: Any, tally: Tally, result: object) -> None:
        pass


_UNTRACKED = _Untracked()


def wrap(function: Callable[..., Any], site: Site) -> Callable[..., Any]:
    if inspect.isgeneratorfunction(function):
        wrapper = _wrap_generator(function, site)
    elif inspect.isasyncgenfunction(function):
        wrapper = _wrap_async_generator(function, site)
    elif inspect.iscoroutinefunction(function):
        wrapper = _wrap_coroutine(function, site)
    else:
        wrapper = _wrap_function(function, site)
    return compiling.with_own_code(wrapper, getattr(function, "__name__", "wrapper"))


def reach(site: Site) -> Site:
    """The site as it may be used from here, which differs only under torch.compile."""
    if "torch._dynamo" not in sys.modules:
        return site
    if compiling.is_tracing():
        compiling.traced[site.name] = True
        return _UNTRACKED
    if not compiling.is_watching():
        return site
    methods = {name: compiling.unwatched(getattr(site, name)) for name in ("tally", "begin", "end")}
    return SimpleNamespace(name=site.name, **methods)


def _wrap_function(function: Callable[..., Any], site: Site) -> Callable[..., Any]:
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        here = reach(site)
        tally, begun, result = here.tally(args, kwargs), here.begin(), RAISED
        try:
            result = function(*args, **kwargs)
        finally:
            lazy = isinstance(result, _LAZY)
            here.end(begun, tally, None if lazy else result)
        return _followed(result, site) if lazy and here is not _UNTRACKED else result

    return wrapper


def _wrap_coroutine(function: Callable[..., Any], site: Site, counted: bool = True) -> Callable[..., Any]:
    async def wrapper(*args: Any, **kwargs: Any) -> Any:
        tally, begun, result = site.tally(args, kwargs) if counted else NOTHING, site.begin(), RAISED
        try:
            result = await function(*args, **kwargs)
        finally:
            lazy = isinstance(result, _LAZY)
            site.end(begun, tally, None if lazy else result)
        return _followed(result, site) if lazy else result

    return wrapper


def _wrap_generator(function: Callable[..., Any], site: Site) -> Callable[..., Any]:
    def wrapper(*args: Any, **kwargs: Any) -> Generator[Any, Any, Any]:
        return (yield from _iterate(function(*args, **kwargs), site, reach(site).tally(args, kwargs)))

    return wrapper


def _iterate(
    generator: Generator[Any, Any, Any], site: Site, tally: Tally, primed: bool = False
) -> Generator[Any, Any, Any]:
    """One invocation, made of the stretches in which the generator runs. Its consumer's work is not its own."""
    resume: Callable[[Any], Any] = (lambda _: None) if primed else generator.send
    sent = None
    while True:
        here = reach(site)
        begun, result = here.begin(), RAISED
        try:
            result = resume(sent)
        except StopIteration as stop:
            result = None
            return stop.value
        finally:
            here.end(begun, tally, result)
        tally = NOTHING
        try:
            resume, sent = generator.send, (yield result)
        except GeneratorExit:
            generator.close()
            raise
        except BaseException as error:
            resume, sent = generator.throw, error


def _wrap_async_generator(function: Callable[..., Any], site: Site, counted: bool = True) -> Callable[..., Any]:
    async def wrapper(*args: Any, **kwargs: Any) -> AsyncGenerator[Any, Any]:
        generator, tally = function(*args, **kwargs), site.tally(args, kwargs) if counted else NOTHING
        resume, sent = generator.asend, None
        while True:
            begun, result = site.begin(), RAISED
            try:
                result = await resume(sent)
            except StopAsyncIteration:
                result = None
                return
            finally:
                site.end(begun, tally, result)
            tally = NOTHING
            try:
                resume, sent = generator.asend, (yield result)
            except GeneratorExit:
                await generator.aclose()
                raise
            except BaseException as error:
                resume, sent = generator.athrow, error

    return wrapper


_LAZY = (GeneratorType, CoroutineType, AsyncGeneratorType)


def _followed(result: Any, site: Site) -> Any:
    """The rest of a call that has returned its work undone, as another decorator around a generator does."""
    if isinstance(result, CoroutineType):
        return _wrap_coroutine(lambda: result, site, counted=False)()
    if isinstance(result, AsyncGeneratorType):
        return _wrap_async_generator(lambda: result, site, counted=False)()
    if inspect.isawaitable(result):  # made by types.coroutine, and a plain generator could not be awaited
        return result
    primed = inspect.getgeneratorstate(result) == inspect.GEN_SUSPENDED
    followed = _iterate(result, site, NOTHING, primed)
    if primed:  # so that it too can be sent a value at once
        next(followed)
    return followed
