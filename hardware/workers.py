"""Runs two Lightning fits in one process, as cross-validation does, each with forked DataLoader workers.

A worker inherits the CUDA events with which the package has timed earlier steps. CUDA cannot be used after a fork, so
a worker that destroys one of them dies, and the fit with it.
"""

from __future__ import annotations

import gc
from typing import Any

import torch
from torch.utils.data import DataLoader, TensorDataset

from energy_tracking import EnergyCallback
from hardware import machines, training

FITS, EPOCHS, BATCHES = 2, 2, 20  # each epoch forks new workers
WORKERS = 2


def measure(machine: machines.Machine) -> list[dict[str, Any]]:
    """Run the fits, and return the figures or the error of each."""
    was_collecting = gc.isenabled()
    gc.disable()  # so that the garbage of one fit is still there for the workers of the next
    try:
        return [_fit(machine) for _ in range(FITS)]
    finally:
        if was_collecting:
            gc.enable()


def _fit(machine: machines.Machine) -> dict[str, Any]:
    loader = DataLoader(
        TensorDataset(torch.zeros(BATCHES)),
        num_workers=WORKERS,
        worker_init_fn=_collect_garbage,
        multiprocessing_context="fork",
    )
    callback = EnergyCallback(trackers=[], devices=0)
    try:
        training.make_trainer(machine, [callback], EPOCHS).fit(training.Transformer(machine), loader)
    except RuntimeError as error:  # which is how torch tells of a dead worker
        return {"error": str(error)}
    figures = callback.last["tasks"]["train"]
    return {"steps": figures["invocations"], "step_mj": figures["unadjusted_mj_per_task"]}


def _collect_garbage(worker: int) -> None:
    """Collect at once what a busy worker would collect sooner or later."""
    gc.collect()
