"""Closes runs. Their work is finished, the idle after it is waited for or put off, and their segments are logged."""

from __future__ import annotations

import logging
import math
from collections.abc import Sequence

from energy_tracking.analysis.flags import flag
from energy_tracking.options import IdlePlan
from energy_tracking.record.segment import Segment
from energy_tracking.recorder.calls import own_calls
from energy_tracking.recorder.recorder import Recorder
from energy_tracking.recorder.recorders import Recorders
from energy_tracking.runs.builder import SegmentBuilder
from energy_tracking.runs.ledger import Ledger
from energy_tracking.runs.ledgers import MAX_UNPAIRED, Ledgers
from energy_tracking.runs.waiting import Waiting, has_recent_idle
from energy_tracking.runtime import process
from energy_tracking.runtime.clock import Clock

SHORT_S = 30.0  # beside a longer run, an idle is little to wait for

log = logging.getLogger(__name__)


class Closer:
    """Closes ledgers on the caller's own thread. It holds no lock while it sleeps, hashes or fits."""

    def __init__(self, recorders: Recorders, ledgers: Ledgers, clock: Clock) -> None:
        self._recorders, self._ledgers, self._clock = recorders, ledgers, clock
        self._last_tasks: list[str] = []
        self._last_closed_s = -math.inf

    def is_busy_elsewhere(self, ledger: Ledger) -> bool:
        """Say whether the run has calls in flight that the caller is not inside."""
        others = set(self._recorders.calls.in_flight()) - own_calls()
        return any(self._ledgers.of_label(call.label) is ledger for call in others)

    def goes_on_elsewhere(self, ledger: Ledger) -> bool:
        """Say of a ledger that a flush has left open whether that is for other threads' calls, and not the caller's."""
        is_inside = any(self._ledgers.of_label(call.label) is ledger for call in own_calls())
        return not is_inside or self.is_busy_elsewhere(ledger)

    def is_disturbed(self, ledger: Ledger) -> bool:
        """Say whether other threads are at work on the run's GPUs, so that no idle can be had there."""
        with self._recorders.calls.lock:
            return any(recorder.timeline.has_calls_besides(own_calls()) for recorder in list(ledger.builders))

    def can_put_off_idle(self, ledger: Ledger) -> bool:
        """Say whether the run may close now, on the idle that opened it, and be revised once the next is seen."""
        if ledger.coordinator.size > 1 or ledger.trial is not None:
            return False
        if not (ledger.plan.waits and ledger.plan.measures):
            return True
        sensors = [recorder for recorder, builder in list(ledger.builders.items()) if builder.is_counted]
        has_idles = all(has_recent_idle(each, ledger.plan, self._clock.now()) for each in sensors if each.sensor)
        return has_idles and len(self._ledgers.unpaired) < MAX_UNPAIRED / 2

    def is_in_sweep(self, ledgers: Sequence[Ledger]) -> bool:
        """Say whether they are short and repeat what was closed just before, so that more of the kind are likely."""
        return bool(ledgers) and all(
            sorted(each.tasks.names) == self._last_tasks
            and self._clock.now() - SHORT_S < each.opened_s < self._last_closed_s + SHORT_S
            and self.can_put_off_idle(each)
            for each in ledgers
        )

    def leave(self, ledger: Ledger) -> None:
        """Have the collector close a run once its calls are settled. Nothing waits."""
        self._recorders.calls.resolve()
        ledger.tasks.hash_states()
        with self._recorders.lock:
            self._recorders.calls.expire_factories()
            ledger.left_s = self._clock.now()

    def close(
        self, ledgers: list[Ledger], *, failed: bool, wants_idle: bool, is_patient: bool = False, is_last: bool = False
    ) -> list[Segment]:
        """Close the ledgers, and return this rank's segments. Ctrl-C is raised again once they are logged.

        With `wants_idle`, it waits for the idle after their work and after that of any earlier run that lacks one.
        `is_patient` waits for as long as the job's other ranks go on working.
        """
        log.debug("Closing %s", ", ".join(str(each.run) for each in ledgers))
        builders = [builder for ledger in ledgers for builder in list(ledger.builders.values())]
        if wants_idle := wants_idle and not failed:
            builders = [each.builder for each in list(self._ledgers.unpaired)] + builders
        recorders = list(dict.fromkeys(builder.recorder for builder in builders))
        self._recorders.finish_work(recorders, failed)
        is_cut_short = True
        with Waiting(self._recorders, recorders, self._clock) as waiting:
            try:
                self._wait(ledgers, builders if wants_idle else [], waiting, failed, is_patient)
                process.sigterm.wait_if_signalled()
                is_cut_short = failed
            finally:
                segments = self._log(ledgers, builders, waiting, failed, is_cut_short, is_last)
        return segments

    def _wait(
        self,
        ledgers: Sequence[Ledger],
        builders: Sequence[SegmentBuilder],
        waiting: Waiting,
        failed: bool,
        patient: bool,
    ) -> None:
        quiet_from_s = self._clock.now()
        waiting.for_last_readings()
        for ledger in () if failed else ledgers:
            if ledger.coordinator.size > 1:
                ledger.coordinator.wait_to_close(patient)
                quiet_from_s = self._clock.now()  # another rank may have been at work on this GPU
            if all(builder.is_gpu for builder in builders):  # work for the CPU, so not where that is measured
                ledger.run.prepare_report()
        try:
            for plan, recorders in _by_plan(builders).items():
                waiting.for_idle(recorders, plan, quiet_from_s, is_opening=False)
        finally:
            for ledger in () if failed else ledgers:  # after the idle, as a GPU cools meanwhile
                if not ledger.is_left and not self.is_busy_elsewhere(ledger):
                    ledger.tasks.hash_states()
        for ledger in ledgers:
            ledger.coordinator.wait_for_segments(failed, ledger.plan.longest_wait_s)

    def _log(
        self,
        ledgers: list[Ledger],
        builders: Sequence[SegmentBuilder],
        waiting: Waiting,
        failed: bool,
        is_cut_short: bool,
        is_last: bool,
    ) -> list[Segment]:
        self._recorders.calls.resolve()
        self._ledgers.cut(list(dict.fromkeys(builder.recorder for builder in builders)))
        with self._recorders.lock:
            latest = {builder.recorder: builder for builder in builders if builder.is_counted}
            for recorder in latest.keys() & waiting.drawn.keys():  # one run is told of each wait, so it counts once
                latest[recorder].waits.append(waiting.drawn[recorder])
            for ledger in ledgers:
                if failed and not ledger.is_left:
                    ledger.flags |= flag("interrupted")
                self._last_tasks, self._last_closed_s = sorted(ledger.tasks.names), self._clock.now()
            segments = self._ledgers.close(ledgers, is_cut_short, is_last)
            self._ledgers.revise()
        for ledger in ledgers:
            ledger.coordinator.close(is_cut_short, ledger.plan.longest_wait_s)
            if ledger in self._ledgers.all:
                ledger.coordinator.resume_work()
        return segments


def _by_plan(builders: Sequence[SegmentBuilder]) -> dict[IdlePlan, list[Recorder]]:
    """Give the GPUs whose idle is wanted under each plan."""
    plans: dict[IdlePlan, list[Recorder]] = {}
    for builder in builders:
        if builder.plan.measures and builder.is_counted and builder.recorder not in plans.get(builder.plan, ()):
            plans.setdefault(builder.plan, []).append(builder.recorder)
    return plans
