"""Measures how long a GPU takes to come back to its idle power after work, and how long the package gives it."""

from __future__ import annotations

import statistics
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from energy_tracking.analysis.data import Rows, between
from energy_tracking.analysis.idle import UNSETTLED, USUAL_LEAK
from energy_tracking.analysis.quiet import BIN_S, IdleRule
from energy_tracking.runs import session
from hardware import machines

TRIALS = 3  # of which the median counts, so that one disturbed rest does not decide
WORK_S, REST_S = 2.0, 8.0
LEVEL_S = 1.5  # the end of each rest, whose power is taken for the idle power
TELEMETRY_GAP_S = 0.2


class Trial(NamedTuple):
    """What one rest after work has shown."""

    settling_s: float  # from the end of the work to the first sensor update after which the power stays settled
    allowed_s: float  # what the package's rule gives a GPU with these clocks
    idle_w: float
    load_w: float  # above idle


def measure(machine: machines.Machine, folder: Path) -> dict[str, Any] | None:
    """Work and rest in turn, and return the median of each figure. Return None if the counter does not move."""
    clock, sampler = session.current().clock, machines.sampler()
    load, feed = machine.load(machines.target()), sampler.feed()
    work_ends_s = []
    for _ in range(TRIALS):
        machines.keep_busy(load, WORK_S)
        work_ends_s.append(clock.now())
        while clock.now() < work_ends_s[-1] + REST_S:
            sampler.ask_for_telemetry()  # the temperature falls faster than the sampler would follow
            clock.sleep(TELEMETRY_GAP_S)

    readings, telemetry = feed.drain()
    np.savez_compressed(folder / "settling.npz", readings=readings, telemetry=telemetry, work_ends_s=work_ends_s)
    rule = IdleRule.of(sampler.device.resting_mhz)
    trials = [fit(readings, telemetry, end_s, rule) for end_s in work_ends_s]
    if None in trials:
        return None
    medians = {name: statistics.median(getattr(trial, name) for trial in trials) for name in Trial._fields}
    return medians | {"trials": [trial._asdict() for trial in trials]}


def fit(readings: Rows, telemetry: Rows, work_end_s: float, rule: IdleRule) -> Trial | None:
    """Find when the power had settled after the work that ended then."""
    updates = machines.sensor_updates(between(readings, work_end_s - WORK_S, work_end_s + REST_S))
    if updates is None:
        return None

    def power_w(start_s: Any, end_s: Any) -> Any:
        start_j, end_j = np.interp([start_s, end_s], updates.time_s, updates.energy_j)
        return (end_j - start_j) / (end_s - start_s)

    last_s = updates.time_s[-1]
    idle_w = float(power_w(last_s - LEVEL_S, last_s))
    starts_s = updates.between(work_end_s, last_s - BIN_S).time_s
    if not len(starts_s):
        return None

    # A warm GPU draws more at rest. The package allows for that by its temperature, so it need not be waited out.
    resting = between(telemetry, work_end_s, work_end_s + REST_S)
    temperature_c = np.interp(starts_s, resting["time_s"], resting["temperature_c"])
    warmer_c = np.nan_to_num(temperature_c - temperature_c[-1]).clip(min=0)
    is_raised = power_w(starts_s, starts_s + BIN_S) > idle_w * (1 + UNSETTLED + USUAL_LEAK * warmer_c)
    first_settled = np.flatnonzero(is_raised).max(initial=-1) + 1
    settled_s = np.append(starts_s, last_s)[first_settled]
    return Trial(
        settling_s=float(settled_s - work_end_s),
        allowed_s=rule.plateau_s if rule.is_raised(resting).any() else max(rule.settle_s, rule.lingering_s),
        idle_w=idle_w,
        load_w=float(power_w(work_end_s - WORK_S / 2, work_end_s)) - idle_w,
    )
