"""Searches on a board whose limit can be set, with the truth beside each. `benchmarks/tuning.py` runs many."""

import random
from typing import NamedTuple

import torch

import rig
from energy_tracking import autolog, flush, tune
from energy_tracking.runs import session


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


class Phase(NamedTuple):
    """A part of a training run. Its loader gives a batch every `load_s` at most."""

    steps: int
    work: tuple[float, float, float]
    load_s: float = 0.0


def limited_training(phases, seed=0, scatter=0.03, max_slowdown=0.05):
    """Train with `power_limit="auto"`. Give the true saving and slowdown of all steps, in percent, and the result."""
    board, chance = rig.add_board("a100-tunable", seed), random.Random(seed)
    optimizer = torch.optim.SGD([torch.nn.Parameter(torch.ones(1))])
    steps = [(phase, chance.gauss(1, scatter)) for phase in phases for _ in range(phase.steps)]

    def train(after_step):
        for at, ((_, (watts, step_s, share), load_s), factor) in enumerate(steps):
            if at == 1:  # the first step has the wait for idle
                start_s = rig.now()
            loaded_s = rig.now() + load_s
            board.run(watts, step_s * factor, share)
            rig.sleep_until(loaded_s)
            after_step()
        return board.joules(start_s, rig.now()).total, rig.now() - start_s

    autolog(trackers=[], power_limit="auto", max_slowdown=max_slowdown)
    energy_j, seconds = train(optimizer.step)
    result = flush()["tuning"]
    autolog(disable=True)
    session._stop()  # nothing needs to read the GPU during the same steps with no limit
    base_j, base_s = train(lambda: None)
    return 100 * (1 - energy_j / base_j), 100 * (seconds / base_s - 1), result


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
