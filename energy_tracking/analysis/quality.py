"""Every doubt that the package raises about a figure: its flag, what trips it, and the remedy."""

from __future__ import annotations

from typing import TypeAlias

import numpy as np

from energy_tracking.analysis.data import Rows
from energy_tracking.analysis.idle import Idle

Flags: TypeAlias = dict[str, str]  # a flag's name, and its message

FROZEN_S = 2.0
MAX_DISAGREEMENT = 0.1  # healthy boards are within 4%

MESSAGES = {
    "no_sensor": "No GPU energy is measured: {cause}. Times, hashes and tags are still recorded. To try the package "
    'without a sensor, pass devices="simulated".',
    "counter_reset": "The energy counter fell by {fall_j:.0f} J, as it does when the driver reloads. The seconds "
    "around that are left out. Measure again for a whole figure.",
    "counter_frozen": "The energy counter stood still for {still_s:.1f} s or more, and that time is left out. Measure "
    "again, on another board if it recurs.",
    "counter_disagrees": "At idle the energy counter rose at {counter_w:.0f} W while the power reading was "
    "{reading_w:.0f} W. All figures come from the counter, and may be as far off. Measure on another board or driver.",
    "partly_measured": "The sensor covered {share:.0%} of the time of {task!r}. Its figures are estimated from that "
    "part, and the total holds only that part. Check the GPU with nvidia-smi, and measure again.",
    "gpu_shared": "{contexts:.0f} processes had the GPU open, and the figures hold the energy of all of them. Measure "
    "on a GPU that nothing else uses.",
    "mig": "The GPU is split into MIG slices, and the figures are the whole board's. Leave the other slices idle.",
    "idle_unpaired": "Idle power was measured on one side of the work only, so its drift is unknown and the margin is "
    "wider. Let the job and its closing wait finish.",
    "idle_missing": "The counter gave no idle power, so there are no idle-adjusted figures. Raise idle_s, or pass "
    "idle_w.",
    "interrupted": "The job ended with an exception, and the figures cover the work up to it. Run it to its end for "
    "whole ones.",
    "tasks_unresolved": "The sensor cannot tell {task!r} from the work around it: its margin is {share:.0%} of its "
    "energy. Run it more often, or track a longer block.",
    "tasks_overlap": "{task!r} and {other!r} ran at the same time, and each is charged for all the energy meanwhile. "
    "Run them one after the other, or track them as one task.",
    "not_above_idle": "{task!r} read {energy_mj:.3g} +- {margin_mj:.2g} mJ above idle, which may be nothing. Check "
    "that it runs on the measured GPU, and that the GPU is otherwise quiet.",
    "device_changed": "torch's current device changed from cuda:{measured} to cuda:{current}, but cuda:{measured} was "
    "measured. Call torch.cuda.set_device first, or pass devices=.",
    "task_compiled": "{task!r} was called inside torch.compile, where it cannot be timed. Put @track_energy outside "
    "the compiled function.",
    "one_rank_only": "The job has {ranks} ranks, and the figures cover this rank's GPU alone. Read them as per GPU.",
}


def flag(name: str, **details: object) -> Flags:
    return {name: MESSAGES[name].format(**details)}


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
