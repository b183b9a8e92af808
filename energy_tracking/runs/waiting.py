"""The wait for idle power. It is the caller's own sleep: it holds no lock, and other threads' calls go ahead."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from energy_tracking import console
from energy_tracking.analysis.data import EDGE_S, Window
from energy_tracking.analysis.idle import Idle, drawn, is_asleep, measure_idle
from energy_tracking.analysis.quiet import IdleRule, find_idles
from energy_tracking.options import IdlePlan
from energy_tracking.recorder.calls import own_calls
from energy_tracking.recorder.recorder import Recorder
from energy_tracking.recorder.recorders import Recorders
from energy_tracking.runtime.clock import Clock

POLL_S = 0.15
MIN_IDLE_S = 0.4  # a shorter window may not hold two whole updates
UPDATES_LOST_S = 0.4  # by which an idle may fall short of its window, as it runs from one update to another
SLOW_UPDATES_S = 0.7  # by which a window begins earlier if it holds too few updates, as some drivers give two a second
OPENING_SETTLE_S, CLOSING_SETTLE_S = 0.5, 1.0  # the most that a GPU is given whose clocks are not raised
SEARCHED_S = 15.0  # of the latest readings, for quiet that was already seen
RECENT_S = 120.0  # for which an idle may open new work
YOUNG_S = 6.0  # of readings. Fewer can suit a wrong period so well that no error shows
FRESH_TELEMETRY_S = 0.3


class Waiting:
    """A time in which this thread does no work. The calls that it is inside are not charged for it.

    It holds for each GPU on which no other call is in flight, until one begins there.
    """

    def __init__(self, recorders: Recorders, chosen: Sequence[Recorder], clock: Clock) -> None:
        self.drawn: dict[Recorder, Window] = {}  # by each GPU, if there was an idle to wait for
        self._recorders, self._chosen, self._clock = recorders, chosen, clock
        self._own_calls = own_calls()

    def __enter__(self) -> Waiting:
        with self._recorders.calls.lock:
            waits = {each: each.timeline.start_wait(self._own_calls) for each in self._chosen}
        self._waits = {recorder: wait for recorder, wait in waits.items() if wait}
        return self

    def __exit__(self, *_: object) -> None:
        with self._recorders.calls.lock:
            for recorder, wait in self._waits.items():
                recorder.timeline.end_wait(wait, self._own_calls)

    def is_undisturbed(self, recorder: Recorder) -> bool:
        """Say whether no other call has been in flight on that GPU since the wait began."""
        return recorder in self._waits and self._waits[recorder].end_s > self._clock.now()

    def for_last_readings(self) -> None:
        """Wait until the sensors have shown the updates just after the last span."""
        if lags_s := [each.lag_s for each in self._chosen if each.sensor]:
            self._clock.sleep_until(max(each.timeline.busy_until_s for each in self._chosen) + EDGE_S + max(lags_s))

    def for_idle(self, recorders: Sequence[Recorder], plan: IdlePlan, quiet_from_s: float, is_opening: bool) -> None:
        """Wait until each GPU has shown its idle power, which it may have done already. Each recorder keeps its idle.

        One that is not quiet by the time that the plan allows is measured as it is, and the idle's faults tell of that.
        """
        owed = [each for each in recorders if each.sensor and self.is_undisturbed(each)]
        owed = [each for each in owed if plan.by_protocol or not self._has_seen_idle(each, plan, is_opening)]
        if not (owed and plan.waits):
            return
        waited = list(owed)
        longest_s = max(_longest_wait_s(each, plan, quiet_from_s, is_opening) for each in owed)
        _announce(owed[0], quiet_from_s + longest_s - self._clock.now(), is_opening)
        while owed:
            due_s = {each: quiet_from_s + _longest_wait_s(each, plan, quiet_from_s, is_opening) for each in owed}
            for each in owed:
                each.read_telemetry_soon()
            self._clock.sleep_until(min(self._clock.now() + POLL_S, *due_s.values()))
            owed = [each for each in owed if self.is_undisturbed(each)]
            owed = [each for each in owed if not self._is_done(each, plan, quiet_from_s, due_s[each], is_opening)]
        for each in waited:
            wait = self._waits[each]
            readings, _ = each.readings_since(wait.start_s)
            if window := drawn(readings, wait.start_s, min(wait.end_s, self._clock.now()), each.state.sensor.source):
                self.drawn[each] = window

    def _is_done(self, recorder: Recorder, plan: IdlePlan, quiet_from_s: float, due_s: float, is_opening: bool) -> bool:
        if self._clock.now() < due_s:
            return plan.settle_s is None and self._finds_idle(recorder, plan, is_opening)
        start_s = due_s - _rule(recorder, plan).idle_s
        readings, telemetry = recorder.readings_since(start_s - SEARCHED_S)
        source = recorder.state.sensor.source
        settle_s = start_s - quiet_from_s if plan.settle_s is None else plan.settle_s
        idle = measure_idle(readings, telemetry, start_s, due_s, settle_s, source)
        if idle is None and plan.settle_s is None:
            start_s = max(quiet_from_s, start_s - SLOW_UPDATES_S)
            idle = measure_idle(readings, telemetry, start_s, due_s, start_s - quiet_from_s, source)
        if idle:
            self._keep(recorder, idle)
        return True

    def _has_seen_idle(self, recorder: Recorder, plan: IdlePlan, is_opening: bool) -> bool:
        if is_opening and recorder.sensor:
            recorder.sensor.fresh_telemetry(FRESH_TELEMETRY_S)
        serves = any(self._serves(idle, recorder, plan, is_opening) for idle in recorder.idles)
        return serves or self._finds_idle(recorder, plan, is_opening)

    def _finds_idle(self, recorder: Recorder, plan: IdlePlan, is_opening: bool) -> bool:
        now_s, rule = self._clock.now(), _rule(recorder, plan)
        start_s = max(recorder.timeline.busy_until_s, now_s - SEARCHED_S - rule.idle_s)
        readings, telemetry = recorder.readings_since(now_s - SEARCHED_S - rule.idle_s)
        idles = find_idles(readings, telemetry, recorder.state.sensor.source, rule, start_s, now_s)
        if not (serving := [idle for idle in idles if self._serves(idle, recorder, plan, is_opening)]):
            return False
        self._keep(recorder, serving[-1] if is_opening else serving[0])
        return True

    def _serves(self, idle: Idle, recorder: Recorder, plan: IdlePlan, is_opening: bool) -> bool:
        """Say whether an idle comes after the work so far, or for new work, shows the GPU as it is now."""
        if not is_opening:
            return suits(idle, plan) and idle.window.start.time_s > recorder.timeline.busy_until_s
        latest = recorder.readings_since(self._clock.now() - YOUNG_S)[1][-1:]
        is_alike = (is_asleep(latest) == idle.asleep).all() and not (
            idle.contexts == 0 and latest["contexts"].sum() > 0
        )
        return suits(idle, plan) and bool(is_alike) and idle.window.end.time_s > self._clock.now() - RECENT_S

    def _keep(self, recorder: Recorder, idle: Idle) -> None:
        with self._recorders.lock:
            recorder.add_idles([idle], replacing=True)


def suits(idle: Idle, plan: IdlePlan) -> bool:
    """Say whether an idle was measured as the plan asks."""
    if plan.by_protocol and idle.settle_s != plan.settle_s:
        return False
    return idle.settle_s >= (plan.settle_s or 0) and idle.window.duration_s >= (plan.idle_s or 0) / 2 - UPDATES_LOST_S


def needs_opening_wait(recorder: Recorder, plan: IdlePlan) -> bool:
    """A GPU has one opening wait in a process. Only a task that gives other lengths for its idles gets another."""
    if plan.settle_s is None and plan.idle_s is None:
        return not recorder.waited_for
    return plan not in recorder.waited_for


def has_recent_idle(recorder: Recorder, plan: IdlePlan, now_s: float) -> bool:
    """Say whether the GPU was lately seen at rest as its work finds it: awake, and with its context."""
    idles = [idle for idle in recorder.idles if suits(idle, plan) and idle.window.end.time_s > now_s - RECENT_S]
    has_context = recorder.readings_since(now_s - YOUNG_S)[1]["contexts"][-1:].sum() > 0
    return any(not idle.asleep and not (idle.contexts == 0 and has_context) for idle in idles)


def sharpen_first_idle(recorders: Recorders, recorder: Recorder, now_s: float) -> None:
    """Measure a GPU's first idle again, now that later readings have shown the period of its updates."""
    if not (recorder.sensor and recorder.idles):
        return
    idle = recorder.idles[0]
    start_s, end_s = idle.window.start.time_s, idle.window.end.time_s
    if now_s - YOUNG_S < end_s < recorder.sensor.started_s + YOUNG_S:
        readings, telemetry = recorder.readings_since(start_s - YOUNG_S)
        slack_s = (recorder.state.sensor.period_s or 0.1) / 10  # its ends are updates, which a new fit moves a little
        if again := measure_idle(readings, telemetry, start_s - slack_s, end_s + slack_s, idle.settle_s, idle.source):
            with recorders.lock:
                recorder.add_idles([again], replacing=True)


