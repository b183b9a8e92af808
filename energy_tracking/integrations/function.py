"""One tracked function or block: it begins and ends each call's stretches. Its own failures stay out of the job."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable
from typing import Any

from energy_tracking.errors import warn_and_continue
from energy_tracking.integrations import traces
from energy_tracking.integrations.handle import TrackedCall
from energy_tracking.options import Options, count_samples, is_disabled
from energy_tracking.record.names import stored_name
from energy_tracking.recorder.calls import Call, enclosing_calls
from energy_tracking.recorder.timeline import Counts
from energy_tracking.runs import session
from energy_tracking.runs.task import Task
from energy_tracking.runtime import background, process

RAISED = object()  # in place of a result
_ONE_CALL = Counts()
MAX_TRIES = 3  # at preparing a task off the event loop, as a flush may undo it at once


class TrackedFunction:
    """A decorated function or a `with` block, and the task that its calls are of."""

    def __init__(self, name: str, options: Options, synchronize: Callable[[Any], object] | None) -> None:
        # JAX returns its arrays before it has computed them, on a stream that torch's events cannot see.
        self._synchronize = synchronize or getattr(sys.modules.get("jax"), "block_until_ready", None)
        self.name, self._task = name, Task(stored_name(name), options, may_queue_work=synchronize is None)
        self._disabled = is_disabled()
        self._counts = callable(options.samples) and not self._disabled
        self._samples = None if callable(options.samples) else options.samples

    def new(self, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None) -> TrackedCall:
        return TrackedCall(count_samples(self._task.options, args, kwargs or {}) if self._counts else self._samples)

    def begin(self, handle: TrackedCall, wait: bool = True) -> bool:
        """Of a call, or one resumption of a generator. Without `wait`, False if the task must first be prepared."""
        try:
            if self._disabled or not (current := session.existing() or _new_session()):
                return True
            if (call := current.start_call(self._task, None, wait)) is None:
                return wait or not current.admits(self._task)
            handle._call, handle._session = call, current
            call.handle = handle
            if handle._account:
                call.charge_to(handle._account)
            if traces.live:
                traces.join(call)
        except Exception as error:
            warn_and_continue(error, f"starting {self.name!r}", strict=self._task.options.strict)
        return True

    async def begin_async(self, handle: TrackedCall) -> None:
        for _ in range(MAX_TRIES):
            if self.begin(handle, wait=False):
                return
            try:
                await background.run(session.current().preparer(self._task))
            except Exception as error:
                warn_and_continue(error, f"starting {self.name!r}", strict=self._task.options.strict)
                return

    def end(self, handle: TrackedCall, result: object, is_last: bool = True) -> None:
        """A call is counted when its first stretch ends. Samples that are set later are added when its last does."""
        call, handle._call, handle._is_over = handle._call, None, is_last
        if call is None or (current := handle._session) is None or current.is_over:
            return
        raised = result is RAISED
        is_plain = is_last and not raised and handle._samples is None and handle._counted is None
        counts = _ONE_CALL if is_plain else _count(handle, may_lack_samples=raised or not is_last)
        try:
            try:
                if self._synchronize and not raised:
                    self._synchronize(result)
            except Exception:
                self._task.may_queue_work = True  # so its figure is doubted as if nothing had been given
                raise
            finally:
                current.end_call(call, counts, raised and _may_fail_the_run(call))
        except Exception as error:
            warn_and_continue(error, f"ending {self.name!r}", strict=self._task.options.strict and not raised)


def _count(handle: TrackedCall, may_lack_samples: bool) -> Counts:
    """Give what one stretch of a call adds to its task's counts, beyond what its earlier stretches did."""
    samples, counted = handle._samples, handle._counted
    if samples is None:  # a call that fails, or is yet to say, must not void the count of all the others
        samples = 0.0 if may_lack_samples else math.nan
    handle._counted = samples
    return Counts(1, samples) if counted is None else Counts(0, samples - counted)


def _may_fail_the_run(call: Call) -> bool:
    """Judge the error that ends a call. Inside another tracked call, such as a request, that one has the last word."""
    is_enclosed = any(each is not call and isinstance(each.handle, TrackedCall) for each in enclosing_calls())
    return not is_enclosed and process.is_failure(sys.exc_info()[1])


def _new_session() -> session.Session | None:
    """None in a DataLoader worker, whose calls are no GPU work and must not start runs of their own."""
    data = sys.modules.get("torch.utils.data")
    return None if is_disabled() or (data and data.get_worker_info()) else session.current()
