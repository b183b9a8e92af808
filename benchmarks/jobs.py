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


class SimulatedJob:
    """Steps on one of the rig's A100 boards, whose true energy is known."""

    def __init__(self, seed: int) -> None:
        sys.path.append(str(Path(__file__).parents[1] / "tests/rig"))
        import rig

        self._board, self._bursts = rig.add_board("a100", seed), []
        rig.stand_in_for_cuda()

    def step(self) -> None:
        self._bursts.append(self._board.launch(STEP_W, STEP_S))

    def truth(self) -> Truth:
        whole = self._board.joules(self._bursts[0][0], self._bursts[-1][1])
        return Truth(whole.total, whole.above_idle, sum(self._board.joules(*burst).total for burst in self._bursts))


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
