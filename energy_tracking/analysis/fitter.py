"""Fits one block after another, and carries what each has taught it about the sensor into the next."""

from __future__ import annotations

import math

import numpy as np

from energy_tracking.analysis import sensor
from energy_tracking.analysis.attribution import ANY_OFFSET, Attribution, attribute, attribute_samples, unshared
from energy_tracking.analysis.data import Rows, between, covering
from energy_tracking.analysis.flags import Flags, flag
from energy_tracking.analysis.readout import COUNTER, unbroken
from energy_tracking.analysis.samples import WINDOWS_S, possible_windows, ticks_of
from energy_tracking.analysis.states import Pieces

CONTEXT_S = 3.0  # on either side of a block; with it, about as long as one period and phase hold on a real board
FLOOR_SHARE = 0.98  # of the least power seen so far, below which no state is fitted


class Fitter:
    def __init__(self, source: str, idle_w: float | None, power_window_s: float | None) -> None:
        self.flags: Flags = {}
        self.period_s: float | None = None
        self._source = source
        self._least_w = idle_w or math.inf
        self._offset_chances = ANY_OFFSET
        self._windows = possible_windows(power_window_s)

    def fit(self, stamps: Rows, pieces: Pieces, start_s: float, end_s: float) -> Attribution | None:
        """Of the longest stretch of the block in which the sensor kept count. None if that is too short."""
        stretches, still_s = unbroken(covering(stamps, start_s, end_s, CONTEXT_S), self._source)
        if still_s:
            self.flags = flag("counter_frozen", still_s=still_s, then=sensor.LEFT_OUT) | self.flags
        stamps = max(stretches, key=lambda stretch: len(between(stretch, start_s, end_s)))
        edges_s = np.r_[pieces.start_s, pieces.end_s]
        has_edges = (np.abs(edges_s - (start_s + end_s) / 2) <= (end_s - start_s) / 2 + CONTEXT_S).any()
        if has_edges and self._source != COUNTER:  # earlier readings may average over spans that are forgotten by now
            stamps = between(stamps, start_s - CONTEXT_S + WINDOWS_S[-1], math.inf)
        ticks = ticks_of(stamps, self._source) if has_edges else None  # so a night's pause is caught up in seconds
        if self._source == COUNTER:
            self.flags = sensor.faults_in_use(stamps, ticks, pieces) | self.flags
        if ticks is None:
            return None if has_edges else unshared(stamps, pieces, self._offset_chances)

        self._least_w, self.period_s = min(self._least_w, float(ticks.power_w.min())), ticks.period_s
        floor_w = FLOOR_SHARE * self._least_w
        if self._source == COUNTER:
            fit = attribute(ticks, pieces, start_s, end_s, self._offset_chances, floor_w)
            self._offset_chances = fit.offset_chances
        else:
            fit, self._windows = attribute_samples(ticks, pieces, start_s, end_s, self._windows, floor_w)
        return fit
