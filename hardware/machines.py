"""What the checks run on: this machine's first GPU, or a simulated one on which to try the checks themselves."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from energy_tracking.analysis.data import Rows
from energy_tracking.analysis.updates import SensorUpdates, fit_updates
from energy_tracking.devices import backends, selection
from energy_tracking.devices.gpu import Gpu
from energy_tracking.devices.selection import Target
from energy_tracking.recorder.recorder import Recorder
from energy_tracking.recorder.sampler import Sampler
from energy_tracking.runs import session
from energy_tracking.tools.doctor.load import Load, reference_matmul


def unsampled_gpu() -> Gpu:
    """Open cuda:0 apart from the session, so that nothing starts to sample it."""
    return selection.select((0,), backends.discover().gpus)[0].device


def target() -> Target:
    """Return cuda:0 as the session sees it, which starts its sampler."""
    (found,) = session.current().gpus.select((0,))
    if found.no_sensor:
        raise RuntimeError(f"cuda:0 has no sensor to read: {found.no_sensor}")
    return found


def sampler() -> Sampler:
    """Return the package's own sampler of cuda:0."""
    return session.current().gpus.sampler(target().device)


def recorder() -> Recorder:
    """Return the package's own recorder of cuda:0, which holds what it has learned of the sensor."""
    return session.current().recorders.of(target())


def sensor_updates(readings: Rows) -> SensorUpdates | None:
    """Find when the counter was updated, in up to 30 s of readings. Return None if it was unread or did not move."""
    return fit_updates(readings[~np.isnan(readings["energy_mj"])])


def keep_busy(load: Load, seconds: float) -> None:
    """Run the load for at least that long, and return when the GPU has finished it."""
    clock = session.current().clock
    until_s = clock.now() + seconds
    while clock.now() < until_s:
        load.run()
        load.run()  # two at a time, so that the GPU waits less often for the host
        load.wait()


class Real:
    """This machine's first GPU."""

    width, layers, batch = 1024, 6, (16, 512)  # of the transformer: heavy enough that the host runs ahead

    def load(self, on: Target) -> Load:
        """Make the CUDA context, and return a matrix product that keeps the GPU busy."""
        load = reference_matmul(on)
        if load is None:
            raise RuntimeError("torch cannot use the GPU")
        return load

    def trainer_options(self) -> dict[str, Any]:
        """Return the arguments that put a Lightning Trainer on this GPU."""
        precision = "bf16-mixed" if torch.cuda.is_bf16_supported() else "16-mixed"
        return {"accelerator": "cuda", "devices": 1, "precision": precision}

    def step(self) -> None:
        """Add nothing to a training step, as the model's own kernels are the work."""


class Simulated:
    """The rig's first GPU, which draws the power while a tiny model runs on the CPU."""

    width, layers, batch = 16, 1, (1, 4)
    WORK_W, WORK_S = 400, 0.05

    def __init__(self, patch: Callable[[object, str, object], None] = setattr) -> None:
        import cuda_stand_in
        import rig

        parent = os.getpid()

        class Event(cuda_stand_in.Event):
            """A CUDA event that ends any forked process which destroys it, as torch's does."""

            def __del__(self) -> None:
                if self._stream and os.getpid() != parent:
                    os._exit(1)

        patch(cuda_stand_in, "Event", Event)
        self._gpu = rig.boards()[0]
        self._cuda = rig.stand_in_for_cuda(patch=patch)

    def load(self, on: Target) -> Load:
        """Make the simulated CUDA context, and return a load of known power."""
        torch.cuda.set_device(0)
        return Load(self.step, torch.cuda.synchronize)

    def trainer_options(self) -> dict[str, Any]:
        """Return the arguments that make a Lightning Trainer take this for its GPU."""
        return {"strategy": self._cuda.strategy()}

    def step(self) -> None:
        """Queue the work that a real GPU would do in a training step."""
        self._gpu.launch(self.WORK_W, self.WORK_S)


Machine = Real | Simulated
