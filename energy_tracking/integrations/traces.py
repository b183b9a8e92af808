"""Follows MLflow's traces, and gives each one that has tracked calls its energy, once the sensor has shown it.

MLflow tells us when a trace starts and ends, so a call that is made while none is open pays for one test of `live`.
"""

from __future__ import annotations

import json
import sys
from collections import Counter
from collections.abc import Callable
from typing import Any

import wrapt

from energy_tracking.errors import surviving, warn, warn_once
from energy_tracking.export.feedback import FeedbackSender, unsupported
from energy_tracking.integrations.handle import TrackedCall
from energy_tracking.integrations.trace_calls import NO_OWN_CALL, NoFigureError, Part, Trace, as_feedback
from energy_tracking.recorder.calls import Call, innermost_call
from energy_tracking.runs import session
from energy_tracking.runtime import process

MAX_PER_S, MAX_BURST = 20, 200  # traces that get a figure. Each costs MLflow's client about 5 ms of CPU
MAX_KEPT = 4096  # traces that are open, and as many that wait for their calls
FIT_AFTER_S = 4.0  # MLflow exports a trace up to 5 s after its end, so an earlier fit would be wasted
FOLLOWING = "following MLflow's traces"
TOO_FAST = f"they came faster than {MAX_PER_S} a second, and were skipped"
TOO_MANY = f"over {MAX_KEPT:,} others were open or waiting"

live: dict[str, Trace] = {}  # by MLflow's id


class _Ended:
    """The traces of one session that have ended, until their figures are sent. The calls' lock guards it."""

    def __init__(self, current: session.Session) -> None:
        self.session, self._lock = current, current.recorders.calls.lock
        self._sender = FeedbackSender(lambda: current.is_over)
        self._waiting: dict[Trace, None] = {}
        self._missed: Counter[str] = Counter()  # by the cause
        self._reported: Counter[str] = Counter()
        self._allowance, self._allowance_at_s = float(MAX_BURST), current.clock.now()

    def add(self, trace: Trace) -> None:
        """Take a trace that has just ended, unless it can have no figure."""
        with self._lock:
            if (cause := self._refusal(trace)) is None:
                self._waiting[trace] = None
        if cause:
            self.miss(cause)

    def miss(self, cause: str) -> None:
        with self._lock:
            self._missed[cause] += 1
        warn_once(f"Some MLflow traces get no energy_j, as {cause}. flush() and the job's end give their count.")

    def send_known(self) -> None:
        """Hand over the figures that are known, and ask for a fit if others have waited long."""
        for trace in list(self._waiting):
            try:
                with self.session.recorders.lock:  # under which a known result stays known, and so takes no waiting
                    if trace in self._waiting:
                        self._send_if_known(trace)
            except NoFigureError as cause:
                self.miss(str(cause))

    def flush(self, deadline_s: float, is_exiting: bool) -> None:
        """Send what is known, and say how many traces have no figure if there are more than at the last flush."""
        self.send_known()
        self._sender.flush(deadline_s)
        with self._lock:
            missed = self._missed + self._sender.missed()
            if is_exiting and self._waiting:
                missed["their calls had not ended"] = len(self._waiting)
            is_news, self._reported = missed - self._reported, missed
        if is_news:
            counts = " ".join(f"{count:,}, as {cause}." for cause, count in missed.items())
            warn(f"MLflow traces that have no energy_j: {counts}")

    def _refusal(self, trace: Trace) -> str | None:
        earned = MAX_PER_S * (trace.ended_s - self._allowance_at_s)
        self._allowance, self._allowance_at_s = min(MAX_BURST, self._allowance + earned), trace.ended_s
        if trace.has_nothing:
            return NO_OWN_CALL
        if len(self._waiting) >= MAX_KEPT:
            return TOO_MANY
        if self._allowance < 1:
            return TOO_FAST
        self._allowance -= 1
        return None

    def _send_if_known(self, trace: Trace) -> None:
        now_s = self.session.clock.now()
        del self._waiting[trace]  # for good, if anything below raises
        parts = trace.parts(now_s)
        unknown = [part.account for part in parts or () if not part.account.is_known]
        if parts and not unknown:
            feedback = as_feedback(parts, self.session, {"traces_skipped": self._missed[TOO_FAST]})
            self._sender.submit(trace.uri, trace.trace_id, feedback)
            return
        self._waiting[trace] = None
        if unknown and now_s > trace.ended_s + FIT_AFTER_S:
            self.session.request_fit(unknown)


