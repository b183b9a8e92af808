"""Opens and closes measurements between idles. While one waits, all are paused, so the wait is charged to no task."""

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
from energy_tracking.record.segment import Segment
from energy_tracking.runtime.clock import Clock


class Pairing:
    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self.measurements: list[Measurement] = []  # the open ones
        self._idler = Idler(clock)
        self._busy_until_s = -math.inf  # of those that have closed

    def open(self, measurement: Measurement, meters: Sequence[Meter], fresh_idle: bool) -> None:
        plan, team = measurement.plan, measurement.team
        if not measurement.meters:
            team.follow(measurement.run)
        with self._paused():
            for meter in meters:
                meter.timeline.adopt_timer()  # before the idle, as a CUDA context adds to idle power
            team.arrive_to_open()
            idles = self._opening_idles(meters, plan, fresh_idle)
            team.leave_to_work(_length_s(plan))
            measurement.open(meters, idles)
            if measurement not in self.measurements:
                self.measurements.append(measurement)
            measurement.report()

    def close(self, measurements: Sequence[Measurement], failed: bool = False, patient: bool = False) -> list[Segment]:
        """Ctrl-C is raised again once the figures are logged, on their opening idle."""
        idles: dict[Measurement, Idles] = {}
        hurried = True
        with self._paused():
            try:
                self._finish(measurements, failed, patient, idles)
                for measurement in measurements:
                    measurement.team.gather(failed, _length_s(measurement.plan))
                hurried = failed
            finally:
                segments = [segment for each in measurements for segment in each.close(idles.get(each, {}))]
                self.measurements = [each for each in self.measurements if each.meters]
                for measurement in measurements:
                    measurement.team.leave_closed(hurried, _length_s(measurement.plan))
                    if measurement.meters:
                        measurement.team.work()
        return segments

    def _opening_idles(self, meters: Sequence[Meter], plan: IdlePlan, fresh: bool) -> Idles:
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

    def _finish(
        self, measurements: Sequence[Measurement], failed: bool, patient: bool, idles: dict[Measurement, Idles]
    ) -> None:
        for measurement in measurements:
            measurement.finish_work(failed)
            measurement.flags |= flag("interrupted") if failed else {}
        self._busy_until_s = self._busy_until()
        quiet_from_s = self._clock.now()
        if lags_s := [sensor.lag_s for measurement in measurements for sensor in measurement.sensors]:
            self._clock.sleep_until(self._busy_until_s + EDGE_S + max(lags_s))  # the ticks just after the last span
        if failed:
            return
        if any([measurement.hash_states() for measurement in measurements]):  # noqa: C419 (every one must hash)
            quiet_from_s = self._clock.now()
        for team in (measurement.team for measurement in measurements if measurement.team.size > 1):
            team.arrive_to_close(patient)
            quiet_from_s = self._clock.now()  # another rank may have been at work on this board
        if all(sensor.device.info.kind == "gpu" for each in self.measurements for sensor in each.sensors):
            for measurement in measurements:  # work for the CPU, so not where that is measured
                measurement.run.expect_end()
        for plan in {measurement.plan for measurement in measurements if measurement.plan.measures}:
            alike = [measurement for measurement in measurements if measurement.plan == plan]
            if sensors := list(dict.fromkeys(sensor for measurement in alike for sensor in measurement.sensors)):
                found = self._idler.already_seen(sensors, plan, self._busy_until_s)
                found = found or self._idler.wait(sensors, plan, quiet_from_s, "after the work (Ctrl-C skips this)")
                idles |= dict.fromkeys(alike, found)

    def _busy_until(self) -> float:
        return max([self._busy_until_s, *(measurement.busy_until_s for measurement in self.measurements)])

    @contextlib.contextmanager
    def _paused(self) -> Iterator[None]:
        for measurement in self.measurements:
            measurement.pause()
        try:
            yield
        finally:
            for measurement in self.measurements:
                measurement.resume()


def _length_s(plan: IdlePlan) -> float:
    return plan.settle_s + plan.idle_s
