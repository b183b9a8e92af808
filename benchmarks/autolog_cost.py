"""The CPU time that autolog's hooks add to a plain loop's step: `python benchmarks/autolog_cost.py`

Steps with the hooks and without take turns, on a simulated A100 with CUDA's events. Each fetches a batch, runs a
teacher without gradients, clips the gradients and steps. It exits with 1 if the hooks add over 1% of a 10 ms step.
"""

import statistics
import sys
import time
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "tests/rig"))

import torch

import rig
from energy_tracking import autolog, flush

ROUNDS, STEPS, LIMIT_US = 15, 400, 100


def step_us():
    """Give the median time of a step, whose model is as small as can be, so that the hooks show."""
    model = torch.nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.001)
    times_s = []
    for batch in torch.utils.data.DataLoader(torch.ones(2 * STEPS, 1), batch_size=2):
        with torch.no_grad():
            target = model(batch)
        optimizer.zero_grad()
        (model(batch) - target).sum().backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        times_s.append(time.thread_time())
    return 1e6 * statistics.median(torch.tensor(times_s, dtype=torch.float64).diff().tolist())


if __name__ == "__main__":
    torch.set_num_threads(1)
    rig.add_board()
    rig.stand_in_for_cuda()
    added_us = []
    for _ in range(ROUNDS):
        plain_us = step_us()
        autolog(trackers=[], idle_w=67)
        added_us.append(step_us() - plain_us)
        autolog(disable=True)
    flush()
    median_us = statistics.median(added_us)
    print(f"Simulated: the hooks add {median_us:.0f} us to a step ({min(added_us):.0f} to {max(added_us):.0f}).")
    sys.exit(median_us > LIMIT_US)