_ended: _Ended | None = None


def join(call: Call) -> None:
    """Add a call that has just begun to the trace that it is in, if any."""
    with surviving(FOLLOWING):
        if (trace := live.get(sys.modules["mlflow"].get_active_trace_id())) and _logs_to_mlflow(call):
            with call.factory.calls.lock:
                trace.add(call)


def _start(trace_id: str) -> None:
    trace = live[trace_id] = Trace(trace_id, session.clock.now())
    if current := session.existing():
        with current.recorders.calls.lock:
            # A worker inherits no context, but its work counts in the calls that the main thread is in.
            own = _tracked(innermost_call())
            for call in own or _tracked(current.recorders.calls.on_main):
                trace.claim(call.handle)
            if own and _logs_to_mlflow(own[0]):
                trace.around, trace.session = Part(own[0]), current
    if len(live) > MAX_KEPT:  # some are never ended
        oldest = live.pop(next(iter(live)), None)
        if current and oldest and oldest.session is current:
            _ended_in(current).miss(TOO_MANY)


def _end(trace_id: str) -> None:
    trace = live.pop(trace_id, None)
    if trace is None or (current := trace.session) is None or current.is_over:
        return
    trace.ended_s, trace.uri = current.clock.now(), sys.modules["mlflow"].get_tracking_uri()
    if remedy := unsupported(trace.uri):
        warn_once(remedy)
        return
    current.time_marks()  # or the last call of a process that falls quiet would wait for a next one
    _ended_in(current).add(trace)


def _ended_in(current: session.Session) -> _Ended:
    global _ended
    with current.recorders.calls.lock:
        if _ended is None or _ended.session is not current:
            _ended = _Ended(current)
        return _ended


def _tracked(call: Call | None) -> list[Call]:
    """List those of a call and the calls around it that are open and have a handle, the innermost first."""
    found = []
    while call:
        if isinstance(call.handle, TrackedCall):
            found.append(call)
        call = call.outer
    return found


def _logs_to_mlflow(call: Call) -> bool:
    ledger = call.handle._session.ledgers.of_label(call.label)
    return bool(ledger and ledger.task_of(call.label).options.uses("mlflow"))


def _hook(module: Any) -> None:
    """Have MLflow's span processors tell us of root spans. Its own hook sees no start, and is the user's to set."""

    def following(step: Callable[[str], None]) -> Callable[..., Any]:
        def wrapper(original: Callable[..., Any], _: object, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            try:
                return original(*args, **kwargs)
            finally:
                with surviving(FOLLOWING):
                    span = args[0] if args else kwargs["span"]
                    if span.parent is None and (trace_id := span.attributes.get("mlflow.traceRequestId")):
                        step(json.loads(trace_id))

        return wrapper

    with surviving(FOLLOWING):
        wrapt.wrap_function_wrapper(module, "BaseMlflowSpanProcessor.on_start", following(_start))
        wrapt.wrap_function_wrapper(module, "BaseMlflowSpanProcessor.on_end", following(_end))
        # This package may be imported inside a trace. If MLflow itself is only now being imported, there is none.
        if trace_id := getattr(sys.modules["mlflow"], "get_active_trace_id", str)():
            _start(trace_id)


def _collect(current: session.Session) -> None:
    if _ended and _ended.session is current:
        _ended.send_known()


def _flush(current: session.Session, deadline_s: float, is_exiting: bool) -> None:
    if _ended and _ended.session is current:
        with surviving(FOLLOWING):
            _ended.flush(deadline_s, is_exiting)


wrapt.register_post_import_hook(_hook, "mlflow.tracing.processor.base_mlflow")
session.after_collecting.append(_collect)
session.after_closing.append(_flush)
process.around_fork(after_in_child=live.clear)
