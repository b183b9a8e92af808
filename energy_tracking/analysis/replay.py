"""Settles a whole recording at once, as a recorder would have done while it came in."""

from __future__ import annotations

import math

from energy_tracking.analysis.data import Rows, between, covering
from energy_tracking.analysis.fitter import CONTEXT_S, SensorModel
from energy_tracking.analysis.quiet import IdleRule
from energy_tracking.analysis.readout import Readout
from energy_tracking.analysis.settling import WINDOW_S, FitState, RawWindow, settle
from energy_tracking.analysis.sums import RunSums


def replay(
    readings: Rows,
    spans: Rows,
    telemetry: Rows,
    start_s: float,
    end_s: float,
    sensor: SensorModel,
    window_s: float = WINDOW_S,
) -> RunSums:
    """Sum the spans of one run, whose labels are its tasks' numbers. `stamps` are as the sensor gave them."""
    readout, state, sums = Readout(sensor.source), FitState(sensor), RunSums(0)
    readings, spans = readout.mend(readings), spans.copy()
    spans["repeated"] = 0
    end_s = max(end_s, spans["end_s"].max(initial=-math.inf))
    while start_s < end_s:
        until_s = start_s + window_s if start_s + window_s + CONTEXT_S <= end_s else end_s
        window = RawWindow(
            start_s,
            until_s,
            covering(readings, start_s, until_s, CONTEXT_S),
            spans[spans["end_s"] >= start_s - CONTEXT_S],
            between(telemetry, start_s - CONTEXT_S, until_s + CONTEXT_S),
            resets=readout.resets,
        )
        settled, state = settle(window, state, IdleRule())
        sums.add(settled)
        start_s = until_s
    return sums
