"""This process's recorders, one for each GPU, and the settling of their windows."""

from __future__ import annotations

import math
import threading
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from typing import TypeAlias

from energy_tracking.analysis.fitter import CONTEXT_S
from energy_tracking.analysis.settling import WINDOW_S, FitState, SettledWindow, settle
from energy_tracking.devices import cuda
from energy_tracking.devices.selection import Target
from energy_tracking.errors import surviving
from energy_tracking.recorder.calls import Calls
from energy_tracking.recorder.gpus import Gpus
from energy_tracking.recorder.recorder import Recorder
from energy_tracking.recorder.timers import CudaTimer, HostTimer
from energy_tracking.runtime.clock import Clock

Windows: TypeAlias = Mapping[Recorder, SettledWindow]

UPDATES_S = 0.3  # by when the sensor has shown a moment, and been read
BACKLOG_S = 1.0  # how long a failed job's queued work is given to finish
STALE_MARK_S = 2.0


class Recorders:
    """Settles the windows of all GPUs in step, so that a call's energy on each of them comes in at once.

    A fit runs with no lock held, on rows that are never changed. Its result is taken under the lock, and only if no
    other thread has settled that window meanwhile. So any thread may settle, and none waits for another's fit.
    """

    def __init__(self, gpus: Gpus, clock: Clock) -> None:
        self.lock = threading.RLock()  # for every recorder, and for the sums that their windows are added to
        self.calls = Calls(clock.now)
        self.holds: set[Callable[[], float]] = set()  # each gives the time from which its spans may yet change
        self._gpus, self._clock = gpus, clock
        self._by_device: dict[object, Recorder] = {}

    @property
    def all(self) -> list[Recorder]:
        return list(self._by_device.values())

    def of(self, target: Target) -> Recorder:
        """Give the device's one recorder, which is made the first time."""
        with self.lock:
            if (recorder := self._by_device.get(key := target.device or target.ordinal)) is None:
                sampler = self._gpus.sampler(target.device) if target.device else None
                recorder = self._by_device[key] = Recorder(target, sampler, self._find_timer, self._clock)
                self.calls.timelines = [each.timeline for each in self.all]
            recorder.target = target
            return recorder

    def follow_source(self, recorder: Recorder) -> bool:
        """Have a recorder go over to its sampler's source if that has changed, and say whether it had."""
        with self.lock:
            if has_changed := recorder.source != recorder.readable_source:
                recorder.follow_source()
            return has_changed

    def collect(self) -> None:
        """Take in the new spans and readings. It makes no CUDA call, so any thread may do it."""
        with self.lock, self.calls.lock:
            for recorder in self.all:
                recorder.collect()
                self.calls.is_resolve_due |= recorder.marked_until_s < self._clock.now() - STALE_MARK_S

    def unsettled_runs(self) -> set[int]:
        """Number the runs that have a call in flight, or one that is not yet settled."""
        with self.lock, self.calls.lock:
            self.collect()
            return {run for recorder in self.all for run in recorder.unsettled_runs()}

    def advance(self, deliver: Callable[[Windows], None]) -> None:
        """Settle every window that is wholly known. `deliver` is given each, under the lock."""
        held_s = min((hold() for hold in list(self.holds)), default=math.inf)
        self.collect()

        def next_end_s() -> float | None:
            end_s = min((each.settled_s for each in self.all), default=math.inf) + WINDOW_S
            known_s = min((each.known_until_s() for each in self.all), default=-math.inf)
            return end_s if end_s + CONTEXT_S <= min(known_s, held_s) else None

        self._settle(self.all, next_end_s, deliver, is_final=True)

    def cut(self, recorders: Collection[Recorder], deliver: Callable[[Windows], None]) -> None:
        """Settle all that those sensors have shown by now, though the last window is short."""
        self._settle_tail(recorders, self._shown_until_s(recorders), deliver, is_final=True)

    def peek(
        self, deliver: Callable[[Windows], None], look: Callable[[Windows], None], up_to_now: bool = False
    ) -> None:
        """Have `look` see the unsettled tail, under the lock. Whole windows before it are settled first.

        The tail ends with what the sensors have shown, unless it is to hold every call `up_to_now`.
        """
        self.advance(deliver)
        self._settle_tail(self.all, self._clock.now() if up_to_now else self._shown_until_s(self.all), look, False)

    def finish_work(self, recorders: Collection[Recorder], failed: bool) -> None:
        """Learn the time of every span so far. A failed job's GPU may never finish, so that is only polled."""
        stuck = set(recorders)
        for recorder in () if failed else recorders:
            with surviving("timing the GPU"):
                recorder.timeline.timer.synchronize()
                stuck.remove(recorder)
        self.resolve_until(finished_s := self._clock.now(), recorders, BACKLOG_S, gap_s=0.01)
        with self.calls.lock:
            for recorder in stuck:
                if recorder.timeline.timer.unresolved_since_s < finished_s:
                    recorder.timeline.abandon()
        # The GPU's clock is tied to ours only so well, so its last mark may seem to lie microseconds ahead.
        self._clock.sleep_until(max((each.timeline.busy_until_s for each in recorders), default=0.0))

    def resolve_until(self, until_s: float, recorders: Collection[Recorder], patience_s: float, gap_s: float) -> None:
        """Poll, for a while, for the times of the marks that were made up to then."""
        deadline_s = self._clock.now() + patience_s
        self.calls.resolve()
        while any(each.timeline.timer.unresolved_since_s < until_s for each in recorders):
            if self._clock.now() > deadline_s:
                return
            self._clock.sleep(gap_s)
            self.calls.resolve()

    def _shown_until_s(self, recorders: Collection[Recorder]) -> float:
        return self._clock.now() - max((UPDATES_S + each.lag_s for each in recorders if each.sensor), default=0.0)

    def _settle_tail(
        self, recorders: Collection[Recorder], until_s: float, take: Callable[[Windows], None], is_final: bool
    ) -> None:
        self.collect()
        until_s = min([until_s, *(each.marked_until_s for each in recorders)])

        def next_end_s() -> float | None:
            settled_s = min((each.settled_s for each in recorders), default=math.inf)
            if is_final and settled_s + WINDOW_S + CONTEXT_S < until_s:
                return settled_s + WINDOW_S
            return until_s if settled_s < until_s or not is_final else None

        self._settle(recorders, next_end_s, take, is_final)

    def _settle(
        self,
        recorders: Collection[Recorder],
        next_end_s: Callable[[], float | None],
        take: Callable[[Windows], None],
        is_final: bool,
    ) -> None:
        while True:
            with self.lock, self.calls.lock:
                if (end_s := next_end_s()) is None:
                    return
                inputs = {
                    each: (each.window(end_s), each.state, each.rule) for each in recorders if each.settled_s < end_s
                }
            results = {recorder: settle(*arguments) for recorder, arguments in inputs.items()}
            with self.lock:
                if any(recorder.state is not state for recorder, (_, state, _) in inputs.items()):
                    continue  # another thread was quicker
                if is_final:
                    self._make_final(results)
                take({recorder: window for recorder, (window, _) in results.items()})
            if not is_final:
                return

    def _make_final(self, results: Mapping[Recorder, tuple[SettledWindow, FitState]]) -> None:
        with self.calls.lock:
            for recorder, (window, state) in results.items():
                recorder.advance(window, state)

    def _find_timer(self, recorder: Recorder) -> HostTimer | None:
        """Give none until the job has a context on the GPU. Till then nothing is queued, so host time is right."""
        if (torch_cuda := cuda.started()) is None:
            return None
        target = recorder.target
        if target.ordinal is None and target.device:
            target = recorder.target = replace(target, ordinal=cuda.ordinal_of(target.device.info))
        if target.ordinal is None:
            return HostTimer(self._clock.now)
        is_used = self._gpus.has_context(target.ordinal)
        if is_used is None and self._gpus.has_choice and (target.by_default or target.is_spare):
            # Nothing tells. A job that has yet to choose among its GPUs has its first call in which to do so.
            is_current = target.ordinal == cuda.current_ordinal()
            is_used = recorder.timeline.has_marked and (is_current or not target.by_default)
        return None if is_used is False else CudaTimer(self._clock.now, torch_cuda, target.ordinal)
