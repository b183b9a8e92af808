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
    held = statistics.fmean(abs(each.error) <= each.margin for each in sound)
    margin, spoiled = statistics.median(each.margin for each in sound), 1 - len(sound) / jobs
    errors = sorted(abs(each.error) for each in sound)
    print(f"Of {jobs} simulated jobs, {spoiled:.1%} are called spoiled (limit: 1%).")
    print(f"The margin holds in {held:.1%} of the others (92 to 99%), and its median is {margin:.2%} (limit: 1.5%).")
    print(f"The median error is {statistics.median(errors):.2%}, and the largest {errors[-1]:.2%}.")
    for source, count in (("counter", 520), ("power_samples", 60)) if "--traces" in sys.argv else ():
        found = [holds_on_trace(seed, source) for seed in range(count)]
        print(f"Of {count} traces from {source}, {found.count(None)} are spoiled, and it holds in {found.count(True)}.")
    return 0.92 <= held <= 0.99 and margin < 0.015 and spoiled < 0.01


if __name__ == "__main__":
    sys.exit(not main(*(int(each) for each in sys.argv[1:] if each != "--traces")))
