"""Which tracked calls make up an MLflow trace's energy, and what they add up to."""

from __future__ import annotations

import math
import weakref
from collections.abc import Collection, Iterator
from typing import Any

from energy_tracking.analysis.flags import quality_of
from energy_tracking.export.feedback import Feedback
from energy_tracking.integrations.handle import TrackedCall
from energy_tracking.recorder.calls import Call
from energy_tracking.recorder.timeline import OpenSpan
from energy_tracking.runs.accounts import Account
from energy_tracking.runs.session import Session

MAX_CALLS = 1000  # in one trace, not counting those inside others
MAX_OUTSIDE_S = 2.0  # that a call may spend outside a trace, and still stand for it
ESTIMATES = {"partly_measured", "share_estimated", "tasks_overlap"}  # the flags of a figure that is not all measured

NO_OWN_CALL = "they were only a part of a tracked call. Put @track_energy on the work inside each trace"
TANGLED = "a tracked call was partly in them, or partly inside another"
TOO_MANY_CALLS = f"they had over {MAX_CALLS:,} tracked calls. Track a block around those"
UNMEASURED = "their energy could not be measured"

# The one trace that a call has had to do with, or None if there have been several.
_trace_ids: weakref.WeakKeyDictionary[TrackedCall, str | None] = weakref.WeakKeyDictionary()


class NoFigureError(Exception):
    """A trace's energy is not known. The message says why, of such traces in the plural."""


class Part:
    """A tracked call that is inside a trace, or around it."""

    def __init__(self, call: Call) -> None:
        self.handle: TrackedCall = call.handle._watch()
        self.name, self._lock = call.factory.name, call.factory.calls.lock
        self._handles_around = {span: set(_handles_around(span)) for span in call.spans}

    @property
    def account(self) -> Account:
        assert self.handle._account
        return self.handle._account

    @property
    def is_over(self) -> bool:
        """Whether it has ended on its GPUs too. The handle says so a moment earlier."""
        timelines = {span.timeline for span in self._handles_around}
        with self._lock:
            return self.handle._is_over and not any(
                span.watcher and span.watcher() is self.account for timeline in timelines for span in timeline.open
            )

    def is_included_in(self, handles: Collection[TrackedCall]) -> bool:
        """Say whether those calls' energy holds all of this one's. Raise if it may hold only some."""
        answers = set()
        for span, around in self._handles_around.items():
            began_inside = any(handle in handles for handle in around)
            if began_inside and getattr(span, "is_cut", False):
                raise NoFigureError(TANGLED)
            answers.add(began_inside and span.outer_call is not None)  # it has none if it has outlived that one
        if len(answers) > 1:
            raise NoFigureError(TANGLED)
        return answers.pop()


