"""The checks that raise flags."""

from __future__ import annotations

import numpy as np

from energy_tracking.analysis.data import Rows
from energy_tracking.analysis.flags import Flags, flag
from energy_tracking.analysis.idle import Idle

FROZEN_S = 2.0
MAX_DISAGREEMENT = 0.1  # healthy boards are within 4%


def counter_faults(stamps: Rows) -> Flags:
    """Faults that leave these stamps unfit for any figure."""
    if len(stamps) < 2:
        return {}
    rise_j = np.diff(stamps["energy_mj"]) / 1000
    if rise_j.min() < 0:
        return flag("counter_reset", fall_j=-rise_j.min())
    first_seen_s = np.maximum.accumulate(np.where(np.r_[True, rise_j > 0], stamps["time_s"], -np.inf))
    still_s = np.max(stamps["time_s"] - first_seen_s)
    return flag("counter_frozen", still_s=still_s) if still_s > FROZEN_S else {}


def idle_faults(before: Idle | None, after: Idle | None) -> Flags:
    if before is None and after is None:
        return flag("idle_missing")
    flags = {} if before and after else flag("idle_unpaired")
    for idle in filter(None, (before, after)):
        counter_w, reading_w = idle.window.average_power_w, idle.power_reading_w
        if reading_w and abs(counter_w - reading_w) > MAX_DISAGREEMENT * reading_w + 3 * idle.error_w:
            flags |= flag("counter_disagrees", counter_w=counter_w, reading_w=reading_w)
    return flags


def sharing(telemetry: Rows) -> Flags:
    # Contexts are counted, not named: inside a container, NVML's process ids are not ours.
    contexts = np.nan_to_num(telemetry["contexts"]).max(initial=0)
    return flag("gpu_shared", contexts=contexts) if contexts > 1 else {}
