"""The handle on one tracked call."""

from __future__ import annotations

import math
from typing import Any

from energy_tracking.analysis.data import Z_95
from energy_tracking.analysis.flags import quality_of, spoiling
from energy_tracking.errors import surviving, warn_once
from energy_tracking.options import check_amount
from energy_tracking.recorder import calls
from energy_tracking.runs import session
from energy_tracking.runs.accounts import Account, CallCost
from energy_tracking.runtime import background


class TrackedCall:
    """One call of a tracked function, or one pass through a tracked block."""

    __slots__ = ("__weakref__", "_account", "_call", "_counted", "_is_over", "_samples", "_session")

    def __init__(self, samples: float | None = None) -> None:
        self._samples = samples  # NaN once a bad value has been given
        self._counted: float | None = None  # the samples with which its invocation has been counted, if it has
        self._is_over = False
        self._call: calls.Call | None = None  # while it runs. A generator has one for each resumption
        self._session: session.Session | None = None
        self._account: Account | None = None

    @property
    def samples(self) -> float | None:
        """Its samples or tokens. Set it at any time before the call ends."""
        return None if self._samples is None or math.isnan(self._samples) else self._samples

    @samples.setter
    def samples(self, count: Any) -> None:
        if self._is_over:
            warn_once("samples was set after its call had ended, and is ignored. Set it inside the call.")
            return
        try:
            self._samples = check_amount("samples", count.item() if hasattr(count, "item") else count)
        except (TypeError, ValueError, RuntimeError) as error:
            self._samples = math.nan
            warn_once(f"{error} Till then the task has no count of samples.", key="samples")

    def result(self) -> dict[str, Any]:
        """Give `energy_j`, `idle_adjusted_j`, `margin_j`, `samples`, `seconds`, `quality`, `flags` and `spoiled`.

        `energy_j` includes idle. What is unknown is None. It waits for the sensor's next readings, about half a second
        after the call's work. The margin is 95%, and holds for both energies.
        """
        self._check_is_over()
        cost = CallCost()
        with surviving("working out a call's result"):
            if self._account and self._session:
                cost = self._session.cost(self._account, wait=not self._session.is_over)
        return {
            "energy_j": cost.energy_j,
            "idle_adjusted_j": None if cost.energy_j is None or cost.idle_j is None else cost.energy_j - cost.idle_j,
            "margin_j": None if cost.energy_j is None else Z_95 * cost.error_j,
            "samples": self.samples,
            "seconds": cost.seconds,
            "quality": None if cost.seconds is None else quality_of(cost.flags),
            "flags": dict(sorted(cost.flags.items())),
            "spoiled": bool(spoiling(cost.flags)),
        }

    async def result_async(self) -> dict[str, Any]:
        """Like `result`, and the event loop runs on meanwhile."""
        self._check_is_over()
        return await background.run(self.result)

    def _check_is_over(self) -> None:
        if not self._is_over:
            raise RuntimeError("A call has no result until it has ended. Ask for it after the `with` block.")

    def _watch(self) -> TrackedCall:
        if self._account is None:
            self._account = Account()
            if self._call:
                self._call.charge_to(self._account)
        return self


def current_call() -> TrackedCall:
    """The handle of the innermost tracked function or block that the caller is in.

    Outside any, or with tracking disabled, it is one that measures nothing, so `current_call().samples = n` is safe.
    """
    for call in calls.enclosing_calls():
        if isinstance(handle := call.handle, TrackedCall):
            return handle._watch()
    return TrackedCall()
