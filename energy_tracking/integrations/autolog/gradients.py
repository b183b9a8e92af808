"""Sees a script turn gradients off and on. torch does so several times in each step too, so this must be quick."""

from __future__ import annotations

import sys
from collections.abc import Callable, Hashable
from types import FrameType
from typing import Any

from energy_tracking.integrations import compiling
from energy_tracking.integrations.autolog.patches import Patches

MAX_LINES = 10_000  # that are remembered. Only generated code makes more


def watch_gradients(patches: Patches, turned_off: Callable[[Hashable], bool], turned_on: Callable[[], None]) -> None:
    """Call `turned_off` with the line that does so. If it returns True, `turned_on` follows as that context ends."""
    torch = sys.modules["torch"]
    is_tracing = torch.compiler.is_dynamo_compiling
    sites: dict[Hashable, Hashable] = {}  # the user's, for each line. It is None for a line of torch's own
    awaited: set[object] = set()

    def watch(kind: Any) -> None:
        enter, leave = kind.__enter__, kind.__exit__

        def entering(context: Any) -> Any:
            # Unlike the other two, set_grad_enabled acts as it is made.
            were_on = context.prev if kind is torch.set_grad_enabled else torch.is_grad_enabled()
            result = enter(context)
            if not were_on or is_tracing() or torch.is_grad_enabled():
                return result
            frame = sys._getframe(1)
            caller = frame.f_back or frame  # a decorator's own frame is the same for every function
            line = id(frame.f_code), frame.f_lasti, id(caller.f_code), caller.f_lasti
            if line not in sites:
                if len(sites) >= MAX_LINES:
                    sites.clear()
                sites[line] = None if _is_torchs(frame) else site_of(frame)
            if (site := sites[line]) and compiling.unwatched(turned_off)(site):
                awaited.add(context)
            return result

        def leaving(context: object, *error: Any) -> Any:
            if context in awaited:
                awaited.remove(context)
                compiling.unwatched(turned_on)()
            return leave(context, *error)

        patches.replace(kind, "__enter__", entering)
        patches.replace(kind, "__exit__", leaving)

    for kind in (torch.no_grad, torch.inference_mode, torch.set_grad_enabled):
        watch(kind)


def site_of(frame: FrameType) -> Hashable:
    """Name the user's line that led to a frame, which may be that of `eval` or of the decorator `no_grad`."""
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("torch."):
        frame = frame.f_back
    return id(frame.f_code), frame.f_lasti  # the hash of a code object would take in all its constants


def _is_torchs(frame: FrameType) -> bool:
    """Say whether torch has turned gradients off for its own ends, as it does in an optimiser."""
    if frame.f_code.co_name in ("decorate_context", "generator_context"):
        return str(getattr(frame.f_locals.get("func"), "__module__", "")).startswith("torch.")
    return str(frame.f_globals.get("__name__")).startswith("torch.")
