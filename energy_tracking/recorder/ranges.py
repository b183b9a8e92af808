"""NVTX ranges named after the tasks, for a process that NVIDIA's profilers are attached to.

They are start/end ranges, not push/pop ones: tasks need not nest, and autograd launches kernels from its own thread.
"""

from __future__ import annotations

import atexit
import functools
import os
import threading
from collections import Counter
from typing import Any, NamedTuple

from energy_tracking.devices import cuda
from energy_tracking.errors import warn_once
from energy_tracking.recorder import handoff

DOMAIN = "energy_tracking"
CAPTURE = "energy_tracking.capture"  # the range that the profiler is told to record
CANCELLED = "cancelled "  # with a task's name, the mark in a range that turned out to be no invocation


def attached() -> str | None:
    """The profiler that started this process, by the variables that each sets."""
    if "NSYS_PROFILING_SESSION_ID" in os.environ:
        return "nsys"
    return "ncu" if os.environ.keys() & {"NV_NSIGHT_INJECTION_PORT_BASE", "NV_COMPUTE_PROFILER_PERFWORKS_DIR"} else None


@functools.cache
def current() -> Ranges | None:
    """None with no profiler attached."""
    if (tool := attached()) is None:
        return None
    try:
        import nvtx
    except ImportError:
        warn_once(f"{tool} is attached, but tasks get no ranges without the nvtx package. Run `pip install nvtx`.")
        return None
    ranges = Ranges(nvtx, tool, handoff.requested())
    atexit.register(ranges.close)
    return ranges


class Range(NamedTuple):
    """One call, as it is named to a profiler."""

    task: str
    step: int  # its place among the task's ranges in this process, and its payload


class Ranges:
    """Marks each call as an NVTX range, and has the profiler capture those that were asked for."""

    def __init__(self, nvtx: Any, tool: str, request: handoff.Request | None) -> None:
        self._nvtx, self._tool = nvtx, tool
        self._task = request.task if request else None
        self._steps = handoff.parse_steps(request.steps if request else ":")
        self._to_capture = len(self._steps)
        self._capture: object = None
        self._open: dict[Range, object] = {}
        self._counts: Counter[str] = Counter()
        self._lock = threading.RLock()

    def begin(self, task: str) -> Range:
        with self._lock:
            begun = Range(task, self._counts[task])
            self._counts[task] += 1
            if self._is_chosen(begun):
                self.open_capture()
            self._open[begun] = self._nvtx.start_range(task, domain=DOMAIN, payload=begun.step)
            return begun

    def end(self, ended: Range) -> None:
        with self._lock:
            self._stop(ended)
            if self._is_chosen(ended):
                self._to_capture -= 1
                if not self._to_capture:
                    self.close_capture()
                    handoff.note_captured()

    def cancel(self, cancelled: Range) -> None:
        """NVTX cannot take a range back, so it is marked, and the next one has its number."""
        with self._lock:
            self._nvtx.mark(CANCELLED + cancelled.task, domain=DOMAIN, payload=cancelled.step)
            self._stop(cancelled)
            if self._counts[cancelled.task] == cancelled.step + 1:
                self._counts[cancelled.task] -= 1

    def open_capture(self) -> None:
        if self._capture is None:
            self._capture = self._nvtx.start_range(CAPTURE, domain=DOMAIN)

    def close_capture(self) -> None:
        if self._capture is None:
            return
        if self._tool == "nsys":
            while self._open:  # nsys would give these an end far in the future
                self._nvtx.end_range(self._open.popitem()[1])
            if not cuda.is_capturing():
                cuda.synchronize()  # or the kernels that are still queued are lost
        self._nvtx.end_range(self._capture)
        self._capture = None

    def close(self) -> None:
        handoff.note_counts(self._counts)
        self.close_capture()

    def _stop(self, stopped: Range) -> None:
        if stopped in self._open:
            self._nvtx.end_range(self._open.pop(stopped))
        # ncu profiles what is inside the capture range, however often that opens. nsys takes only its first opening.
        if self._tool == "ncu" and self._is_chosen(stopped) and not any(map(self._is_chosen, self._open)):
            self.close_capture()

    def _is_chosen(self, which: Range) -> bool:
        return which.task == self._task and which.step in self._steps
