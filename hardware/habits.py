"""Records what a board does besides the work, and fits the rig's settings to that."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from energy_tracking.analysis.data import Floats, Rows, between
from energy_tracking.runs import session
from energy_tracking.tools.doctor.rest import at_rest
from hardware import machines

PHASES_S = {"bare": 8, "context": 8, "load": 25, "cooling": 30, "polled": 4}  # in this order
SETTLE_S = 1.5  # for the readings to show a new phase
LAGS_S = {"fast": 1.2, "slow": 140}  # of temperature. The recording is too short to fit them, so these are the rig's


def record(machine: machines.Machine, folder: Path) -> dict[str, Any]:
    """Needs a process that has no CUDA context yet."""
    clock, sampler = session.current().clock, machines.sampler()
    feed, phases = sampler.feed(), {}

    def repeat(phase: str, each: Callable[[], object]) -> int:
        start_s, count = clock.now(), 0
        while clock.now() < start_s + PHASES_S[phase]:
            each()
            count += 1
        phases[phase] = np.array([start_s, clock.now()])
        return count

    repeat("bare", lambda: clock.sleep(0.1))
    load = machine.load(machines.target())
    repeat("context", lambda: clock.sleep(0.1))
    repeat("load", lambda: (load.run(), load.run(), load.wait()))
    repeat("cooling", lambda: clock.sleep(0.1))
    polls = repeat("polled", lambda: (sampler.device.energy_mj(), clock.sleep(0.005)))
    stamps, telemetry = feed.drain()
    np.savez_compressed(folder / "habits.npz", stamps=stamps, telemetry=telemetry, polls=polls, **phases)
    return {"name": sampler.device.info.name, "rig_settings": fit(np.load(folder / "habits.npz"))}


def fit(recording: Mapping[str, Any]) -> dict[str, float]:
    """Keywords for `rig.add_board`. What the board does not report is left out."""
    stamps, telemetry = recording["stamps"], recording["telemetry"]

    def settled(rows: Rows, *phases: str) -> Rows:
        return np.concatenate([between(rows, recording[each][0] + SETTLE_S, recording[each][1]) for each in phases])

    bare, loaded, resting = (settled(telemetry, *each) for each in (["bare"], ["load"], ["context", "cooling"]))
    idle_w, cool_c = bare["power_w"].mean(), bare["temperature_c"].mean()
    # With a context and no work, power follows the temperature, and whether the clocks are still raised.
    awake = resting["graphics_clock_mhz"] > 1.1 * resting["graphics_clock_mhz"][-1]
    context_w, leak_w_per_c, awake_w = _solved(
        resting["power_w"] - idle_w, np.ones(len(resting)), resting["temperature_c"] - cool_c, awake
    )
    heat_w = telemetry["power_w"] - idle_w
    fast_c_per_w, slow_c_per_w = _solved(
        telemetry["temperature_c"] - cool_c, *(_lagged(telemetry["time_s"], heat_w, each) for each in LAGS_S.values())
    )
    rest = at_rest(settled(stamps, "cooling"), 0, after_load=False)
    polled = settled(stamps, "polled")
    # Against the power reading, as the board is still cooling.
    excess_w = np.polyfit(polled["time_s"], polled["energy_mj"] / 1000, 1)[0] - polled["power_w"].mean()
    reads_per_s = recording["polls"] / np.ptp(recording["polled"]) + len(polled) / np.ptp(polled["time_s"])
    settings = {
        "idle_w": idle_w,
        "cool_c": cool_c,
        "context_w": context_w,
        "leak_w_per_c": leak_w_per_c,
        "awake_w": awake_w,
        "awake_s": (resting["time_s"][awake] - recording["load"][1]).max(initial=0),
        "fast_c_per_w": fast_c_per_w,
        "slow_c_per_w": slow_c_per_w,
        "period_s": (rest.tick_period_ms or np.nan) / 1000,
        "latency_s": np.median(stamps["query_latency_s"]),
        "query_cost_j": max(0, excess_w) / reads_per_s,
        "query_loss_s": max(0, -excess_w) / reads_per_s / polled["power_w"].mean(),
        "power_limit_w": loaded["power_limit_w"][-1],
        "max_clock_mhz": telemetry["graphics_clock_mhz"].max(),
        "asleep_clock_mhz": bare["graphics_clock_mhz"].min(),
        "memory_clock_mhz": loaded["memory_clock_mhz"].max(),
        "asleep_memory_clock_mhz": bare["memory_clock_mhz"].min(),
        "awake_pstate": loaded["pstate"][-1],
        "asleep_pstate": bare["pstate"][-1],
    }
    return {name: float(f"{value:.4g}") for name, value in settings.items() if np.isfinite(value)}


def _solved(values: Floats, *terms: Any) -> Floats:
    """Each term's weight. NaN if a reading is missing."""
    design = np.column_stack(terms)
    if np.isnan(design).any() or np.isnan(values).any():
        return np.full(len(terms), np.nan)
    return np.linalg.lstsq(design, values, rcond=None)[0]


def _lagged(time_s: Floats, power_w: Floats, constant_s: float) -> Floats:
    steps = zip(1 - np.exp(-np.diff(time_s) / constant_s), power_w[1:], strict=True)
    return np.array(list(itertools.accumulate(steps, lambda held, step: held + step[0] * (step[1] - held), initial=0)))
