"""This package beside Zeus, CodeCarbon and plain counter readings: error, slowdown, and CPU time for each step.

On simulated boards, and where there is a GPU, on a real model too. Run it with `make benchmark`.
"""

from __future__ import annotations

import argparse
import importlib.util
import itertools
import math
import multiprocessing
import os
import statistics
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

os.environ |= {"MLFLOW_DISABLE_TELEMETRY": "true", "OMP_NUM_THREADS": "1", "ENERGY_TRACKING_REPORT": "0"}

import torch

from energy_tracking import console
from jobs import REALISTIC, STEP_S, STEP_W, RealJob, Scene, SimulatedJob, Truth
from meters import METERS, Joules, Ours, Untracked, apart

EPOCH_STEPS = 250
WINDOWS = {"a step": 1, "an epoch": EPOCH_STEPS}
PACKAGES = {"Zeus": "zeus", "CodeCarbon": "codecarbon"}
LEFT_OUT = {("plain reads", "a step"), ("energy-tracking", "an epoch")}  # of the realistic boards' table
BRIEF_S, LONG_S = 6, 60  # of empty calls. Only the long run reaches the fits, which come every 10 s
AT_ONCE = 8  # cases in that table, which has no times


class Case(NamedTuple):
    meter: str | None
    steps_a_window: int
    seconds: float
    real: bool
    seed: int = 0
    scene: Scene = Scene()


class Outcome(NamedTuple):
    steps: int
    wall_s: float
    cpu_s: float
    measured: Joules
    truth: Truth | None


def run(case: Case) -> Outcome:
    with apart():
        job = RealJob(case.seed) if case.real else SimulatedJob(case.seed, case.scene)
        meter = METERS[case.meter]() if case.meter else Untracked()
        window = meter.around(lambda: [job.step() for _ in range(case.steps_a_window)])
        steps, started_s, used_s = 0, time.perf_counter(), time.process_time()
        while time.perf_counter() < started_s + case.seconds:
            window()
            steps += case.steps_a_window
        torch.cuda.synchronize()
        wall_s, cpu_s = time.perf_counter() - started_s, time.process_time() - used_s
        return Outcome(steps, wall_s, cpu_s, meter.joules(), job.truth())


def call_cost(real: bool, seconds: float) -> float:
    """The CPU time of tracking an empty call, all threads counted, over that of two bare events."""

    def cpu_s(function: Callable[[], object]) -> float:
        calls, used_s, until_s = 0, time.process_time(), time.perf_counter() + seconds
        while time.perf_counter() < until_s:
            for _ in range(100):
                function()
            calls += 100
            time.sleep(0.02)
        return (time.process_time() - used_s) / calls

    with apart():
        RealJob(0) if real else SimulatedJob(0, Scene())
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        floor_s = cpu_s(lambda: (start.record(), end.record(), start.query(), end.query()))
        meter = Ours()
        tracked_s = cpu_s(meter.around(lambda: None))
        meter.joules()
        return tracked_s / floor_s


def compare(seconds: float, seeds: int, real: bool) -> str:
    meters = _installed()
    kinds = [(None, "a step"), *((meter, window) for window in WINDOWS for meter in meters)]
    cases = [Case(meter, WINDOWS[window], seconds, real, seed) for meter, window in kinds for seed in range(seeds)]
    # A process for each case. Simulated boards mostly sleep, and a real GPU must be had alone.
    with multiprocessing.get_context("spawn").Pool(1 if real else seeds, maxtasksperchild=1) as pool:
        outcomes = pool.map(run, cases, chunksize=1)
        # One at a time, and several: a shared machine's speed can change by a third between the two halves of one.
        *brief, long = (pool.apply(call_cost, (real, each_s)) for each_s in [BRIEF_S] * 3 * seeds + [LONG_S])
    found = {kind: outcomes[at * seeds : (at + 1) * seeds] for at, kind in enumerate(kinds)}
    untracked, reference = found.pop(kinds[0]), found["plain reads", "an epoch"]
    rows = [(f"{meter}, {window}", *_cells(each, untracked, reference)) for (meter, window), each in found.items()]
    errors = ("error with idle", "above idle", "on steps alone")
    table = console.table(("meter, window", *errors, "slowdown", "CPU us a step"), rows)
    absent = "".join(f"\n{name} is not installed." for name in METERS if name not in meters)
    spread = f"{min(brief):.2f} to {max(brief):.2f} in {len(brief)} runs of {BRIEF_S} s; {long:.2f} over {LONG_S} s"
    cost = f"{statistics.median(brief):.2f} times the CPU time of two bare events ({spread})"
    return f"{table}\nA tracked empty call takes {cost}.{absent}"


