"""Takes the idles around measurements. While one waits, all are paused, so the wait is charged to no task."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence

from energy_tracking.analysis.data import EDGE_S
from energy_tracking.analysis.flags import flag
from energy_tracking.engine.idling import Idler, Idles
from energy_tracking.engine.measurement import Measurement
from energy_tracking.engine.meter import Meter
from energy_tracking.options import IdlePlan
from energy_tracking.recorder.sampler import Sampler
from energy_tracking.runtime.clock import Clock

POLL_S = 0.01


class WantedError(Exception):
    """Another thread has a call to make, so a wait gives way."""


class Pairing:
    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._opened: list[Measurement] = []
        self.idler = Idler(clock, self._sleep_until)
        self.is_wanted: Callable[[], bool] | None = None  # while set, it is asked during each closing wait
        self._busy_until_s = -math.inf  # of those that have closed

    @property
    def measurements(self) -> list[Measurement]:
        """The open ones."""
        return [each for each in self._opened if each.meters]

    def open(self, measurement: Measurement, meters: Sequence[Meter], idles: Idles) -> None:
        measurement.open(meters, idles)
        self._opened = list(dict.fromkeys([*self.measurements, measurement]))

    def opening_idles(self, meters: Sequence[Meter], plan: IdlePlan, fresh: bool) -> Idles:
        if not (sensors := [meter.sensor for meter in meters if meter.sensor]):
            return {}
        retried = [sensor for sensor in sensors if plan.measures and not self.measurements and sensor.retry_counter()]
        if plan.measures and not (fresh or retried):
            found = self.idler.latest(sensors, plan) or self.idler.already_seen(sensors, plan, self._busy_until())
            if found:
                return found
        for meter in meters if plan.waits else ():
            meter.timeline.timer.synchronize()
        if plan.measures and plan.waits:
            return self.idler.wait(sensors, plan, self._clock.now(), "before the work")
        since_s = self._clock.now() if plan.waits else max(sensor.started_s for sensor in sensors)
        self._clock.sleep_until(since_s + EDGE_S + max(sensor.lag_s for sensor in sensors))  # the ticks before the work
        for sensor in sensors:  # there is no idle, in which a counter shows its faults best
            sensor.judge_counter(self._busy_until())
        return {}

    def finish_work(self, measurements: Sequence[Measurement], failed: bool) -> float:
        """Returns since when the boards have been quiet."""
        for measurement in measurements:
            measurement.finish_work(failed)
            measurement.flags |= flag("interrupted") if failed else {}
        self._busy_until_s = self._busy_until()
        quiet_from_s = self._clock.now()
        if lags_s := [sensor.lag_s for measurement in measurements for sensor in measurement.sensors]:
            self._sleep_until(self._busy_until_s + EDGE_S + max(lags_s))  # the ticks just after the last span
        return quiet_from_s

    def closing_idles(self, measurements: Sequence[Measurement], quiet_from_s: float) -> dict[Measurement, Idles]:
        idles: dict[Measurement, Idles] = {}
        for plan in {measurement.plan for measurement in measurements if measurement.plan.measures}:
            alike = [measurement for measurement in measurements if measurement.plan == plan]
            if sensors := list(dict.fromkeys(sensor for measurement in alike for sensor in measurement.sensors)):
                idles |= dict.fromkeys(alike, self.idles_after_work(sensors, plan, quiet_from_s))
        return idles

    def idles_after_work(self, sensors: Sequence[Sampler], plan: IdlePlan, quiet_from_s: float | None = None) -> Idles:
        if (found := self.idler.already_seen(sensors, plan, self._busy_until_s)) or not plan.waits:
            return found or {}
        return self.idler.wait(sensors, plan, quiet_from_s or self._clock.now(), "after the work (Ctrl-C skips this)")

    def _sleep_until(self, moment_s: float) -> None:
        while self.is_wanted and self._clock.now() < moment_s - POLL_S:
            if self.is_wanted():
                raise WantedError
            self._clock.sleep(POLL_S)
        self._clock.sleep_until(moment_s)

    def _busy_until(self) -> float:
        return max([self._busy_until_s, *(measurement.busy_until_s for measurement in self.measurements)])

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        for measurement in self.measurements:
            measurement.pause()
        try:
            yield
        finally:
            for measurement in self.measurements:
                measurement.resume()
