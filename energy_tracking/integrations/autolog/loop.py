"""A plain PyTorch loop, as a chain of calls from one optimiser step to the next."""

from __future__ import annotations

import sys
import threading
import weakref
from collections import Counter
from typing import Any

from energy_tracking.errors import warn_and_continue
from energy_tracking.options import Options, count_samples, is_disabled
from energy_tracking.recorder.calls import Call, enclosing_calls
from energy_tracking.recorder.timeline import Counts
from energy_tracking.runs import session
from energy_tracking.runs.task import Task

MAX_OTHER_STEPS = 3  # by one other optimiser, after which the one that was followed is taken to be done


class Loop:
    """The plain loop of one process. It follows one optimiser, as a loop with several still goes round once."""

    def __init__(self, options: Options) -> None:
        self._task = Task("train", options)
        self._followed: weakref.ref[Any] | None = None
        self._other_steps: Counter[int] = Counter()  # since its last, by their ids
        self._call: Call | None = None
        self._lock = threading.Lock()
        session.before_flush.append(self.stop)

    def after_step(self, optimizer: Any) -> None:
        try:
            if not (is_disabled() or _is_inner_step()) and self._follows(optimizer):
                self._step()
        except Exception as error:
            warn_and_continue(error, "tracking an optimiser step", strict=self._task.options.strict)

    def stop(self) -> None:
        """What has run since the last step is part of no step."""
        if call := self._take_call():
            call.cancel()

    def close(self) -> None:
        self.stop()
        session.before_flush.remove(self.stop)

    def _follows(self, optimizer: Any) -> bool:
        followed = self._followed() if self._followed else None
        self._other_steps[id(optimizer)] += 1
        if followed is not optimizer:
            if followed is not None and self._other_steps[id(optimizer)] <= MAX_OTHER_STEPS:
                return False
            self._followed = weakref.ref(optimizer)
            self.stop()
        self._other_steps.clear()
        return True

    def _step(self) -> None:
        current = session.current()
        if current.router.stage or any(call.handle is not self for call in enclosing_calls()):
            return self.stop()  # a callback or a decorator is tracking this already
        if call := self._take_call():
            current.end_call(call, Counts(samples=count_samples(self._task.options, (), {})))
        if call := current.start_call(self._task):
            call.handle, self._call = self, call

    def _take_call(self) -> Call | None:
        with self._lock:
            call, self._call = self._call, None
        return call


def _is_inner_step() -> bool:
    """An optimiser that calls its base class's `step`, or another optimiser's, passes torch's hooks twice."""
    frame, steps = sys._getframe(), 0
    for _ in range(12):
        steps += frame.f_code.co_name == "wrapper" and frame.f_globals.get("__name__") == "torch.optim.optimizer"
        if (outer := frame.f_back) is None:
            break
        frame = outer
    return steps > 1
