"""Turns the `devices` option into boards."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass

from energy_tracking.devices import cuda
from energy_tracking.devices.base import Device, DeviceError

Boards = Sequence[Device | None]  # in NVML's order; None does not answer


@dataclass(frozen=True)
class Target:
    """Something to time, and if it has a device, to measure."""

    device: Device | None = None
    ordinal: int | None = None  # in torch, where that is known
    by_default: bool = False  # the user named no device, so it should be torch's current one
    no_sensor: str | None = None  # why its energy cannot be had


def select(devices: tuple[int | str, ...] | None, boards: Boards) -> list[Target]:
    if not any(boards):
        raise DeviceError("NVIDIA's driver lists no working GPU")
    if devices is None and (ordinal := cuda.current_ordinal()) is not None:
        return [Target(_by_ordinal(ordinal, boards), ordinal, by_default=True)]
    if devices is None or devices == ("all",):
        chosen = _visible(boards)
    else:
        chosen = [_by_ordinal(name, boards) if isinstance(name, int) else _by_name(name, boards) for name in devices]
    if not chosen:
        raise DeviceError(f"CUDA_VISIBLE_DEVICES={os.environ.get('CUDA_VISIBLE_DEVICES')!r} shows no GPU")
    return [Target(board, cuda.ordinal_of(board.info), by_default=devices is None) for board in dict.fromkeys(chosen)]


def _by_ordinal(ordinal: int, boards: Boards) -> Device:
    if (torch_cuda := cuda.started()) is None:
        found = _visible(boards, in_order=True)[ordinal : ordinal + 1]
    else:
        known = ordinal < torch_cuda.device_count()
        found = [board for board in boards if known and board and cuda.is_board(ordinal, board.info)]
    if not found:
        raise DeviceError(f"cuda:{ordinal} is not among the GPUs, which are {_listing(boards)}")
    return found[0]


def _by_name(name: str, boards: Boards) -> Device:
    """A UUID or the start of one, a PCI address, or a MIG slice."""
    working = [board for board in boards if board]
    if name.upper().startswith("MIG-GPU-"):  # the older spelling, MIG-<board>/<instance>/<instance>
        name = name[len("MIG-") :].split("/")[0]
    if name.upper().startswith("MIG-"):
        found = [board for board in working if board.info.mig]
    else:
        found = [
            board
            for board in working
            if cuda.bare_uuid(board.info.uuid).startswith(cuda.bare_uuid(name))
            or cuda.same_pci_address(name, board.info.pci_address)
        ]
    if len(found) != 1:
        raise DeviceError(f"{name} does not name exactly one of the GPUs, so pass devices= one of {_listing(boards)}")
    return found[0]


def _visible(boards: Boards, in_order: bool = False) -> list[Device]:
    """The boards that CUDA shows this process: torch's word for it, or else the mask read as CUDA reads it."""
    if torch_cuda := cuda.started():
        return [_by_ordinal(ordinal, boards) for ordinal in range(torch_cuda.device_count())]
    mask = os.environ.get("CUDA_VISIBLE_DEVICES")
    if mask is None:
        return [board for board in (_in_cuda_order(boards) if in_order else boards) if board]
    visible: list[Device | None] = []
    for entry in (entry.strip() for entry in mask.split(",")):
        if entry.isdecimal() and int(entry) < len(boards):
            visible.append(_in_cuda_order(boards)[int(entry)])
        elif entry.startswith(("GPU-", "MIG-")):
            visible.append(_by_name(entry, boards))
        else:
            break  # CUDA stops at the first bad entry
    working = [board for board in visible if board]
    return working if len(set(working)) == len(working) else []  # and shows nothing if one repeats


def _in_cuda_order(boards: Boards) -> Boards:
    """NVML lists by PCI address. CUDA lists the fastest first, which is the same order only if the boards are alike."""
    alike = len({board.info.name for board in boards if board}) == 1
    if not alike and os.environ.get("CUDA_DEVICE_ORDER") != "PCI_BUS_ID":
        raise DeviceError(
            "the GPUs differ and CUDA has not started, so its order for them is unknown; set "
            f"CUDA_DEVICE_ORDER=PCI_BUS_ID, or pass devices= one of {_listing(boards)}"
        )
    return boards


def _listing(boards: Boards) -> str:
    return ", ".join(f"{board.info.uuid} ({board.info.name})" for board in boards if board)
