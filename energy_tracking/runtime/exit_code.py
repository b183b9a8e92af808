"""Notices that the main script ends with an exit code other than 0. Python shows an exit hook no exit code.

However a script exits, the interpreter reads `code` from its SystemExit just before the exit hooks run. That attribute
is replaced by one which gives the same value, and notices a read with no Python code behind it.
"""

from __future__ import annotations

import ctypes
import gc
import sys

_CODE = vars(SystemExit)["code"]
_has_failed = False


def has_failed() -> bool:
    """Say whether the main script has ended by asking for an exit code other than 0."""
    return _has_failed


def watch() -> None:
    """Begin to notice. Calling it again does no harm."""
    [attributes] = gc.get_referents(vars(SystemExit))  # a built-in type shows only a read-only view of them
    attributes["code"] = property(_read_code, _CODE.__set__, _CODE.__delete__, _CODE.__doc__)
    ctypes.pythonapi.PyType_Modified(ctypes.py_object(SystemExit))  # or cached look-ups would find the old one


def _read_code(error: SystemExit) -> object:
    global _has_failed
    code = _CODE.__get__(error)
    if sys._getframe().f_back is None:
        _has_failed = not (code is None or (isinstance(code, int) and code == 0))
    return code
