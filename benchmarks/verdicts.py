"""How often `compare` is right: `python benchmarks/verdicts.py [PAIRS]`

All of it is simulated, and on a virtual clock. It exits with 1 if a limit is passed.
"""

import sys

from margins import simulated  # isort: skip (it puts the tests on the path)

import pairs


def main(count=200):
    different = sum(simulated(pairs.same_work, seed) != "cannot_tell" for seed in range(count))
    print(f"The same work is called different in {different} of {count} simulated pairs (limit: 8%).", flush=True)
    found = sum(simulated(pairs.three_percent_more, seed) == "higher" for seed in range(count))
    print(f"A true 3% is found in {found} of {count} (limit: 90%).")
    return different <= 0.08 * count and found >= 0.9 * count


if __name__ == "__main__":
    sys.exit(not main(*map(int, sys.argv[1:])))