def compare_on_realistic_boards(seconds: float, seeds: int) -> str:
    kinds = [(meter, window) for window in WINDOWS for meter in _installed() if (meter, window) not in LEFT_OUT]
    cases = [
        Case(meter, WINDOWS[window], seconds, False, seed, scene)
        for meter, window in kinds
        for scene in REALISTIC.values()
        for seed in range(seeds)
    ]
    with multiprocessing.get_context("spawn").Pool(AT_ONCE, maxtasksperchild=1) as pool:
        outcomes = iter(pool.map(run, cases, chunksize=1))
    rows = []
    for meter, window in kinds:
        groups = [list(itertools.islice(outcomes, seeds)) for _ in REALISTIC]
        cells = (", ".join(_error(each, name, name, each) for name in Joules._fields) for each in groups)
        rows.append((f"{meter}, {window}", *cells))
    return console.table(("meter, window", *REALISTIC), rows)


def _installed() -> list[str]:
    return [name for name in METERS if importlib.util.find_spec(PACKAGES.get(name, "pynvml"))]


def _error(outcomes: Sequence[Outcome], figure: str, against: str, reference: Sequence[Outcome]) -> str:
    """The root mean square. Where the truth is not known, the reference stands in for it."""
    shares = []
    for each, other in zip(outcomes, reference, strict=True):
        truth, steps = (each.truth, each.steps) if each.truth else (other.measured, other.steps)
        if (found_j := getattr(each.measured, figure)) is not None and (true_j := getattr(truth, against, None)):
            shares.append(found_j / each.steps / (true_j / steps) - 1)
    return f"{math.hypot(*shares) / math.sqrt(len(shares)):.2%}" if shares else "-"


def _cells(outcomes: Sequence[Outcome], untracked: Sequence[Outcome], reference: Sequence[Outcome]) -> list[str]:
    def a_step(group: Sequence[Outcome], name: str) -> float:
        return statistics.fmean(getattr(each, name) / each.steps for each in group)

    return [
        _error(outcomes, "with_idle", "with_idle", reference),
        _error(outcomes, "above_idle", "above_idle", reference),
        _error(outcomes, "with_idle", "steps_alone", reference),
        f"{a_step(outcomes, 'wall_s') / a_step(untracked, 'wall_s') - 1:.2%}",
        f"{1e6 * (a_step(outcomes, 'cpu_s') - a_step(untracked, 'cpu_s')):,.0f}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=24, help="of steps, in each case")
    parser.add_argument("--seeds", type=int, default=3, help="repeats of each case")
    parser.add_argument("--only", choices=("realistic", "a100"), help="of the two simulated tables")
    options = parser.parse_args()
    if options.only != "a100":
        print("Simulated boards with real habits. Errors against the truth, with idle and above it.")
        print(compare_on_realistic_boards(options.seconds, options.seeds), end="\n\n", flush=True)
    if options.only == "realistic":
        return
    print(f"Simulated A100, steps of {1000 * STEP_S:g} ms at {STEP_W} W above idle. Errors are against the truth.")
    print(compare(options.seconds, options.seeds, real=False), flush=True)
    if torch.cuda.is_available():
        print(f"\n{torch.cuda.get_device_name(0)}, a transformer. Errors are against plain reads around an epoch.")
        print(compare(options.seconds, options.seeds, real=True))


if __name__ == "__main__":
    main()
