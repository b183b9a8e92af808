"""Notices that the main script ends with an exit code other than 0. Python shows an exit hook no exit code.

However a script exits, the interpreter reads `code` from its SystemExit just before the exit hooks run. That attribute
is replaced by one which gives the same value, and notices a read with no Python code behind it.
"""

from __future__ import annotations

import ctypes
import functools
import gc
import sys
from typing import NoReturn

_CODE = vars(SystemExit)["code"]
_has_failed = False


def has_failed() -> bool:
    """Say whether the main script has ended by asking for an exit code other than 0."""
    return _has_failed


def watch() -> None:
    """Begin to notice. It must come early, as `sys.exit(main())` looks `exit` up before `main` runs."""
    [attributes] = gc.get_referents(vars(SystemExit))  # a built-in type shows only a read-only view of them
    attributes["code"] = property(_read_code, _CODE.__set__, _CODE.__delete__, _CODE.__doc__)
    ctypes.pythonapi.PyType_Modified(ctypes.py_object(SystemExit))  # or cached look-ups would find the old one
    if sys.version_info < (3, 12):  # whose own `exit` hands the interpreter the code with no SystemExit around it
        sys.exit = _exit


@functools.wraps(sys.exit)
def _exit(code: object = None, /) -> NoReturn:
    raise SystemExit(code)


def _read_code(error: SystemExit) -> object:
    global _has_failed
    code = _CODE.__get__(error)
    if sys._getframe().f_back is None:
        _has_failed = not (code is None or (isinstance(code, int) and code == 0))
    return code
