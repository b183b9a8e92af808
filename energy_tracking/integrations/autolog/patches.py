"""Changes to other libraries, which can be taken back without harm to those that others have made since."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any

import wrapt

from energy_tracking.errors import surviving
from energy_tracking.integrations import compiling


class Patches:
    """All that one call of `autolog` has changed."""

    def __init__(self) -> None:
        self.is_undone = False
        self._undo: list[Callable[[], object]] = []

    def when_imported(self, name: str, patch: Callable[[Any], None]) -> None:
        """Patch a module when the job imports it, or at once if it has."""

        def patch_if_wanted(module: Any) -> None:
            with surviving(f"hooking {name}"):
                if not self.is_undone:  # an import hook cannot be taken back
                    patch(module)

        wrapt.register_post_import_hook(patch_if_wanted, name)

    def wrap(self, owner: Any, name: str, around: Callable[..., Any], is_brief: bool = True) -> None:
        """Have `around` called in place of a function, with that function and its arguments.

        torch.compile sees the original alone. It is kept out of the call altogether if that `is_brief`.
        """
        original = getattr(owner, name)

        def wrapper(*args: Any, **kwargs: Any) -> Any:
            if compiling.is_tracing() or self.is_undone:
                return original(*args, **kwargs)
            return (compiling.unwatched(around) if is_brief else around)(original, *args, **kwargs)

        self.replace(owner, name, wrapper)

    def replace(self, owner: Any, name: str, wrapper: Any) -> None:
        """Put a function in the place of another, which it calls. Once undone, it must do no more than that."""
        original = getattr(owner, name)

        def put_back() -> None:
            if getattr(owner, name) is wrapper:  # or else another library has wrapped ours
                setattr(owner, name, original)

        if "torch._dynamo.eval_frame" in sys.modules:  # or it would compile the wrapper, as it does a user's function
            sys.modules["torch._dynamo.eval_frame"].skip_code(wrapper.__code__)
        setattr(owner, name, functools.update_wrapper(wrapper, original))
        self.on_undo(put_back)

    def on_undo(self, undo: Callable[[], object]) -> None:
        self._undo.append(undo)

    def undo(self) -> None:
        self.is_undone = True
        while self._undo:
            self._undo.pop()()
