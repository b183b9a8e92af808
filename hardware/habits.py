"""Records what a GPU does besides the work, and fits the rig's settings to that."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from energy_tracking.analysis.data import Floats, Rows, between
from energy_tracking.devices.base import DeviceError
from energy_tracking.runs import session
from hardware import machines

PHASES_S = {"bare": 8, "context": 8, "load": 25, "cooling": 30, "polled": 4}  # in this order
SETTLE_S = 1.5  # for the readings to show a new phase
POLL_GAP_S = 0.005
# The time constants of temperature. The recording is too short to fit them, so these are the rig's.
FAST_S, SLOW_S = 1.2, 140


def measure(machine: machines.Machine, folder: Path) -> dict[str, Any]:
    """Take the GPU through each phase, and fit the rig to it. The process must have no CUDA context yet."""
    clock, sampler = session.current().clock, machines.sampler()
    feed = sampler.feed()
    phases: dict[str, Floats] = {}

    @contextlib.contextmanager
    def phase(name: str) -> Iterator[float]:
        start_s = clock.now()
        yield PHASES_S[name]
        phases[name] = np.array([start_s, clock.now()])

    with phase("bare") as seconds:
        clock.sleep(seconds)
    load = machine.load(machines.target())
    with phase("context") as seconds:
        clock.sleep(seconds)
    with phase("load") as seconds:
        machines.keep_busy(load, seconds)
    with phase("cooling") as seconds:
        clock.sleep(seconds)
    with phase("polled") as seconds:
        polls, until_s = 0, clock.now() + seconds
        while clock.now() < until_s:
            with contextlib.suppress(DeviceError):  # the other habits of a GPU with no counter can still be fitted
                sampler.device.energy_mj()
            polls += 1
            clock.sleep(POLL_GAP_S)

    readings, telemetry = feed.drain()
    recording = {"readings": readings, "telemetry": telemetry, "polls": polls, **phases}
    np.savez_compressed(folder / "habits.npz", **recording)
    return {"name": sampler.device.info.name, "rig_settings": fit(recording)}


def fit(recording: Mapping[str, Any]) -> dict[str, float]:
    """Return the keywords with which `rig.add_board` plays the recorded GPU. What it does not report is left out."""
    settings = _fit_idle_power(recording) | _fit_sensor(recording) | _fit_clocks(recording)
    return {name: float(f"{value:.4g}") for name, value in settings.items() if np.isfinite(value)}


def _fit_idle_power(recording: Mapping[str, Any]) -> dict[str, float]:
    bare = _during(recording, "telemetry", "bare")
    idle_w, cool_c = bare["power_w"].mean(), bare["temperature_c"].mean()

    # With a context and no work, power follows the temperature, and whether the clocks are still raised.
    resting = np.concatenate([_during(recording, "telemetry", name) for name in ("context", "cooling")])
    awake = resting["graphics_clock_mhz"] > 1.1 * resting["graphics_clock_mhz"][-1]
    terms = [np.ones(len(resting)), resting["temperature_c"] - cool_c, awake]
    context_w, leak_w_per_c, awake_w = _weights(resting["power_w"] - idle_w, terms)

    telemetry = recording["telemetry"]
    heat_w = telemetry["power_w"] - idle_w
    terms = [_lagged(telemetry["time_s"], heat_w, constant_s) for constant_s in (FAST_S, SLOW_S)]
    fast_c_per_w, slow_c_per_w = _weights(telemetry["temperature_c"] - cool_c, terms)
    return {
        "idle_w": idle_w,
        "cool_c": cool_c,
        "context_w": context_w,
        "leak_w_per_c": leak_w_per_c,
        "awake_w": awake_w,
        "awake_s": (resting["time_s"][awake] - recording["load"][1]).max(initial=0),
        "fast_c_per_w": fast_c_per_w,
        "slow_c_per_w": slow_c_per_w,
    }


def _fit_sensor(recording: Mapping[str, Any]) -> dict[str, float]:
    updates = machines.sensor_updates(_during(recording, "readings", "cooling"))
    if updates is None:
        return {}
    polled = _during(recording, "readings", "polled")
    # The counter is held against the power reading and not against an earlier phase, as the GPU is still cooling.
    counter_w, reading_w = np.polyfit(polled["time_s"], polled["energy_mj"] / 1000, 1)[0], polled["power_w"].mean()
    reads_per_s = recording["polls"] / np.ptp(recording["polled"]) + len(polled) / np.ptp(polled["time_s"])
    return {
        "period_s": updates.period_s,
        "latency_s": np.median(recording["readings"]["query_latency_s"]),
        "query_cost_j": max(0, counter_w - reading_w) / reads_per_s,
        "query_loss_s": max(0, reading_w - counter_w) / reads_per_s / reading_w,
    }


def _fit_clocks(recording: Mapping[str, Any]) -> dict[str, float]:
    bare, loaded = _during(recording, "telemetry", "bare"), _during(recording, "telemetry", "load")
    return {
        "power_limit_w": loaded["power_limit_w"][-1],
        "max_clock_mhz": recording["telemetry"]["graphics_clock_mhz"].max(),
        "asleep_clock_mhz": bare["graphics_clock_mhz"].min(),
        "memory_clock_mhz": loaded["memory_clock_mhz"].max(),
        "asleep_memory_clock_mhz": bare["memory_clock_mhz"].min(),
        "awake_pstate": loaded["pstate"][-1],
        "asleep_pstate": bare["pstate"][-1],
    }


def _during(recording: Mapping[str, Any], stream: str, phase: str) -> Rows:
    """Return the readings or the telemetry of one phase, from when they had begun to show it."""
    start_s, end_s = recording[phase]
    return between(recording[stream], start_s + SETTLE_S, end_s)


def _weights(values: Floats, terms: list[Any]) -> Floats:
    """Fit the values as a weighted sum of the terms. The weights are NaN if a reading is missing."""
    design = np.column_stack(terms)
    if np.isnan(design).any() or np.isnan(values).any():
        return np.full(len(terms), np.nan)
    return np.linalg.lstsq(design, values, rcond=None)[0]


def _lagged(time_s: Floats, power_w: Floats, constant_s: float) -> Floats:
    """Pass a power through a first-order lag, as a temperature follows it."""
    lagged_w = np.zeros(len(time_s))
    for row in range(1, len(time_s)):
        share = 1 - np.exp((time_s[row - 1] - time_s[row]) / constant_s)
        lagged_w[row] = lagged_w[row - 1] + share * (power_w[row] - lagged_w[row - 1])
    return lagged_w
