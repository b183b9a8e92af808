"""Gets an idle for each board, waiting for one only when none that is at hand will do."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TypeAlias

from energy_tracking import console
from energy_tracking.analysis.data import between
from energy_tracking.analysis.idle import CONTEXT_S, SURE, Idle, drawn, measure_idle
from energy_tracking.options import IdlePlan
from energy_tracking.recorder.sampler import TELEMETRY_EVERY_S, Sampler
from energy_tracking.runtime.clock import Clock

Idles: TypeAlias = dict[Sampler, Idle | None]

REUSE_S = 30.0  # for how long the idle that closed one pair may open the next
MIN_IDLE_S = 0.4  # a shorter window may not hold two whole ticks
LAST_READING_S = 0.15
MIN_QUIET_READINGS = 3
MAX_QUIET_SWING = 0.1  # of the idle power
ROUGH_IDLE = 0.005  # an error above this share of the power comes from ticks that were placed on too few stamps
YOUNG_S = 3.0  # of stamps; fewer can suit a wrong period so well that no error shows


class Idler:
    def __init__(self, clock: Clock, sleep_until: Callable[[float], None]) -> None:
        self._clock, self._sleep_until = clock, sleep_until
        self._latest: dict[Sampler, tuple[IdlePlan, Idle, float]] = {}  # each with when it last served

    def latest(self, samplers: Sequence[Sampler], plan: IdlePlan) -> Idles | None:
        """The idles last measured, if all are recent and were taken to this plan."""
        idles: Idles = {
            sampler: idle
            for sampler, (its_plan, idle, served_s) in self._latest.items()
            if sampler in samplers and its_plan == plan and (self._clock.now() - served_s < REUSE_S or not plan.waits)
        }
        return idles if len(idles) == len(samplers) else None

    def already_seen(self, samplers: Sequence[Sampler], plan: IdlePlan, busy_until_s: float) -> Idles | None:
        """The idles in what the samplers have just read, if every board has been quiet for long enough."""
        idles = {sampler: _quiet_idle(sampler, plan, busy_until_s) for sampler in samplers}
        return self.remember(idles, plan) if all(idles.values()) else None

    def wait(self, samplers: Sequence[Sampler], plan: IdlePlan, quiet_from_s: float, purpose: str) -> Idles:
        feeds = {sampler: sampler.feed() for sampler in samplers}
        start_s = max(quiet_from_s + plan.settle_s, self._clock.now())
        end_s = start_s + max(plan.idle_s, MIN_IDLE_S)
        info = samplers[0].device.info
        kind = "simulated GPU's" if info.source == "simulated" else f"{info.kind.upper()}'s"
        console.say(f"energy-tracking: waiting {end_s - self._clock.now():.1f} s for the {kind} idle power {purpose}")
        # The first reading shows how the board cools, and the last whether its clocks held to the end.
        for moment_s in (end_s - LAST_READING_S, end_s):
            for sampler in samplers:
                sampler.ask_for_telemetry()
            self._sleep_until(moment_s)
        idles: Idles = {}
        for sampler, feed in feeds.items():
            sampler.judge_counter(quiet_from_s)
            stamps, telemetry = feed.drain()
            idle = measure_idle(stamps, telemetry, start_s, end_s, plan.settle_s, sampler.source)
            idles[sampler] = idle and replace(idle, wait=drawn(stamps, quiet_from_s, end_s, sampler.source))
        return self.remember(idles, plan)

    def remember(self, idles: Idles, plan: IdlePlan) -> Idles:
        self._latest |= {sampler: (plan, idle, self._clock.now()) for sampler, idle in idles.items() if idle}
        return idles


def sharpened(idle: Idle, sampler: Sampler) -> Idle:
    """A short first idle, measured again now that later stamps have shown the board's period."""
    start_s, end_s, power_w = idle.window.start.time_s, idle.window.end.time_s, idle.window.average_power_w
    if sampler.clock.now() > end_s + CONTEXT_S + 2 * TELEMETRY_EVERY_S:
        return idle
    stamps, telemetry = sampler.feed().drain()
    if idle.error_w <= ROUGH_IDLE * power_w and stamps["time_s"][0] < end_s - YOUNG_S:
        return idle
    if (again := measure_idle(stamps, telemetry, start_s, end_s, idle.settle_s, idle.source)) is None:
        return idle
    refuted = abs(again.window.average_power_w - power_w) > SURE * again.error_w
    return replace(again, wait=idle.wait) if refuted or again.error_w < idle.error_w else idle


def _quiet_idle(sampler: Sampler, plan: IdlePlan, busy_until_s: float) -> Idle | None:
    stamps, telemetry = sampler.feed().drain()
    if len(telemetry) < MIN_QUIET_READINGS or telemetry["time_s"][-1] < sampler.clock.now() - 2 * TELEMETRY_EVERY_S:
        return None
    end_s = float(telemetry["time_s"][-1])
    start_s = end_s - max(plan.idle_s, MIN_IDLE_S)
    quiet_from_s = min(start_s - plan.settle_s, float(telemetry["time_s"][-MIN_QUIET_READINGS]))
    unused = (between(telemetry, quiet_from_s, end_s)["utilization_pct"] == 0).all()
    if not unused or quiet_from_s < max(busy_until_s, telemetry["time_s"][0]):
        return None
    sampler.judge_counter(quiet_from_s)
    idle = measure_idle(stamps, telemetry, start_s, end_s, plan.settle_s, sampler.source)
    # Utilisation is read only now and then. The stamps miss nothing.
    return idle if idle and idle.swing_w <= MAX_QUIET_SWING * idle.window.average_power_w else None
