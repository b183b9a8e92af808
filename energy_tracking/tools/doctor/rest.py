"""What some seconds of readings from a resting GPU tell of its sensor."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from energy_tracking.analysis import sensor
from energy_tracking.analysis.data import Z_95, Rows, between
from energy_tracking.analysis.readout import COUNTER, POWER_SAMPLES, USUAL_PERIOD_S, Readout
from energy_tracking.analysis.samples import WINDOWS_S, updates_of
from energy_tracking.analysis.updates import SensorUpdates

SETTLED = 0.03  # of idle power
SETTLING_STEP_S = 0.5
REFERENCE_W, RESOLVED = 100.0, 0.1  # a call at so much above idle is resolved if its margin is this share of it


@dataclass(frozen=True)
class Rest:
    """None is what could not be learned."""

    tick_period_ms: float | None = None
    read_latency_ms: float | None = None
    read_latency_p95_ms: float | None = None
    reading_effect_pct: float | None = None
    reading_effect_margin_pct: float | None = None
    counter_w: float | None = None
    power_reading_w: float | None = None
    settle_s: float | None = None
    shortest_call_ms: float | None = None  # an estimate


def at_rest(raw: Rows, quiet_from_s: float, after_load: bool) -> Rest:
    if len(raw := between(raw, quiet_from_s, math.inf)) < 2:
        return Rest()
    settled_from_s = quiet_from_s + after_load * float(np.ptp(raw["time_s"])) / 2
    settled = between(raw, settled_from_s, math.inf)
    counted, sampled = (Readout(source).mend(settled) for source in (COUNTER, POWER_SAMPLES))
    counter = updates_of(counted, COUNTER)
    effect = sensor.reading_effect(counted, counter) if counter else None
    source = COUNTER if counter and not sensor.unfit_counter(settled) else POWER_SAMPLES
    whole = updates_of(Readout(source).mend(raw), source)
    latency_ms = 1000 * raw["query_latency_s"]
    return Rest(
        tick_period_ms=1000 * whole.period_s if whole else None,
        read_latency_ms=float(np.median(latency_ms)),
        read_latency_p95_ms=float(np.percentile(latency_ms, 95)),
        reading_effect_pct=100 * effect.share if effect else None,
        reading_effect_margin_pct=100 * Z_95 * effect.error if effect else None,
        counter_w=float(np.ptp(counter.energy_j) / np.ptp(counter.time_s)) if counter else None,
        power_reading_w=float(sampled["power_w"].mean()) if len(sampled) else None,
        settle_s=_settle_s(whole, quiet_from_s, settled_from_s) if whole and after_load else None,
        shortest_call_ms=1000 * shortest_call_s(whole.between(settled_from_s, math.inf)) if whole else None,
    )


def shortest_call_s(idle: SensorUpdates) -> float:
    """A lone call must stand out from the noise of its updates, and hold enough of one to be told from its own tail."""
    if idle.window_s is not None or len(idle.time_s) < 3:  # at rest, a power reading does not show its window
        return max(5 * idle.period_s, WINDOWS_S[-1] / 4)
    noise_j = float(np.std((idle.power_w - idle.power_w.mean()) * np.diff(idle.time_s)))
    return max(idle.period_s, USUAL_PERIOD_S, 2 * Z_95 * math.sqrt(2) * noise_j / RESOLVED / REFERENCE_W)


def _settle_s(updates: SensorUpdates, quiet_from_s: float, settled_from_s: float) -> float | None:
    edges_s = np.arange(updates.time_s[0], updates.time_s[-1], SETTLING_STEP_S)
    power_w = np.diff(np.interp(edges_s, updates.time_s, updates.energy_j)) / SETTLING_STEP_S
    if not len(idle_w := power_w[edges_s[:-1] >= settled_from_s]):
        return None
    raised = power_w > (1 + SETTLED) * np.median(idle_w) + 3 * np.median(np.abs(np.diff(idle_w, prepend=idle_w[0])))
    return float(edges_s[1:][raised].max(initial=quiet_from_s) - quiet_from_s)
