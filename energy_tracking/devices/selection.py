"""Turns the `devices` option into boards."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass, replace

from energy_tracking.devices import cuda, masks
from energy_tracking.devices.base import Device, DeviceError
from energy_tracking.devices.gpu import Gpu
from energy_tracking.devices.masks import Boards


@dataclass(frozen=True)
class Target:
    """Something to time, and if it has a device, to measure."""

    device: Device | None = None
    ordinal: int | None = None  # in torch, where that is known
    by_default: bool = False  # the user named no device, so it counts only if the job uses it
    is_spare: bool = False  # nothing speaks for it yet, but the job may still go there
    no_sensor: str | None = None  # why its energy cannot be had

    def __str__(self) -> str:
        return f"{self.device.info.name} ({self.device.info.uuid})" if self.device else f"no device ({self.no_sensor})"


def select(devices: tuple[int | str, ...] | None, boards: Boards, home: Sequence[int] = ()) -> list[Target]:
    """With no `devices`: where torch holds memory, or else a Trainer's `home`, or torch's current device, or all."""
    if not any(boards):
        raise DeviceError("the driver lists no working GPU")
    if devices is None and (home or cuda.started()):
        return at(cuda.held_ordinals() or home or (cuda.started().current_device(),), boards)
    if devices is None or devices == ("all",):
        chosen = _visible(boards, any_vendor=devices is not None)
    else:
        chosen = [_by_ordinal(name, boards) if isinstance(name, int) else masks.named(name, boards) for name in devices]
    if not chosen:
        raise DeviceError(f"{masks.settings()} shows no GPU")
    by_default, is_spare = devices is None, devices == ("all",)
    return [Target(board, cuda.ordinal_of(board.info), by_default, is_spare) for board in _distinct(chosen)]


def at(ordinals: Sequence[int], boards: Boards) -> list[Target]:
    """The boards behind those ordinals, as the job's own choice."""
    found = {ordinal: _by_ordinal(ordinal, boards) for ordinal in ordinals}
    timed_by = {board.stand_in or board: ordinal for ordinal, board in reversed(found.items())}
    return [Target(board, timed_by.get(board), by_default=True) for board in _distinct(list(found.values()))]


def spares(boards: Boards) -> list[Target]:
    """Every working board that torch sees."""
    seen = ordinals(boards) if cuda.started() else {}
    return [replace(target, is_spare=True) for target in at(sorted(seen.values()), boards)]


def ordinals(boards: Boards) -> dict[Gpu, int]:
    """The CUDA ordinal that each board has in this process, where it has one and that can be known."""
    if cuda.started():
        return {board: found for board in boards if board and (found := cuda.ordinal_of(board.info)) is not None}
    known: dict[Gpu, int] = {}
    for visible in (masks.cuda_visible, masks.hip_visible):
        with contextlib.suppress(DeviceError):
            known |= {board: ordinal for ordinal, board in enumerate(visible(boards))}
    return known


def _by_ordinal(ordinal: int, boards: Boards) -> Gpu:
    if (torch_cuda := cuda.started()) is None:
        found = (masks.hip_visible if _means_amd(boards) else masks.cuda_visible)(boards)[ordinal : ordinal + 1]
    else:
        known = ordinal < torch_cuda.device_count()
        found = [board for board in boards if known and board and cuda.is_board(ordinal, board.info)]
    if not found:
        raise DeviceError(f"cuda:{ordinal} is not among the GPUs, which are {masks.listing(boards)}")
    return found[0]


def _visible(boards: Boards, any_vendor: bool) -> list[Gpu]:
    """The boards that this process is shown: torch's word for it, or else the masks read as the runtimes read them."""
    if torch_cuda := cuda.started():
        return [_by_ordinal(ordinal, boards) for ordinal in range(torch_cuda.device_count())]
    means_amd = _means_amd(boards)
    nvidia = masks.cuda_visible(boards, in_order=False) if any_vendor or not means_amd else []
    amd = masks.hip_visible(boards) if any_vendor or means_amd else []
    # Beside a real card, an APU or a board with no sensor is there for the display, and would only spoil the sum.
    cards = [
        board
        for board in amd
        if board.stand_in or (board.info.source != "none" and board.info.caveat != "includes_cpu")
    ]
    return nvidia + cards or amd


def _means_amd(boards: Boards) -> bool:
    """Whose boards the ordinals count."""
    return cuda.is_rocm() or all(board and board.vendor == "AMD" for board in boards)


def _distinct(chosen: list[Gpu]) -> list[Gpu]:
    """One device for each sensor, which an MI250's two dies share."""
    uuids = {board.info.uuid for board in chosen}
    return [
        board.stand_in or board
        for board in dict.fromkeys(chosen)
        if not (board.stand_in and board.stand_in.info.uuid in uuids)
    ]
