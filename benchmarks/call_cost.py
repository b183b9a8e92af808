"""The CPU time of a tracked call here and in another checkout: `python benchmarks/call_cost.py OTHER_CHECKOUT`

Both run at once and on one core, as a shared machine's speed changes by a third from one minute to the next. All
threads count, over a time that is long enough to hold the fits. The GPU is a simulated A100 with CUDA's events, unless
torch has a real one. It exits with 1 if a call costs more here.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

ROUNDS, SECONDS = 5, 30


def measure():
    from energy_tracking import track_energy

    if torch.cuda.is_available():
        torch.cuda.synchronize()
    else:
        import rig

        rig.add_board()
        rig.stand_in_for_cuda()
    call = track_energy(name="call", trackers=[], idle_w=67)(lambda: None)
    call()
    calls, used_s, until_s = 0, time.process_time(), time.perf_counter() + SECONDS
    while time.perf_counter() < until_s:
        for _ in range(100):
            call()
        calls += 100
        time.sleep(0.02)
    print(1e6 * (time.process_time() - used_s) / calls)


def cost_us(checkout):
    with tempfile.TemporaryDirectory() as folder:
        paths = os.pathsep.join([str(checkout), str(checkout / "tests/rig")])
        variables = os.environ | {"PYTHONPATH": paths, "XDG_STATE_HOME": folder, "OMP_NUM_THREADS": "1"}
        command = [sys.executable, Path(__file__).resolve(), "--measure"]
        return float(subprocess.run(command, env=variables, cwd=folder, capture_output=True, check=True).stdout)


def main(other):
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    checkouts = [Path(__file__).resolve().parents[1], Path(other).resolve()]
    print("On a real GPU." if torch.cuda.is_available() else "On a simulated GPU.")
    ratios = []
    with ThreadPoolExecutor() as pool:
        for _ in range(ROUNDS):
            here_us, there_us = pool.map(cost_us, checkouts)
            ratios.append(here_us / there_us)
            print(f"{here_us:.1f} us a call here, and {there_us:.1f} in the other checkout", flush=True)
    print(f"The median ratio is {statistics.median(ratios):.3f} ({min(ratios):.3f} to {max(ratios):.3f}).")
    return statistics.median(ratios) <= 1


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    sys.exit(measure() if sys.argv[1] == "--measure" else not main(sys.argv[1]))
