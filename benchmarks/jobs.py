"""The training steps that the meters are put on."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import NamedTuple

import torch

STEP_W, STEP_S = 220, 0.012


class Truth(NamedTuple):
    """Joules from the first step's start to the last one's end."""

    with_idle: float
    above_idle: float
    steps_alone: float  # with idle, but without the pauses that a meter forces on the GPU


class Scene(NamedTuple):
    """One of the rig's boards, and what the job does on it."""

    model: str = "a100"
    step_w: float = STEP_W
    loading_s: float | None = 0  # from the job's context to its first window; None if the first step makes it
    settings: tuple[tuple[str, float], ...] = ()


REALISTIC = {
    "An L40S that warms": Scene("l40s", 190, settings=(("slow_s", 20),)),  # in 24 s, as it would in three minutes
    "A GeForce that sleeps": Scene("rtx3070ti", 160, loading_s=19),
    "An H100 with no context yet": Scene("h100-real", 250, loading_s=None),
    "An H100 at its power limit": Scene("h100-real", 760),
}


class SimulatedJob:
    """Steps on one of the rig's boards, whose true energy is known."""

    def __init__(self, seed: int, scene: Scene) -> None:
        sys.path.append(str(Path(__file__).parents[1] / "tests/rig"))
        import rig

        self._gpu, self._bursts = rig.add_board(scene.model, seed, **dict(scene.settings)), []
        self._step_w = scene.step_w
        rig.stand_in_for_cuda()
        if scene.loading_s is not None:
            self._gpu.open_context()
            rig.sleep(scene.loading_s)

    def step(self) -> None:
        self._bursts.append(self._gpu.launch(self._step_w, STEP_S))

    def truth(self) -> Truth:
        whole = self._gpu.joules(self._bursts[0][0], self._bursts[-1][1])
        return Truth(whole.total, whole.above_idle, sum(self._gpu.joules(*burst).total for burst in self._bursts))


class RealJob:
    """Training steps of a small transformer, on this machine's first GPU."""

    def __init__(self, seed: int, device: str = "cuda") -> None:
        torch.manual_seed(seed)
        layer = torch.nn.TransformerEncoderLayer(512, 8, batch_first=True)
        self._model = torch.nn.TransformerEncoder(layer, 4).to(device)
        self._optimizer = torch.optim.AdamW(self._model.parameters(), 1e-4)
        self._batch = torch.randn(32, 128, 512, device=device)
        for _ in range(5):
            self.step()
        torch.cuda.synchronize()

    def step(self) -> None:
        self._optimizer.zero_grad()
        (self._model(self._batch) - self._batch).square().mean().backward()
        self._optimizer.step()

    def truth(self) -> None:
        return None