def _rule(recorder: Recorder, plan: IdlePlan) -> IdleRule:
    rule = recorder.rule
    if plan.settle_s is not None:
        rule = replace(rule, settle_s=plan.settle_s, lingering_s=0.0, plateau_s=plan.settle_s)
    return replace(rule, idle_s=max(plan.idle_s, MIN_IDLE_S) if plan.idle_s else max(rule.idle_s, recorder.lag_s))


def _longest_wait_s(recorder: Recorder, plan: IdlePlan, quiet_from_s: float, is_opening: bool) -> float:
    rule = _rule(recorder, plan)
    if plan.settle_s is not None:
        return plan.settle_s + rule.idle_s
    _, telemetry = recorder.readings_since(quiet_from_s - 1)
    if rule.is_raised(telemetry).any():
        return rule.plateau_s + rule.idle_s
    return (OPENING_SETTLE_S if is_opening else CLOSING_SETTLE_S) + recorder.lag_s + rule.idle_s


def _announce(recorder: Recorder, longest_s: float, is_opening: bool) -> None:
    assert recorder.target.device is not None
    info = recorder.target.device.info
    kind = "simulated GPU" if info.source == "simulated" else info.kind.upper()
    when = "before the work" if is_opening else "after the work (Ctrl-C skips this)"
    console.say(f"energy-tracking: waiting up to {max(0.0, longest_s):.1f} s for the {kind}'s idle power {when}")
