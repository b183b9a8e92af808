"""What the checks run on: this machine's first GPU, or a simulated board on which to try the checks themselves."""

from __future__ import annotations

from typing import Any

import torch

from energy_tracking.devices import backends, selection
from energy_tracking.devices.gpu import Gpu
from energy_tracking.devices.selection import Target
from energy_tracking.recorder.sampler import Sampler
from energy_tracking.runs import session
from energy_tracking.tools.doctor.load import Load, reference_matmul


def board() -> Gpu:
    """cuda:0, opened apart from the session, so that nothing samples it."""
    return selection.select((0,), backends.discover().gpus)[0].device


def target() -> Target:
    (found,) = session.current().gpus.select((0,))
    if found.no_sensor:
        raise RuntimeError(f"cuda:0 has no sensor to read: {found.no_sensor}")
    return found


def sampler() -> Sampler:
    return session.current().gpus.sampler(target().device)


class Real:
    width, layers, batch = 1024, 6, (16, 512)  # of the transformer: heavy enough that the host runs ahead

    def load(self, on: Target) -> Load:
        """Makes the CUDA context."""
        if (load := reference_matmul(on)) is None:
            raise RuntimeError("torch cannot use the GPU")
        return load

    def trainer_options(self) -> dict[str, Any]:
        precision = "bf16-mixed" if torch.cuda.is_bf16_supported() else "16-mixed"
        return {"accelerator": "cuda", "devices": 1, "precision": precision}

    def step(self) -> None:
        """The model's own kernels are the work."""


class Simulated:
    """The rig's first board draws the power, while a tiny model runs on the CPU."""

    width, layers, batch = 16, 1, (1, 4)
    WORK_W, WORK_S = 400, 0.05

    def __init__(self, patch: Any = setattr) -> None:
        import rig

        self._board, self._cuda = rig.boards()[0], rig.stand_in_for_cuda(patch=patch)

    def load(self, on: Target) -> Load:
        torch.cuda.set_device(0)
        return Load(self.step, torch.cuda.synchronize)

    def trainer_options(self) -> dict[str, Any]:
        return {"strategy": self._cuda.strategy()}

    def step(self) -> None:
        self._board.launch(self.WORK_W, self.WORK_S)


Machine = Real | Simulated
