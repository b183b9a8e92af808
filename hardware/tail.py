"""Measures the sensor's tail: the time constant with which the counter follows a change of load.

The GPU works in bursts, whose edges fall at random between the sensor's updates. The package learns the tail from them
as it would in any job. This module fits it again, from the host's clock and with a model of its own, to check that.
"""

from __future__ import annotations

import random
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from energy_tracking import flush, track_energy
from energy_tracking.analysis.data import Floats, Rows, between
from energy_tracking.analysis.readout import COUNTER
from energy_tracking.runs import session
from hardware import habits, machines

BURSTS = 40
LENGTHS_S = (0.2, 0.4)  # the least and the most, of a burst and of the pause after it
TAILS_S = 0.001 * np.arange(151)  # well beyond the package's own range, so that a tail outside it shows
DELAYS_S = 0.001 * np.arange(-30, 101)  # from a sensor update to its being readable


class Response(NamedTuple):
    """One model of how the counter followed the bursts, and how well it fits."""

    tail_s: float
    delay_s: float
    load_w: float  # above idle
    scatter_w: float  # the standard deviation that it leaves in the power of one sensor update


def measure(machine: machines.Machine, folder: Path) -> dict[str, Any] | None:
    """Run the bursts, and return the fitted tail and the package's. Return None if the counter is of no use."""
    clock, load = session.current().clock, machine.load(machines.target())
    machines.keep_busy(load, 0.5)  # the first calls load their kernels
    feed, chance, edges_s = machines.sampler().feed(), random.Random(0), []

    @track_energy(devices=0, trackers=[])
    def burst() -> None:
        start_s = clock.now()
        machines.keep_busy(load, chance.uniform(*LENGTHS_S))
        edges_s.append((start_s, clock.now()))

    for _ in range(BURSTS):
        burst()
        clock.sleep(chance.uniform(*LENGTHS_S))
    flush()

    readings, telemetry = feed.drain()
    np.savez_compressed(folder / "tail.npz", readings=readings, telemetry=telemetry, bursts=edges_s)
    response, learned = fit(readings, np.array(edges_s)), machines.recorder().state.sensor
    if response is None or learned.source != COUNTER:
        return None
    return response._asdict() | {"learned_tail_s": learned.tail_s}


def fit(readings: Rows, bursts: Floats) -> Response | None:
    """Find the tail and the delay that best explain the counter. Each row of `bursts` is a start and an end."""
    updates = machines.sensor_updates(between(readings, bursts[0, 0] - LENGTHS_S[0], bursts[-1, 1] + LENGTHS_S[0]))
    if updates is None:
        return None
    time_s, energy_j, length_s = updates.time_s, np.diff(updates.energy_j), np.diff(updates.time_s)
    # Idle power rises as the GPU warms, which would otherwise pass for a longer tail.
    warmth = [_shown_work_s(time_s, bursts, constant_s) for constant_s in (habits.FAST_S, habits.SLOW_S)]

    def response(tail_s: float, delay_s: float) -> Response:
        terms = np.column_stack([_shown_work_s(time_s - delay_s, bursts, tail_s), length_s, *warmth])
        weights = np.linalg.lstsq(terms, energy_j, rcond=None)[0]
        scatter_w = np.std(energy_j - terms @ weights) / length_s.mean()
        return Response(round(float(tail_s), 3), round(float(delay_s), 3), float(weights[0]), float(scatter_w))

    def best(tails_s: Floats, delays_s: Floats) -> Response:
        responses = [response(tail_s, delay_s) for tail_s in tails_s for delay_s in delays_s]
        return min(responses, key=lambda each: each.scatter_w)

    coarse = best(TAILS_S[::5], DELAYS_S[::5])
    return best(TAILS_S[abs(TAILS_S - coarse.tail_s) < 0.01], DELAYS_S[abs(DELAYS_S - coarse.delay_s) < 0.01])


def _shown_work_s(time_s: Floats, bursts: Floats, tail_s: float) -> Floats:
    """Return the seconds of work that a sensor with that tail shows from each of those moments to the next."""
    since_edge_s = (time_s[:, None, None] - bursts).clip(min=0)
    if tail_s:
        since_edge_s -= tail_s * (1 - np.exp(-since_edge_s / tail_s))
    # A burst is a step up at its start, less a step up at its end.
    return np.diff((since_edge_s[..., 0] - since_edge_s[..., 1]).sum(axis=1))