class Trace:
    """One MLflow trace and its calls. It has the energy of those inside it, or of a call that it has to itself."""

    def __init__(self, trace_id: str, started_s: float) -> None:
        self.trace_id, self.started_s, self.ended_s = trace_id, started_s, math.inf
        self.uri = ""  # of its tracker, once it has ended
        self.session: Session | None = None  # of its calls, if it has any
        self.around: Part | None = None
        self._inside: dict[TrackedCall, Part] = {}
        self._failure: str | None = None

    @property
    def has_nothing(self) -> bool:
        """Whether it is plain already that no call can stand for it."""
        return not (self._inside or self._failure or (self.around and self.claim(self.around.handle)))

    def claim(self, handle: TrackedCall) -> bool:
        """Note that a call has to do with this trace, and say whether it has with no other."""
        if _trace_ids.setdefault(handle, self.trace_id) != self.trace_id:
            _trace_ids[handle] = None
        return _trace_ids[handle] is not None

    def add(self, call: Call) -> None:
        """Take a call that begins inside this trace, or a generator that is resumed there."""
        handle = call.handle
        self.session = handle._session
        if self._failure or (self.around and self.around.handle is handle):
            return
        try:
            self.claim(handle)
            self._forget_included()
            part, earlier = Part(call), self._inside.get(handle)
            if earlier is None and part.account.ends:  # it has run outside this trace
                raise NoFigureError(TANGLED)
            if earlier and earlier.is_included_in(self._inside) != part.is_included_in(self._inside):
                raise NoFigureError(TANGLED)
            self._inside[handle] = part
            if len(self._inside) > MAX_CALLS:
                raise NoFigureError(TOO_MANY_CALLS)
        except NoFigureError as failure:
            self._failure, self._inside = str(failure), {}

    def parts(self, now_s: float) -> list[Part] | None:
        """Give the calls whose energies add up to the ended trace's, or None while that is not decided."""
        if (around := self.around) and not self._has_to_itself(around, now_s):
            around = self.around = None
        if self._failure and not (around and self._failure == TOO_MANY_CALLS):
            raise NoFigureError(self._failure)
        if any(not self.claim(handle) for handle in list(self._inside)):
            raise NoFigureError(TANGLED)
        if not (parts := ([around] if around else []) + list(self._inside.values())):
            raise NoFigureError(NO_OWN_CALL)
        if not all(part.is_over for part in parts):
            return None
        handles = {part.handle for part in parts}
        return [part for part in parts if not part.is_included_in(handles)]

    def _has_to_itself(self, around: Part, now_s: float) -> bool:
        """Say whether the call around it may still turn out to have done little else."""
        if not self.claim(around.handle):
            return False
        if not around.is_over:
            return now_s <= self.ended_s + MAX_OUTSIDE_S
        seconds = around.handle.result()["seconds"] if around.account.is_known else None
        return seconds is None or seconds <= self.ended_s - self.started_s + MAX_OUTSIDE_S

    def _forget_included(self) -> None:
        """Let go of the latest calls if others include them, as a model may make one for each layer and token."""
        while (last := next(reversed(self._inside.values()), None)) and last.is_over:
            if not last.is_included_in(self._inside):
                return
            del self._inside[last.handle]


def as_feedback(parts: list[Part], current: Session, more: dict[str, Any]) -> list[Feedback]:
    """Add up those calls' results. A doubt comes first, so that the figure is never seen without it."""
    results = [part.handle.result() for part in parts]
    if (energy_j := _total(results, "energy_j")) is None:
        raise NoFigureError(UNMEASURED)
    flags = {flag for result in results for flag in result["flags"]}
    timelines = {timeline for part in parts for timeline in part.account.ends}
    devices = [each.target.device for each in current.recorders.all if each.timeline in timelines]
    doubts = {
        "simulated": any(device and device.info.source == "simulated" for device in devices),
        "estimated": bool(flags & ESTIMATES),
        "spoiled": any(result["spoiled"] for result in results),
    }
    # Margins are added as they are, since the calls share the errors of one sensor and one idle power.
    details = {key: _total(results, key) for key in ("margin_j", "idle_adjusted_j", "seconds")}
    details |= {"calls": len(parts), "quality": (quality := quality_of(flags)), **doubts, **more}
    doubt = ", ".join(name for name, holds in doubts.items() if holds)
    tasks = ", ".join(dict.fromkeys(part.name for part in parts))
    rationale = (
        f"{energy_j:g} ± {details['margin_j']:.2g} J{f' ({doubt})' if doubt else ''}, idle included, in "
        f"{details['seconds']:.3g} s of {tasks}. Quality: {quality}."
    )
    metadata = {key: str(value) for key, value in details.items() if value is not None}
    figure = Feedback("energy_j", energy_j, rationale, metadata)
    return [Feedback("energy_doubt", doubt, rationale, {}), figure] if doubt else [figure]


def _total(results: list[dict[str, Any]], key: str) -> Any:
    """Give the sum to five digits, as the table shows all that it is given, or None if a part is unknown."""
    values = [result[key] for result in results]
    return None if None in values else float(f"{math.fsum(values):.5g}")


def _handles_around(span: OpenSpan | None) -> Iterator[object]:
    """Yield the handles of the calls whose energy includes that span's."""
    while span and isinstance(outer := span.outer_call, Call):
        yield outer.handle
        span = next((each for each in outer.spans if each.timeline is span.timeline), None)
