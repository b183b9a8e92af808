"""Searches on a board whose limit can be set, with the truth beside each. `benchmarks/tuning.py` runs many."""

import random

import rig
from energy_tracking import tune


def true_cost(board, work, limit_w):
    """The joules and seconds of one call, with the board as warm as it is."""
    found_w = board["chosen_limit_w"]
    board.set(chosen_limit_w=limit_w)
    start_s, end_s = board.run(*work)
    board.set(chosen_limit_w=found_w)
    return board.joules(start_s, end_s).total, end_s - start_s


def true_change(board, work, limit_w, baseline=None):
    """The saving and the slowdown, in percent."""
    (base_j, base_s), (energy_j, seconds) = true_cost(board, baseline or work, 0), true_cost(board, work, limit_w)
    return 100 * (1 - energy_j / base_j), 100 * (seconds / base_s - 1)


def best_saving_pct(board, work, max_slowdown):
    changes = (true_change(board, work, limit_w) for limit_w in range(int(board["min_limit_w"]), 400, 2))
    return max(saving_pct for saving_pct, slowdown_pct in changes if slowdown_pct <= 100 * max_slowdown)


def random_case(seed, equal):
    """Three candidates whose calls vary by 5%, on a board that warms. Returns the result and the true saving."""
    chance = random.Random(seed)
    warming = {"leak_w_per_c": chance.uniform(0, 0.6), "fast_c_per_w": 0.03, "slow_c_per_w": 0.08, "slow_s": 60}
    board = rig.add_board("a100-tunable", seed, **warming)
    watts, step_s, share = chance.uniform(120, 280), chance.uniform(0.02, 0.1), chance.random()
    works = {name: (watts, step_s * (1 if equal else chance.uniform(0.85, 1.15)), share) for name in "abc"}
    candidates = {
        name: lambda work=work: board.run(work[0], work[1] * chance.gauss(1, 0.05), work[2])
        for name, work in works.items()
    }
    result = tune(candidates, power_limits=None if equal or seed % 2 else [200, 260], trackers=[])
    best = result["best"]
    return result, true_change(board, works[best["name"]], best["power_limit_w"], works["a"])[0]
