"""The CPU time that autolog's hooks add to a plain loop's step: `python benchmarks/autolog_cost.py`

Steps with the hooks and without take turns, on a simulated A100 with CUDA's events. Each fetches a batch from a
DataLoader. It exits with 1 if the hooks add over 1% of a 10 ms step.
"""

import itertools
import statistics
import sys
import time
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "tests/rig"))

import torch

import rig
from energy_tracking import autolog

ROUNDS, STEPS, LIMIT_US = 25, 400, 100


def plain_step(model, optimizer, batch):
    optimizer.zero_grad()
    model(batch).sum().backward()
    optimizer.step()


def step_with_a_teacher_and_clipping(model, optimizer, batch):
    with torch.no_grad():
        target = model(batch)
    optimizer.zero_grad()
    (model(batch) - target).sum().backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
    optimizer.step()


def step_us(step):
    """Give the median time of a step, whose model is as small as can be, so that the hooks show."""
    model = torch.nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.001)
    times_s = []
    for batch in torch.utils.data.DataLoader(torch.ones(2 * STEPS, 1), batch_size=2):
        step(model, optimizer, batch)
        times_s.append(time.thread_time())
    return 1e6 * statistics.median(later - earlier for earlier, later in itertools.pairwise(times_s))


def added_us(step):
    rounds_us = []
    for _ in range(ROUNDS):
        plain_us = step_us(step)
        autolog(trackers=[], idle_w=67)
        rounds_us.append(step_us(step) - plain_us)
        autolog(disable=True)
    median_us = statistics.median(rounds_us)
    print(f"Simulated, {step.__name__.replace('_', ' ')}: the hooks add {median_us:.0f} us.", flush=True)
    return median_us


if __name__ == "__main__":
    torch.set_num_threads(1)
    rig.add_board()
    rig.stand_in_for_cuda()
    sys.exit(max(added_us(plain_step), added_us(step_with_a_teacher_and_clipping)) > LIMIT_US)
