import random
from collections import defaultdict

import lightning
import pytest
import torch
from pytest import approx

from energy_tracking import EnergyCallback
from support import ADJUSTED, NO_WAIT, OFFLINE, true_mj

PHASES = ["train.data", "train.forward", "train.backward", "train.optimizer"]


def fit(work, steps, strategy="auto", accumulate=1, **options):
    class Optimizer(torch.optim.SGD):
        def step(self, closure):
            loss = super().step(closure)
            work("train.optimizer")
            return loss

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.ones(1))
            self.weight.register_hook(lambda _: work("train.backward") and None)

        def on_before_batch_transfer(self, batch, dataloader_idx):
            work("train.data")
            return batch

        def training_step(self, batch, batch_idx):
            work("train.forward")
            return self.weight.sum()

        def configure_optimizers(self):
            return Optimizer(self.parameters(), lr=0.1)

    callback = EnergyCallback(**{"breakdown": True} | options)
    lightning.Trainer(
        strategy=strategy, callbacks=[callback], logger=False, max_epochs=2, accumulate_grad_batches=accumulate,
        enable_checkpointing=False, enable_progress_bar=False, enable_model_summary=False,
    ).fit(Model(), range(steps // 2))  # fmt: skip
    return callback.record


def test_each_phase_has_its_own_figure_and_they_add_up_to_the_step(board, cuda):
    loads = dict(zip(PHASES, [(20, 0.02), (180, 0.03), (260, 0.06), (90, 0.02)], strict=True))
    bursts, chance = defaultdict(list), random.Random(0)

    def work(phase):
        watts, seconds = loads[phase]
        bursts[phase].append(board.launch(watts, seconds * chance.uniform(0.6, 1.4)))

    tasks = fit(work, 60, cuda.strategy(), **OFFLINE)["tasks"]
    for phase in PHASES:
        error_mj = abs(tasks[phase][ADJUSTED] - true_mj(board, bursts[phase]))
        assert error_mj < 1.5 * tasks[phase]["margin_mj_per_task"] < 0.1 * tasks["train"][ADJUSTED]
    assert sum(tasks[phase][ADJUSTED] for phase in PHASES) == approx(tasks["train"][ADJUSTED], rel=0.005)


def test_phases_that_the_sensor_cannot_separate_are_flagged(board, cuda):
    loads = dict(zip(PHASES, [20, 180, 260, 90], strict=True))
    record = fit(lambda phase: board.launch(loads[phase], board["period_s"] / 20), 150, cuda.strategy(), **OFFLINE)
    assert "tasks_unresolved" in record["flags"]
    assert [record["tasks"][task]["resolved"] for task in ("train", "train.backward")] == [True, False]


@pytest.mark.parametrize(("breakdown", "tasks"), [(True, ["train", *PHASES]), (False, ["train"])])
def test_a_phase_counts_once_a_batch_even_with_accumulation(breakdown, tasks):
    record = fit(lambda phase: None, 12, accumulate=3, breakdown=breakdown, trackers=[], **NO_WAIT)
    assert {task: figures["invocations"] for task, figures in record["tasks"].items()} == dict.fromkeys(tasks, 12)
