"""The CPU time of a tracked call here and in another checkout: `python benchmarks/call_cost.py OTHER_CHECKOUT`

Each runs in turn, in a process of its own, on a simulated A100 with CUDA's events. All threads count, over a time that
is long enough to hold the fits. It exits with 1 if a call costs more here.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROUNDS, SECONDS = 5, 30


def measure():
    import rig
    from energy_tracking import track_energy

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
    checkouts = {"This checkout": Path(__file__).resolve().parents[1], "The other": Path(other).resolve()}
    costs_us = {name: [] for name in checkouts}
    for _ in range(ROUNDS):
        for name, checkout in checkouts.items():
            costs_us[name].append(cost_us(checkout))
    for name, each in costs_us.items():
        print(f"{name}: {statistics.median(each):.1f} us a call ({min(each):.1f} to {max(each):.1f}), simulated")
    here, there = map(statistics.median, costs_us.values())
    return here <= there


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    sys.exit(measure() if sys.argv[1] == "--measure" else not main(sys.argv[1]))
