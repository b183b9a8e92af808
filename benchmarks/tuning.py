"""The search for a power limit, on simulated boards: `PYTHONPATH=.venv/peers python benchmarks/tuning.py [CASES]`

Ours runs on a virtual clock. Zeus's optimizer runs on the real one, where it is installed.
"""

import functools
import importlib.util
import multiprocessing
import sys

from margins import simulated  # isort: skip (it puts the tests on the path)

import rig
import tunings
from energy_tracking import console, tune
from meters import apart
from tunings import Phase

MAX_SLOWDOWN = 0.05
WORKS = {"compute-bound": (230, 0.05, 1), "mixed": (200, 0.05, 0.5), "memory-bound": (160, 0.05, 0)}
COMPUTE, MEMORY = (230, 0.1, 1), (230, 0.1, 0)
TRAININGS = {  # of about ten minutes each
    "steady, compute-bound": [Phase(6000, COMPUTE)],
    "steady, mixed": [Phase(6000, (200, 0.1, 0.5))],
    "steady, memory-bound": [Phase(6000, (160, 0.1, 0))],
    "the loader speeds up": [Phase(600, COMPUTE, 0.2), Phase(4800, COMPUTE)],
    "the loader slows down": [Phase(1200, COMPUTE), Phase(2400, COMPUTE, 0.2)],
    "memory-bound, then compute-bound": [Phase(1200, MEMORY), Phase(4800, COMPUTE)],
    "it changes during the search": [Phase(200, COMPUTE, 0.2), Phase(5600, COMPUTE)],
    "it changes every minute": [Phase(300, COMPUTE, 0.2), Phase(600, COMPUTE)] * 5,
    "it changes just before the end": [Phase(2800, COMPUTE, 0.2), Phase(300, COMPUTE)],
}


def ours(work):
    board, started_s = rig.add_board("a100-tunable"), rig.now()
    result = tune({"step": lambda: board.run(*work)}, power_limits="auto", max_slowdown=MAX_SLOWDOWN, trackers=[])
    spent_s, stated = rig.now() - started_s, f"{result['saving_pct']:.1f} +- {result['margin_pct']:.1f}"
    found = tunings.true_change(board, work, result["best"]["power_limit_w"])
    return f"{tunings.best_saving_pct(board, work, MAX_SLOWDOWN):.1f}", cell(*found, spent_s), stated


def zeus(work):
    with apart():
        from zeus.monitor import ZeusMonitor
        from zeus.optimizer.power_limit import Done, GlobalPowerLimitOptimizer, MaxSlowdownConstraint

        board, _ = rig.add_board("a100-tunable"), rig.stand_in_for_cuda()
        monitor, started_s = ZeusMonitor(gpu_indices=[0], cpu_indices=[]), rig.now()
        optimizer = GlobalPowerLimitOptimizer(monitor, MaxSlowdownConstraint(1 + MAX_SLOWDOWN))
        while not isinstance(optimizer.state, Done):
            optimizer.on_step_begin()
            board.run(*work)
        spent_s = rig.now() - started_s
        return cell(*tunings.true_change(board, work, optimizer.state.optimal_power_limit / 1000), spent_s)


def cell(saving_pct, slowdown_pct, spent_s):
    return f"{saving_pct:.1f}, {slowdown_pct:.1f}, {spent_s:.0f} s"


def trainings(seed=0):
    """Print what `power_limit="auto"` does to whole runs, and tell whether each kept within a point of its bound."""
    rows, slowest_pct = [], 0.0
    for name, phases in TRAININGS.items():
        train = functools.partial(tunings.limited_training, phases, max_slowdown=MAX_SLOWDOWN)
        saving_pct, slowdown_pct, _ = simulated(train, seed)
        rows.append((name, f"{saving_pct:.1f}", f"{slowdown_pct:.1f}"))
        slowest_pct = max(slowest_pct, slowdown_pct)
    print(f"Whole simulated trainings, in percent (limit: {100 * MAX_SLOWDOWN + 1:g}% slower).")
    print(console.table(("training", "saving", "slowdown"), rows), flush=True)
    return slowest_pct <= 100 * MAX_SLOWDOWN + 1


def main(cases=100):
    with multiprocessing.get_context("spawn").Pool(len(WORKS)) as pool:
        theirs = pool.map(zeus, WORKS.values()) if importlib.util.find_spec("zeus") else ["-"] * len(WORKS)
    print("Simulated, in percent: the true saving, the slowdown and the time of the search.")
    rows = [(name, *simulated(ours, work), other) for (name, work), other in zip(WORKS.items(), theirs, strict=True)]
    print(console.table(("work", "best possible", "energy-tracking", "which stated", "Zeus"), rows), flush=True)
    unequal, equal = (
        [simulated(lambda seed, equal=equal: tunings.random_case(seed, equal), seed) for seed in range(cases)]
        for equal in (False, True)
    )
    held = sum(abs(result["saving_pct"] - true_pct) <= result["margin_pct"] for result, true_pct in unequal)
    proved, false = (sum(result["verdict"] == "lower" for result, _ in each) for each in (unequal, equal))
    print(f"Of {cases} cases, {proved} proved a saving, and the margin held the truth in {held} (limit: 88%).")
    print(f"Equal candidates got a false saving in {false} of {cases} (limit: 10%).")
    return trainings() and held >= 0.88 * cases and false <= 0.1 * cases


if __name__ == "__main__":
    sys.exit(not main(*map(int, sys.argv[1:])))
