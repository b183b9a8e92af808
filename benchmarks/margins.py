"""How often a margin holds on boards with real habits: `python benchmarks/margins.py [JOBS [FIRST_SEED]] [--traces]`

All of it is simulated, and on a virtual clock. It exits with 1 if a limit is passed.
"""

import contextlib
import io
import os
import statistics
import sys
import warnings
from pathlib import Path

os.environ |= {"OMP_NUM_THREADS": "1"}
sys.path += [str(Path(__file__).parents[1] / folder) for folder in ("tests", "tests/rig")]

import rig
from energy_tracking.runs import session
from habits import random_job
from traces import held as holds_on_trace
from virtual_clock import VirtualClock


def simulated(job, seed):
    warnings.simplefilter("ignore")
    rig.remove_boards()
    with rig.on_clock(VirtualClock()) as session.clock, contextlib.redirect_stderr(io.StringIO()):
        try:
            return job(seed)
        finally:
            session._stop()


def main(jobs=300, first_seed=0):
    outcomes = [simulated(random_job, seed) for seed in range(first_seed, first_seed + jobs)]
    sound = [each for each in outcomes if not each.record["spoiled"]]
    spoiled = 1 - len(sound) / jobs
    print(f"Of {jobs} simulated jobs, {spoiled:.1%} are called spoiled (limit: 1%).")
    above_idle = [(abs(each.error), each.margin) for each in sound]
    with_idle = [(abs(each.with_idle_error), each.with_idle_margin) for each in sound]
    holds = spoiled < 0.01
    for name, pairs in (("Above idle", above_idle), ("With idle", with_idle)):
        errors, margins = zip(*pairs, strict=True)
        held, error = statistics.fmean(error <= margin for error, margin in pairs), statistics.median(errors)
        print(
            f"{name}, the margin holds in {held:.1%} (limit: 93%), and its median is {statistics.median(margins):.2%}."
        )
        print(f"    The median error is {error:.2%} (limit: 0.3%), and the largest {max(errors):.2%}.")
        holds &= held >= 0.93 and error <= 0.003 and statistics.median(margins) < 0.015
    for source, count in (("counter", 520), ("power_samples", 60)) if "--traces" in sys.argv else ():
        found = [holds_on_trace(seed, source) for seed in range(count)]
        print(f"Of {count} traces from {source}, {found.count(None)} are spoiled, and it holds in {found.count(True)}.")
    return holds


if __name__ == "__main__":
    sys.exit(not main(*(int(each) for each in sys.argv[1:] if each != "--traces")))
