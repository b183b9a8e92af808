"""Every doubt that the package raises about a figure: its flag, whether it spoils the figure, and the remedy."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TypeAlias

Flags: TypeAlias = dict[str, str]  # a flag's name, and its message

# With one of these, the truth may lie outside a figure's margin.
SPOILING = {
    "counter_disagrees": "At idle the energy counter rose at {counter_w:.0f} W while the power reading was "
    "{reading_w:.0f} W. All figures come from the counter, and may be as far off. Measure on another board or driver.",
    "gpu_shared": "{contexts:.0f} processes had the GPU open, and the figures hold the energy of all of them. Measure "
    "on a GPU that nothing else uses.",
    "tasks_overlap": "{task!r} and {other!r} ran at the same time, and each is charged for all the energy meanwhile. "
    "Run them one after the other, or track them as one task.",
    "device_changed": "torch's current device changed from cuda:{measured} to cuda:{current}, but cuda:{measured} was "
    "measured. Call torch.cuda.set_device first, or pass devices=.",
    "profiled": "{tool} was attached, and a profiler changes what it measures. Take energy from a run without one.",
}

# With these, a figure is absent or its margin holds, but there is something to know about it.
QUALIFYING = {
    "no_sensor": "No GPU energy is measured: {cause}. Times, hashes and tags are still recorded. To try the package "
    'without a sensor, pass devices="simulated".',
    "counter_reset": "The energy counter fell by {fall_j:.0f} J, as it does when the driver reloads. The seconds "
    "around that are left out. Measure again for a whole figure.",
    "counter_frozen": "The energy counter stood still for {still_s:.1f} s or more, and that time is left out. Measure "
    "again, on another board if it recurs.",
    "partly_measured": "The sensor covered {share:.0%} of the time of {task!r}. Its figures are estimated from that "
    "part, and the total holds only that part. Check the GPU with nvidia-smi, and measure again.",
    "mig": "The GPU is split into MIG slices, and the figures are the whole board's. Leave the other slices idle.",
    "idle_unpaired": "Idle power was measured on one side of the work only, so its drift is unknown and the margin is "
    "wider. Let the job and its closing wait finish.",
    "idle_missing": "The counter gave no idle power, so there are no idle-adjusted figures. Raise idle_s, or pass "
    "idle_w.",
    "interrupted": "The job ended with an exception, and the figures cover the work up to it. Run it to its end for "
    "whole ones.",
    "tasks_unresolved": "The sensor cannot tell {task!r} from the work around it: its margin is {share:.0%} of its "
    "energy. Run it more often, or track a longer block.",
    "not_above_idle": "{task!r} read {energy_mj:.3g} +- {margin_mj:.2g} mJ above idle, which may be nothing. Check "
    "that it runs on the measured GPU, and that the GPU is otherwise quiet.",
    "task_compiled": "{task!r} was called inside torch.compile, where it cannot be timed. Put @track_energy outside "
    "the compiled function.",
    "one_rank_only": "The job has {ranks} ranks, and the figures cover this rank's GPU alone. Read them as per GPU.",
}

MESSAGES = SPOILING | QUALIFYING


def flag(name: str, **details: object) -> Flags:
    return {name: MESSAGES[name].format(**details)}


def spoiling(names: Iterable[str]) -> list[str]:
    """Those that spoil a figure. One from a later release might, so it counts."""
    return [name for name in names if name not in QUALIFYING]
