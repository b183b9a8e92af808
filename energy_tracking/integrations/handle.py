"""The handle on one tracked call."""

from __future__ import annotations

import math
from typing import Any

from energy_tracking.analysis.data import Z_95
from energy_tracking.errors import absorb, warn_once
from energy_tracking.options import check_amount
from energy_tracking.recorder import calls
from energy_tracking.recorder.account import Account
from energy_tracking.runs import session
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

    def result(self) -> dict[str, float | None]:
        """`energy_j` (idle included), `idle_adjusted_j`, `margin_j`, `samples` and `seconds`. What is unknown is None.

        It waits for the sensor's next readings, about half a second after the call's work. The margin is 95%, and
        holds for both energies.
        """
        self._check_is_over()
        try:
            if self._account and self._session and self._session is session.existing():
                self._session.settle(self._account)
        except Exception as error:
            absorb(error, "working out a call's result")
        account = self._account
        costs = list(account.costs.values()) if account and account.is_whole else []
        measured = [(cost.energy_j, cost) for cost in costs if cost.energy_j is not None]
        energy_j = sum(each_j for each_j, _ in measured) if costs and len(measured) == len(costs) else None
        idles_j = [cost.idle_j for cost in costs if cost.idle_j is not None]
        error_j = math.hypot(*(each for cost in costs for each in (cost.error_j, cost.idle_error_j)))
        return {
            "energy_j": energy_j,
            "idle_adjusted_j": energy_j - sum(idles_j) if energy_j is not None and len(idles_j) == len(costs) else None,
            "margin_j": None if energy_j is None else Z_95 * error_j,
            "samples": self.samples,
            "seconds": max((cost.seconds for cost in costs), default=None),
        }

    async def result_async(self) -> dict[str, float | None]:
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
                self._call.attach(self, self._account)
        return self


def current_call() -> TrackedCall:
    """The handle of the innermost tracked function or block that the caller is in.

    Outside any, or with tracking disabled, it is one that measures nothing, so `current_call().samples = n` is safe.
    """
    for call in calls.enclosing_calls():
        if isinstance(handle := call.handle, TrackedCall):
            return handle._watch()
    return TrackedCall()
