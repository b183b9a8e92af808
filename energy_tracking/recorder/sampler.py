"""One thread that reads one device, at a low and steady rate. Only it calls the driver, so only it can hang."""

from __future__ import annotations

import math
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterable

import numpy as np

from energy_tracking.analysis.data import READING, TELEMETRY, Rows
from energy_tracking.analysis.flags import Flags
from energy_tracking.analysis.readout import COUNTER, MAX_POWER_GAP_S, POWER_SAMPLES, USUAL_PERIOD_S
from energy_tracking.analysis.sensor import unfit_counter
from energy_tracking.devices.base import Device, DeviceError
from energy_tracking.devices.gpu import Gpu
from energy_tracking.recorder.schedule import read_gaps_s, sample_gaps_s
from energy_tracking.runtime.clock import Clock

TELEMETRY_EVERY_S = 1.0
TELEMETRY_NEEDS_S = 0.05  # of the gap to the next read
POLL_S = 0.005
HISTORY_S, MAX_TELEMETRY = 60, 120
JUDGED_S = 3.0  # of the latest readings, by which the counter is judged
RETRY_COUNTER_S = 60.0
SLOW_READ_S = 0.15  # a counter's slowest on record took 20 ms
QUICK_READ_S = 0.003
HANGING_S = 2.0
TURNS, TURN_S = 20, 0.002  # for which the interpreter is left to a silent sampler, before its driver is blamed

_Row = tuple[float, ...]


class Feed:
    """A reader's own queue of readings. It fills for as long as it is held."""

    def __init__(self, readings: Iterable[_Row], telemetry: Iterable[_Row]) -> None:
        self.readings, self.telemetry = deque(readings), deque(telemetry)

    def drain(self) -> tuple[Rows, Rows]:
        """The readings and the telemetry since the last call."""
        return (
            np.array([self.readings.popleft() for _ in range(len(self.readings))], READING),
            np.array([self.telemetry.popleft() for _ in range(len(self.telemetry))], TELEMETRY),
        )


