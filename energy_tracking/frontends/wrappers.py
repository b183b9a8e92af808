"""Wraps each kind of function so that the work it does, and only that, runs inside a context."""

from __future__ import annotations

import inspect
import sys
from collections.abc import AsyncGenerator, Callable, Generator
from contextlib import AbstractContextManager
from typing import Any, Protocol

from energy_tracking.capture.timeline import NOTHING, Tally

compiled: dict[str, bool] = {}  # the tasks that were called inside torch.compile, which can trace a write to a dict


class Outcome(Protocol):
    result: Any


class Site(Protocol):
    name: str

    def tally(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tally:
        """What a call with these arguments adds to the task."""

    def stretch(self, tally: Tally) -> AbstractContextManager[Outcome, None]:
        """The context for a call, or for one resumption of a generator."""


def wrap(function: Callable[..., Any], site: Site) -> Callable[..., Any]:
    if inspect.isgeneratorfunction(function):
        return _wrap_generator(function, site)
    if inspect.isasyncgenfunction(function):
        return _wrap_async_generator(function, site)
    return (_wrap_coroutine if inspect.iscoroutinefunction(function) else _wrap_function)(function, site)


def is_compiling() -> bool:
    return "torch._dynamo" in sys.modules and bool(sys.modules["torch"].compiler.is_dynamo_compiling())


def _wrap_function(function: Callable[..., Any], site: Site) -> Callable[..., Any]:
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if is_compiling():
            compiled[site.name] = True
            return function(*args, **kwargs)
        with site.stretch(site.tally(args, kwargs)) as stretch:
            stretch.result = function(*args, **kwargs)
            return stretch.result

    return wrapper


def _wrap_coroutine(function: Callable[..., Any], site: Site) -> Callable[..., Any]:
    async def wrapper(*args: Any, **kwargs: Any) -> Any:
        with site.stretch(site.tally(args, kwargs)) as stretch:
            stretch.result = await function(*args, **kwargs)
            return stretch.result

    return wrapper


def _wrap_generator(function: Callable[..., Any], site: Site) -> Callable[..., Any]:
    """One invocation, made of the stretches in which the generator runs. Its consumer's work is not its own."""

    def wrapper(*args: Any, **kwargs: Any) -> Generator[Any, Any, Any]:
        generator, tally = function(*args, **kwargs), site.tally(args, kwargs)
        resume, sent = generator.send, None
        while True:
            with site.stretch(tally) as stretch:
                try:
                    stretch.result = resume(sent)
                except StopIteration as stop:
                    return stop.value
            tally = NOTHING
            try:
                resume, sent = generator.send, (yield stretch.result)
            except GeneratorExit:
                generator.close()
                raise
            except BaseException as error:
                resume, sent = generator.throw, error

    return wrapper


def _wrap_async_generator(function: Callable[..., Any], site: Site) -> Callable[..., Any]:
    async def wrapper(*args: Any, **kwargs: Any) -> AsyncGenerator[Any, Any]:
        generator, tally = function(*args, **kwargs), site.tally(args, kwargs)
        resume, sent = generator.asend, None
        while True:
            with site.stretch(tally) as stretch:
                try:
                    stretch.result = await resume(sent)
                except StopAsyncIteration:
                    return
            tally = NOTHING
            try:
                resume, sent = generator.asend, (yield stretch.result)
            except GeneratorExit:
                await generator.aclose()
                raise
            except BaseException as error:
                resume, sent = generator.athrow, error

    return wrapper
