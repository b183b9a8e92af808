"""Pairs of 30 s runs on one board with real habits. `benchmarks/verdicts.py` runs 200 of each kind."""

import random

import rig
from energy_tracking import compare, flush, track_energy
from energy_tracking.runs import session
from habits import MODELS


def one_run(seed, warm, stalls, scale=1.0):
    """The seed decides the board and the job. A stall comes at one step in twenty, and lasts up to ten steps."""
    chance, model = random.Random(seed), MODELS[seed % len(MODELS)]
    board = rig.add_board(model, seed)
    watts, step_s = chance.uniform(0.3, 0.7) * board["power_limit_w"], chance.uniform(0.03, 0.2)
    board.open_context()
    rig.sleep(stalls.random() if stalls else 0.03 * scale)
    board.run(watts, 300 if warm else 0.1)
    step = track_energy(name="step", samples=32, trackers=[])(board.run)
    for _ in range(round(30 / step_s)):
        rig.sleep(stalls.uniform(0, 10 * step_s) if stalls and stalls.random() < 0.05 else 0)
        step(watts, scale * step_s)
    record = flush()
    session._stop()
    rig.remove_boards()
    return record


def verdict(*records):
    return compare(*records)["runs"][0]["headline"]["verdict"]


def same_work(seed):
    """With random stalls, on a cold board against a warm one, or both."""
    stalls = random.Random(-seed) if seed % 3 else None
    return verdict(one_run(seed, False, stalls), one_run(seed, seed % 3 != 1, stalls))


def three_percent_more(seed):
    return verdict(one_run(seed, False, None), one_run(seed, False, None, scale=1.03))
