"""A real Lightning job, tracked while a board plays the log of a real job on a real GPU."""

import csv
from datetime import datetime
from typing import NamedTuple

import lightning.pytorch as pl
import numpy as np
import pytest
import torch
from pytest import approx

import rig
from energy_tracking import EnergyCallback
from support import ADJUSTED, recording

PADDING_S = 10  # of the first row, before the log
KEPT_S = 30  # of a long job's work, at each end
STEP_S = 0.25
ASLEEP, AWAKE, BOOSTED = (210, 8), (1695, 2), (1950, 2)  # clocks and P-states are made up: the logs have none


class Marks(NamedTuple):
    """Model-labelled, in seconds from the log's first row."""

    woken_s: float
    work: list  # each stretch's start and end, and the end of the raised power after it
    asleep_s: float


JOBS = {
    "asr-one-burst": Marks(20.2, [(20.2, 27.2, 30.7)], 43.6),
    "asr-two-bursts": Marks(15.3, [(15.3, 17.3, 20.8), (27.3, 32.2, 35.7)], 48.8),
    "rtx3090-mobilenet": Marks(3, [(11, 2035.4, 2035.4)], 2051.5),
    "rtx3090-xception": Marks(3, [(13, 3441.6, 3441.6)], 3459.6),
    "rtx3090-nasnet": Marks(4, [(29, 3481.1, 3481.1)], 3499.2),
}


def read_log(name):
    """Seconds, watts, utilisation and temperature."""
    with recording(f"job-traces/{name}.csv").open() as file:
        _, *rows = csv.reader(file)
    moments = [datetime.fromisoformat(row[0].replace("/", "-")) for row in rows]
    columns = (1, 2) if name.startswith("asr") else (4, 1, 5)
    values = np.array([[float(row[at].split()[0]) for at in columns] for row in rows])
    seconds = [(moment - moments[0]).total_seconds() for moment in moments]
    return np.column_stack([seconds, values, np.zeros(len(rows))])[:, :4]


def shortened(log, marks):
    """Without the middle of a long stretch of work."""
    start_s, end_s, boosted_s = marks.work[-1]
    if (cut_s := round(end_s - start_s - 2 * KEPT_S)) <= 0:
        return log, marks
    early, late = log[log[:, 0] < start_s + KEPT_S], log[log[:, 0] >= start_s + KEPT_S + cut_s]
    marks = Marks(marks.woken_s, [(start_s, end_s - cut_s, boosted_s - cut_s)], marks.asleep_s - cut_s)
    return np.concatenate([early, late - [cut_s, 0, 0, 0]]), marks


def state(time_s, marks):
    if any(start_s <= time_s < boosted_s for start_s, _, boosted_s in marks.work):
        return BOOSTED
    return AWAKE if marks.woken_s <= time_s < marks.asleep_s else ASLEEP


def joules(log, start_s, end_s):
    energy_j = np.r_[0, np.cumsum(log[:-1, 1] * np.diff(log[:, 0]))]
    return float(np.ptp(np.interp([start_s, end_s], log[:, 0], energy_j)))


def fit(board, cuda, log, marks):
    """The Trainer starts in time for its longest wait for idle power, so its first step comes at the first mark."""
    zero_s = rig.now() + PADDING_S
    board.play([(zero_s + row[0], *row[1:], *state(row[0], marks)) for row in log.tolist()])
    starts_s = np.concatenate([np.arange(start_s, end_s, STEP_S) for start_s, end_s, _ in marks.work])

    class Model(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.ones(1))

        def on_train_start(self):
            rig.sleep_until(zero_s + starts_s[0])

        def training_step(self, start_s, index):
            end_s = min(end_s for _, end_s, _ in marks.work if end_s > start_s)
            rig.sleep_until(zero_s + min(start_s + STEP_S, end_s))
            return self.weight.sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

    rig.sleep_until(zero_s + starts_s[0] - 4.7)
    pl.Trainer(
        strategy=cuda.strategy(), callbacks=[EnergyCallback()], max_epochs=1, logger=False,
        enable_checkpointing=False, enable_progress_bar=False, enable_model_summary=False,
    ).fit(Model(), starts_s.tolist())  # fmt: skip


@pytest.mark.parametrize("name", JOBS)
def test_a_recorded_job_is_measured_unspoiled(name, store, monkeypatch):
    log, marks = shortened(read_log(name), JOBS[name])
    fit(rig.add_board("rtx3070ti"), rig.stand_in_for_cuda(patch=monkeypatch.setattr), log, marks)

    run, record = store.only_run(), store.record()
    start_s, end_s = marks.work[0][0], marks.work[-1][1]
    whole_j, metrics = joules(log, start_s, end_s), run.data.metrics
    assert (run.data.tags["energy.quality"], record["spoiled"]) == ("ok", False)
    assert metrics["energy/total_j"] == approx(whole_j, rel=0.02)

    # A log does not say what the board would have drawn with no work, but it shows that before and after.
    rested_w = [row[1] for row in log if state(row[0] - 1, marks) == state(row[0] + 1, marks) == AWAKE and not row[2]]
    least_j, most_j = (whole_j - power_w * (end_s - start_s) for power_w in (max(rested_w), min(rested_w)))
    found_j, margin_j = (
        metrics[f"energy_train/{figure}"] * metrics["energy_train/invocations"] / 1000
        for figure in (ADJUSTED, "margin_mj_per_task")
    )
    idle_w = record["tasks"]["train"]["idle_w"]
    print(f"{name}: total {metrics['energy/total_j']:.0f} J of {whole_j:.0f}; idle {idle_w:.1f} W;", end=" ")
    print(f"above idle {found_j:.0f} +- {margin_j:.0f} J, where {least_j:.0f} to {most_j:.0f} are possible")
    assert least_j - margin_j <= found_j <= most_j + margin_j
