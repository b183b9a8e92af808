"""Takes the idles around measurements. While one waits, all are paused, so the wait is charged to no task."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Sequence

from energy_tracking.analysis.attribution import EDGE_S
from energy_tracking.analysis.flags import flag
from energy_tracking.engine.idling import Idler, Idles
from energy_tracking.engine.measurement import Measurement
from energy_tracking.engine.meter import Meter
from energy_tracking.options import IdlePlan
from energy_tracking.runtime.clock import Clock


class Pairing:
    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._opened: list[Measurement] = []
        self._idler = Idler(clock)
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
            found = self._idler.latest(sensors, plan) or self._idler.already_seen(sensors, plan, self._busy_until())
            if found:
                return found
        for meter in meters:
            meter.timeline.timer.synchronize()
        if plan.measures:
            return self._idler.wait(sensors, plan, self._clock.now(), "before the work")
        self._clock.sleep(EDGE_S + max(sensor.lag_s for sensor in sensors))  # the ticks just before the first span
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
            self._clock.sleep_until(self._busy_until_s + EDGE_S + max(lags_s))  # the ticks just after the last span
        return quiet_from_s

    def closing_idles(self, measurements: Sequence[Measurement], quiet_from_s: float) -> dict[Measurement, Idles]:
        idles: dict[Measurement, Idles] = {}
        for plan in {measurement.plan for measurement in measurements if measurement.plan.measures}:
            alike = [measurement for measurement in measurements if measurement.plan == plan]
            if sensors := list(dict.fromkeys(sensor for measurement in alike for sensor in measurement.sensors)):
                found = self._idler.already_seen(sensors, plan, self._busy_until_s)
                found = found or self._idler.wait(sensors, plan, quiet_from_s, "after the work (Ctrl-C skips this)")
                idles |= dict.fromkeys(alike, found)
        return idles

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
