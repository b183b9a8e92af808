"""Keeps torch.compile and the tracking code out of each other's way."""

from __future__ import annotations

import sys
from collections.abc import Callable
from types import FunctionType
from typing import Any, TypeVar, cast

F = TypeVar("F", bound=Callable[..., Any])


class _Traced:
    """Has an attribute for each task that has run inside a graph. Were it a dict, each new key would recompile that."""


_traced = _Traced()


def note_traced(task: str) -> None:
    setattr(_traced, f"task {task}", task)


def take_traced() -> list[str]:
    return [vars(_traced).pop(key) for key in list(vars(_traced))]


def is_tracing() -> bool:
    """Whether dynamo is turning the caller into a graph, in which nothing can be timed."""
    return "torch._dynamo" in sys.modules and bool(sys.modules["torch"].compiler.is_dynamo_compiling())


def is_watching() -> bool:
    """Whether dynamo would compile what is called from here, as it does below a function that it has given up on."""
    frames = sys.modules.get("torch._C._dynamo.eval_frame")
    return frames is not None and bool(getattr(frames, "get_eval_frame_callback", bool)())


def unwatched(function: F) -> F:
    """Dynamo is kept out of it, and of all that it calls. While dynamo is tracing, this breaks the graph."""
    return cast(F, sys.modules["torch"].compiler.disable(function)) if is_tracing() or is_watching() else function


def with_own_code(wrapper: F, name: str) -> F:
    """Dynamo keeps its graphs, and counts recompiles, by code object, which all closures of one function share."""
    assert isinstance(wrapper, FunctionType)
    wrapper.__code__ = wrapper.__code__.replace(co_name=name)
    return cast(F, wrapper)
