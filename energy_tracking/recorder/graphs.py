"""Lets a thread ask about CUDA events while another captures a graph.

`torch.cuda.graph` captures in CUDA's global mode, in which a query from any thread breaks the capture, and no thread
can tell that another is capturing. But each can opt out of that rule, as torch's own allocator does. torch has no
binding for it, so the driver is called directly.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import sys
from collections.abc import Callable
from typing import Any

from energy_tracking.devices.cuda import is_rocm

_RELAXED = 2
_ModePointer = ctypes.c_int * 1


class SparingCaptures:
    """A block in which this thread's queries leave other threads' captures unharmed."""

    def __enter__(self) -> None:
        self._mode = _ModePointer(_RELAXED)
        find_exchange()(self._mode)

    def __exit__(self, *_: object) -> None:
        find_exchange()(self._mode)


@functools.cache
def find_exchange() -> Callable[[Any], object]:
    """What swaps this thread's capture mode with a pointer's. Without a driver there is nothing to swap."""
    with contextlib.suppress(OSError, AttributeError):
        if is_rocm():  # torch brings its own copy of HIP, which is found through the module that links to it
            return ctypes.CDLL(sys.modules["torch._C"].__file__).hipThreadExchangeStreamCaptureMode
        return ctypes.CDLL("nvcuda.dll" if os.name == "nt" else "libcuda.so.1").cuThreadExchangeStreamCaptureMode
    return lambda mode: None
