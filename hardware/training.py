"""A transformer under Lightning: its figure per step against one long window of the counter, and the slowdown."""

from __future__ import annotations

import itertools
from pathlib import Path
from typing import Any, NamedTuple

import lightning.pytorch as pl
import numpy as np
import torch

from energy_tracking import EnergyCallback
from energy_tracking.record.merge import Record
from energy_tracking.runs import session
from hardware import machines

WARM_UP_S, UNTRACKED_S, TRACKED_S = 8, 15, 30


class Transformer(pl.LightningModule):
    def __init__(self, machine: machines.Machine) -> None:
        super().__init__()
        self._machine = machine
        layer = torch.nn.TransformerEncoderLayer(machine.width, 16, 4 * machine.width, batch_first=True)
        self.encoder = torch.nn.TransformerEncoder(layer, machine.layers)
        self.register_buffer("tokens", torch.randn(*machine.batch, machine.width))

    def training_step(self, batch: Any) -> torch.Tensor:
        self._machine.step()
        return (self.encoder(self.tokens) - self.tokens).square().mean()

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), 1e-4)


class Edge(NamedTuple):
    time_s: float
    energy_mj: float


class Window(pl.Callback):
    """Two plain reads of the counter, around all the steps. It ends the training when its time is up."""

    def __init__(self, seconds: float) -> None:
        self._seconds, self._clock, self._device = seconds, session.clock, machines.board()
        self.edges: list[Edge] = []
        self.steps = 0

    @property
    def step_s(self) -> float:
        return (self.edges[1].time_s - self.edges[0].time_s) / self.steps

    @property
    def step_mj(self) -> float:
        return (self.edges[1].energy_mj - self.edges[0].energy_mj) / self.steps

    def on_train_batch_start(self, *_: Any) -> None:
        if not self.edges:
            self._read()

    def on_train_batch_end(self, trainer: pl.Trainer, *_: Any) -> None:
        self.steps += 1
        if self._clock.now() > self.edges[0].time_s + self._seconds:
            self._read()
            trainer.should_stop = True

    def _read(self) -> None:
        torch.cuda.synchronize()
        self.edges.append(Edge(self._clock.now(), self._device.energy_mj()))


def train(machine: machines.Machine, model: Transformer, seconds: float, *callbacks: pl.Callback) -> Window:
    trainer = pl.Trainer(
        callbacks=[window := Window(seconds), *callbacks],
        max_epochs=1,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        **machine.trainer_options(),
    )
    trainer.fit(model, itertools.repeat(torch.zeros(machine.batch[0])))
    return window


def compare(machine: machines.Machine, folder: Path) -> dict[str, Any]:
    torch.manual_seed(0)
    model, callback = Transformer(machine), EnergyCallback(trackers=[], devices=0)
    train(machine, model, WARM_UP_S)
    # On both sides, so that a board which slows as it warms is not taken for our slowdown.
    before = train(machine, model, UNTRACKED_S)
    feed = (sampler := machines.sampler()).feed()
    tracked = train(machine, model, TRACKED_S, callback)
    sampler.stop()  # its reads are part of what tracking costs
    after = train(machine, model, UNTRACKED_S)
    stamps, telemetry = feed.drain()
    edges = {"before": before.edges, "tracked": tracked.edges, "after": after.edges}
    np.savez_compressed(folder / "training.npz", stamps=stamps, telemetry=telemetry, **edges)
    record: Record = callback.record
    step_mj = record["tasks"]["train"]["unadjusted_mj_per_task"]
    return {
        "steps": tracked.steps,
        "step_ms": 1000 * tracked.step_s,
        "step_mj": step_mj,
        "window_step_mj": tracked.step_mj,
        "error_pct": None if step_mj is None else 100 * (step_mj / tracked.step_mj - 1),
        "slowdown_pct": 100 * (2 * tracked.step_s / (before.step_s + after.step_s) - 1),
        "record": record,
    }
