"""Trains a transformer under Lightning, holds its energy per step against the counter, and times the slowdown."""

from __future__ import annotations

import itertools
from pathlib import Path
from typing import Any, NamedTuple

import lightning.pytorch as pl
import numpy as np
import torch

from energy_tracking import EnergyCallback
from energy_tracking.runs import session
from hardware import machines

WARM_UP_S, UNTRACKED_S, TRACKED_S = 8, 15, 30


class Transformer(pl.LightningModule):
    """An encoder that learns to copy one fixed batch, so that every step is the same work."""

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
    """One plain reading of the counter."""

    time_s: float
    energy_mj: float


class Window(pl.Callback):
    """Two plain readings of the counter, around all the steps. It ends the training when its time is up."""

    def __init__(self, seconds: float) -> None:
        self._seconds, self._clock, self._device = seconds, session.clock, machines.unsampled_gpu()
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


def make_trainer(machine: machines.Machine, callbacks: list[pl.Callback], epochs: int = 1) -> pl.Trainer:
    """Make a Trainer on the machine's GPU that prints and saves nothing."""
    return pl.Trainer(
        callbacks=callbacks,
        max_epochs=epochs,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        **machine.trainer_options(),
    )


def train(machine: machines.Machine, model: Transformer, seconds: float, *callbacks: pl.Callback) -> Window:
    """Train for that long, and return the counter's window around the steps."""
    window = Window(seconds)
    make_trainer(machine, [window, *callbacks]).fit(model, itertools.repeat(torch.zeros(machine.batch[0])))
    return window


def measure(machine: machines.Machine, folder: Path) -> dict[str, Any]:
    """Train with the callback and without it, and return the error of its figure and the slowdown."""
    torch.manual_seed(0)
    model, callback = Transformer(machine), EnergyCallback(trackers=[], devices=0)
    train(machine, model, WARM_UP_S)
    # Untracked steps are timed on both sides, so that a GPU which slows as it warms is not taken for our slowdown.
    before = train(machine, model, UNTRACKED_S)
    sampler = machines.sampler()
    feed = sampler.feed()
    tracked = train(machine, model, TRACKED_S, callback)
    sampler.stop()  # its reads are part of what tracking costs
    after = train(machine, model, UNTRACKED_S)

    readings, telemetry = feed.drain()
    edges = {"before": before.edges, "tracked": tracked.edges, "after": after.edges}
    np.savez_compressed(folder / "transformer.npz", readings=readings, telemetry=telemetry, **edges)
    step_mj = callback.record["tasks"]["train"]["unadjusted_mj_per_task"]
    untracked_step_s = (before.step_s + after.step_s) / 2
    return {
        "steps": tracked.steps,
        "step_ms": 1000 * tracked.step_s,
        "step_mj": step_mj,
        "window_step_mj": tracked.step_mj,
        "error_pct": None if step_mj is None else 100 * (step_mj / tracked.step_mj - 1),
        "slowdown_pct": 100 * (tracked.step_s / untracked_step_s - 1),
        "record": callback.record,
    }
