"""Notices that the main script ends by `sys.exit(1)`, or `exit(1)`. Python shows an exit hook no exit code.

So both functions are wrapped, and attach a witness to a SystemExit that would fail the process. If the job catches
that exception, the witness is freed while the job's code runs. If not, the interpreter frees it with no Python code
running, just before the exit hooks. The exception, its type and its code stay as they were.
"""

from __future__ import annotations

import _sitebuiltins
import functools
import sys
import threading
from collections.abc import Callable
from typing import Any

_has_failed = False


def has_failed() -> bool:
    """Say whether the main script has ended by asking for an exit code other than 0."""
    return _has_failed


def watch() -> None:
    """Wrap the two functions. It must come early, as `sys.exit(main())` looks `exit` up before `main` runs."""
    sys.exit = _witnessed(sys.exit)
    _sitebuiltins.Quitter.__call__ = _witnessed(_sitebuiltins.Quitter.__call__)  # type: ignore[method-assign]


class _Witness:
    """Lives for as long as the SystemExit that holds it."""

    def __del__(self) -> None:
        global _has_failed
        if sys is not None and sys._getframe().f_back is None:  # `sys` is None late in Python's shutdown
            _has_failed = True


def _witnessed(exit_function: Callable[..., Any]) -> Any:
    @functools.wraps(exit_function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        try:
            return exit_function(*args, **kwargs)
        except SystemExit as error:
            if error.code not in (None, 0) and threading.current_thread() is threading.main_thread():
                vars(error)["_energy_tracking_witness"] = _Witness()
            raise

    return wrapper
