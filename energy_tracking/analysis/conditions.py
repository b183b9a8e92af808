"""The conditions in which the work ran: how warm the GPU was, and whether it was asleep."""

from __future__ import annotations

import math

import numpy as np

from energy_tracking.analysis.data import Floats, Rows
from energy_tracking.analysis.idle import is_asleep
from energy_tracking.analysis.samples import updates_of

STEP_S = 0.05  # at which a window's conditions are laid out
WAKING_RISE = 0.15  # of a sleeping GPU's power; waking adds 70% or more on the GPUs on record


def condition_integrals(
    readings: Rows, telemetry: Rows, source: str, start_s: float, end_s: float
) -> tuple[Floats, dict[str, Floats]]:
    """Return a grid of times, and the running integral on it of each column of a cost that holds a condition."""
    edge_s = np.linspace(start_s, end_s, math.ceil((end_s - start_s) / STEP_S) + 1)
    if not len(telemetry):
        return edge_s, {}
    middle_s = (edge_s[1:] + edge_s[:-1]) / 2
    rates = {"asleep_s": _asleep(readings, telemetry, source, middle_s)}
    if len(known := telemetry[~np.isnan(telemetry["temperature_c"])]):
        rates["awake_s"] = 1 - rates["asleep_s"]
        rates["degree_s"] = rates["awake_s"] * np.interp(middle_s, known["time_s"], known["temperature_c"])
    return edge_s, {name: np.r_[0, np.cumsum(rate * np.diff(edge_s))] for name, rate in rates.items()}


def _asleep(readings: Rows, telemetry: Rows, source: str, time_s: Floats) -> Floats:
    """Give 1 or 0 at each time. Clocks are read once a second, so power tells when they changed."""
    asleep = np.interp(time_s, telemetry["time_s"], is_asleep(telemetry))
    changing = (asleep > 0) & (asleep < 1)
    if not changing.any() or (updates := updates_of(readings, source)) is None:
        return np.asarray(asleep == 1, float)
    update_s, power_w = updates.time_s[1:], updates.power_w
    sleep_w = np.median(np.interp(telemetry["time_s"][is_asleep(telemetry)], update_s, power_w))
    if updates.window_s:  # a reading that lags shows a rise only at the next update
        power_w = np.maximum(power_w, np.r_[power_w[1:], 0])
    low = power_w < (1 + WAKING_RISE) * sleep_w
    return np.asarray(np.where(changing, low[np.searchsorted(update_s[:-1], time_s)], asleep), float)
