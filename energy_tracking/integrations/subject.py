"""The task that `measure` is given: running it, timing it, and checking that its outputs repeat."""

from __future__ import annotations

import asyncio
import math
import weakref
from collections.abc import AsyncGenerator, Awaitable, Callable, Generator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from energy_tracking.devices import cuda
from energy_tracking.devices.selection import Target
from energy_tracking.record.provenance.hashing import hash_state, hash_value
from energy_tracking.record.result import plain
from energy_tracking.record.segment import Checks
from energy_tracking.runtime.clock import Clock

CALIBRATION_BATCH_S = 0.1
CALIBRATION_S = 0.3


@dataclass(frozen=True)
class Outputs:
    """Hashes and copies, since a task may overwrite its outputs in place."""

    predictions: str | None
    metadata: Any
    hashes: dict[str, str]  # of each metadata value that must repeat
    state: str | None

    def checks(self, after: Outputs | None) -> Checks:
        return Checks(self._digest, after._digest if after else None, True, self.predictions)

    def changes(self, after: Outputs) -> list[str]:
        keys = [key for key in self.hashes | after.hashes if self.hashes.get(key) != after.hashes.get(key)]
        others = {"the predictions": self.predictions != after.predictions, "the state": self.state != after.state}
        return [what for what, differs in others.items() if differs] + [f"metadata {key!r}" for key in keys]

    def comparison(self, after: Outputs) -> dict[str, Any]:
        """None stands for a check that had nothing to compare."""
        checkable = self.predictions is not None or self.state is not None
        return {
            "repeat_predictions_equal": self.predictions == after.predictions if self.predictions else None,
            "repeat_state_hashes_equal": (self.hashes, self.state) == (after.hashes, after.state)
            if checkable
            else None,
            "state_hash_keys_checked": list(self.hashes),
            "before_metadata": self.metadata,
            "after_metadata": after.metadata,
        }

    @property
    def _digest(self) -> str | None:
        return self.state or (hash_value(self.hashes) if self.hashes else None)


class Subject:
    """The task that `measure` repeats, whether it was given as an object or as a function."""

    def __init__(self, task: Any, state: Any, synchronize: Callable[[Any], object] | None, clock: Clock) -> None:
        self._clock = clock
        self._run = task.run if callable(getattr(task, "run", None)) else task
        if not callable(self._run):
            raise TypeError(f"task={task!r} is not valid. Give a function, or an object with run() and outputs().")
        self._outputs, self._state, self._synchronize = getattr(task, "outputs", None), state, synchronize
        self.targets: Sequence[Target] = ()
        self._loop: asyncio.AbstractEventLoop | None = None  # one for all calls, as a client may be bound to it

    def repeat(self, times: int) -> float:
        """The seconds until all that work is done."""
        run, started_s = self._run, self._clock.now()
        for _ in range(times):
            result = run()
            if isinstance(result, (Generator, Awaitable, AsyncGenerator)):
                result = self._run_to_end(result)
        if self._synchronize:
            self._synchronize(result)
        cuda.synchronize(target.ordinal for target in self.targets if target.ordinal is not None)
        return self._clock.now() - started_s

    def calibrate(self) -> float:
        """The seconds that one warm repeat takes, from batches long enough to hide the cost of waiting for them."""
        times, spent_s, fastest_s = 1, 0.0, math.inf
        while spent_s < CALIBRATION_S:
            batch_s = self.repeat(times)
            spent_s, fastest_s = spent_s + batch_s, min(fastest_s, batch_s / times)
            times *= 2 if batch_s < CALIBRATION_BATCH_S else 1
        return fastest_s

    def outputs(self) -> Outputs:
        state = None if self._state is None else hash_state(self._state)
        if not callable(self._outputs):
            return Outputs(None, None, {}, state)
        predictions, metadata = self._outputs()
        named: Mapping[Any, Any] = metadata or {}
        hashes = {str(key): hash_value(named[key]) for key in named if "sha256" in str(key) or "hash" in str(key)}
        return Outputs(hash_value(predictions), plain(metadata), hashes, state)

    def _run_to_end(self, work: Any) -> Any:
        """Do the work that a call has only promised, and give its result or its last item."""
        if isinstance(work, Generator):
            last = None
            for item in work:
                last = item
            return last
        if _is_in_event_loop():
            if asyncio.iscoroutine(work):
                work.close()
            raise TypeError(
                "An async task cannot be run to its end inside a running event loop, such as a notebook's. "
                "Make the call through `await asyncio.to_thread(...)`."
            )
        if self._loop is None:
            self._loop = asyncio.new_event_loop()
            weakref.finalize(self, self._loop.close)
        return self._loop.run_until_complete(_last_item(work) if isinstance(work, AsyncGenerator) else work)


async def _last_item(items: AsyncGenerator[Any, None]) -> Any:
    last = None
    async for item in items:
        last = item
    return last


def _is_in_event_loop() -> bool:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return True