class Sampler:
    """Reads one device all the time, and keeps the last minute's readings."""

    def __init__(self, device: Device, clock: Clock) -> None:
        self.device, self.clock = device, clock
        self.failure: str | None = "the driver does not answer"  # why the sensor has never been read
        self.source = COUNTER  # until the counter turns out to be missing or unfit
        self.flags: Flags = {}  # why it is unfit
        self._readings: deque[_Row] = deque()
        self._telemetry: deque[_Row] = deque(maxlen=MAX_TELEMETRY)
        self._feeds: weakref.WeakSet[Feed] = weakref.WeakSet()
        self._telemetry_due_s = 0.0
        self._due_s, self._usual_gaps_s, self._brief_gaps_s = clock.now(), read_gaps_s(), sample_gaps_s()
        self.started_s = self._heard_s = self._judged_s = clock.now()
        self._slow = False  # the last read was. Each further call might cost as long, so only the counter is read
        self._lock = threading.Lock()
        self.stop = clock.repeat(self._sample, "energy-sampler")

    def feed(self, since_s: float = -math.inf) -> Feed:
        """Open a queue of the readings to come, which starts with those of the last minute since that moment."""
        with self._lock:
            readings = (row for row in self._readings if row[0] >= since_s)
            self._feeds.add(feed := Feed(readings, (row for row in self._telemetry if row[0] >= since_s)))
        return feed

    @property
    def lag_s(self) -> float:
        """How much longer than a counter's its readings take to show the end of some work."""
        with self._lock:
            gap_s = self._readings[-1][0] - self._readings[-2][0] if len(self._readings) > 1 else 0.0
        lag_s = (self.device.info.power_window_s or 0) + 2 * min(gap_s, MAX_POWER_GAP_S)
        return lag_s if self.source == POWER_SAMPLES else 0.0

    def hanging_s(self) -> float:
        """For how long the driver has not answered. 0 if it has, or if the job is keeping the interpreter from us."""
        heard_s = self._heard_s
        if (silent_s := self.clock.now() - heard_s) < HANGING_S:
            return 0.0
        for _ in range(TURNS):
            before_s = self.clock.now()
            time.sleep(TURN_S)
            if self._heard_s != heard_s or self.clock.now() > before_s + SLOW_READ_S:
                return 0.0
        return silent_s

    def retry_counter(self) -> bool:
        """Go back to a counter that failed some time ago, which must then be judged afresh. Whether it did."""
        if due := bool(self.flags.keys() & {"counter_failing", "counter_frozen"}):
            due = self.clock.now() > self._judged_s + RETRY_COUNTER_S
        if due:
            self.source, self.flags = COUNTER, {}
        return due

    def judge_counter(self, quiet_from_s: float) -> None:
        """Go over to power readings, if the counter has just shown itself unfit."""
        if self.source == COUNTER:
            self._judged_s = self.clock.now()
            readings, _ = self.feed(self.clock.now() - JUDGED_S).drain()
            self.flags = unfit_counter(readings, quiet_from_s, self.device.info.power_window_s)
            self.source = POWER_SAMPLES if self.flags else COUNTER

    @property
    def lists_us(self) -> bool:
        """Whether the driver says that this process holds memory on the GPU."""
        return bool(self._telemetry) and self._telemetry[-1][_COLUMNS.index("own_memory_bytes")] > 0

    def wait_for_first_read(self, timeout_s: float) -> None:
        while not self._telemetry and self.clock.now() < self.started_s + timeout_s:  # which follows a reading
            self.clock.sleep(POLL_S)

    def ask_for_telemetry(self) -> None:
        self._telemetry_due_s = 0.0

    def fresh_telemetry(self, timeout_s: float) -> dict[str, float | None]:
        """Readings taken from now on. All are None if none come in time."""
        asked_s = self.clock.now()
        self.ask_for_telemetry()
        while not (self._telemetry and (row := self._telemetry[-1])[0] >= asked_s):
            if self.clock.now() > asked_s + timeout_s:
                return dict.fromkeys(_COLUMNS)
            self.clock.sleep(POLL_S)
        return {name: None if math.isnan(value) else value for name, value in zip(_COLUMNS, row, strict=True)}

    def _sample(self) -> float:
        """Returns when the next read is due."""
        self._heard_s = self.clock.now()  # till now, the driver was not being asked
        self._reading()
        hurried = (self.device.info.power_window_s or 0) < USUAL_PERIOD_S and self.source == POWER_SAMPLES
        gap_s = next(self._brief_gaps_s if hurried else self._usual_gaps_s)
        if (hurried or gap_s > TELEMETRY_NEEDS_S) and not self._slow and self.clock.now() >= self._telemetry_due_s:
            self._read_telemetry()
        # A late read does not lower the rate, but after a stall there is no burst to catch up.
        self._due_s = max(self._due_s + gap_s, self.clock.now() - min(gap_s, TELEMETRY_NEEDS_S))
        return self._due_s

    def _reading(self) -> None:
        """A read that fails is a reading too, with NaN for what is missing."""
        reading = self._relayed_reading() or self._timely(self._direct_reading())
        if reading is None or (
            self._readings and reading[0] <= self._readings[-1][0]
        ):  # a program may have no newer reading
            return
        with self._lock:
            for queue in (self._readings, *(feed.readings for feed in self._feeds)):
                queue.append(reading)
            while self._readings[0][0] < reading[0] - HISTORY_S:
                self._readings.popleft()

    def _timely(self, reading: _Row) -> _Row | None:
        """A read is slow if the driver took its time, or if it answered at once and the job then kept the interpreter.

        A lone one may be either, so its time is unknown. Several in a row are the job's doing.
        """
        (time_s, latency_s, *readings), slow = reading, self._slow
        self._slow = latency_s > SLOW_READ_S and self.source == COUNTER
        if not self._slow:
            return reading
        return (time_s - latency_s / 2, QUICK_READ_S, *readings) if slow else None

    def _relayed_reading(self) -> _Row | None:
        try:
            relayed = self.device.relayed_power() if isinstance(self.device, Gpu) else None
        except DeviceError:
            return None  # a direct read fails too, and keeps the cause
        if relayed is None:
            return None
        self.source, self.failure = POWER_SAMPLES, None
        return *relayed[0], math.nan, relayed[1]

    def _direct_reading(self) -> _Row:
        before_s = self.clock.now()
        # The made-up GPU has no second readout by which to check its first.
        power_w = math.nan if self._slow or self.device.info.source == "simulated" else self._read(self.device.power_w)
        energy_mj = math.nan
        if self.source == COUNTER:
            before_s = self.clock.now()
            energy_mj = self._read(self.device.energy_mj)
        after_s = self.clock.now()
        if self.failure and not (math.isnan(energy_mj) and math.isnan(power_w)):
            self.source, self.failure = POWER_SAMPLES if math.isnan(energy_mj) else COUNTER, None
        return (before_s + after_s) / 2, after_s - before_s, energy_mj, power_w

    def _read(self, sensor: Callable[[], float]) -> float:
        try:
            return sensor()
        except DeviceError as error:
            self.failure = self.failure and str(error)
            return math.nan

    def _read_telemetry(self) -> None:
        now_s = self.clock.now()
        self._telemetry_due_s = now_s + TELEMETRY_EVERY_S
        readings = {"time_s": now_s, **self.device.telemetry()}
        row = tuple(readings.get(name, math.nan) for name in _COLUMNS)
        with self._lock:
            for queue in (self._telemetry, *(feed.telemetry for feed in self._feeds)):
                queue.append(row)


_COLUMNS = TELEMETRY.names or ()
