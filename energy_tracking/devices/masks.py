"""Which boards CUDA and HIP show a process, and in what order, worked out without starting either."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import TypeAlias

from energy_tracking.devices import cuda
from energy_tracking.devices.amd.board import AmdGpu
from energy_tracking.devices.base import DeviceError
from energy_tracking.devices.gpu import Gpu

Boards: TypeAlias = Sequence[Gpu | None]  # each vendor's in its driver's order; None is an NVIDIA board that is lost

_MASKS = ("CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES")


def cuda_visible(boards: Boards, in_order: bool = True) -> list[Gpu]:
    if not any(boards := [board for board in boards if not isinstance(board, AmdGpu)]):
        return []
    mask = os.environ.get("CUDA_VISIBLE_DEVICES")
    if mask is None:
        return [board for board in (_in_cuda_order(boards) if in_order else boards) if board]
    visible: list[Gpu | None] = []
    for entry in (entry.strip() for entry in mask.split(",")):
        if entry.isdecimal() and int(entry) < len(boards):
            visible.append(_in_cuda_order(boards)[int(entry)])
        elif entry.startswith(("GPU-", "MIG-")):
            visible.append(named(entry, boards))
        else:
            break  # CUDA stops at the first bad entry
    working = [board for board in visible if board]
    return working if len(set(working)) == len(working) else []  # and shows nothing if one repeats


def hip_visible(boards: Boards) -> list[Gpu]:
    """ROCr's mask comes first, and HIP's picks among what that leaves."""
    amd = [board for board in boards if isinstance(board, AmdGpu)]
    listed = sorted((board for board in amd if board.hip_index is not None), key=lambda board: board.hip_index or 0)
    shown = _rocm_masked(listed or amd, os.environ.get("ROCR_VISIBLE_DEVICES"))
    return _rocm_masked(shown, os.environ.get("HIP_VISIBLE_DEVICES", os.environ.get("CUDA_VISIBLE_DEVICES")))


def named(name: str, boards: Boards) -> Gpu:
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
        raise DeviceError(f"{name} does not name exactly one of the GPUs, so pass devices= one of {listing(boards)}")
    return found[0]


def listing(boards: Boards) -> str:
    """Each by a name that `devices` takes."""
    found = (board.info for board in boards if board)
    return ", ".join(
        f"{each.uuid if each.uuid.startswith('GPU-') else each.pci_address} ({each.name})" for each in found
    )


def settings() -> str:
    return " with ".join(f"{name}={os.environ[name]!r}" for name in _MASKS if name in os.environ)


def _rocm_masked(boards: Sequence[Gpu], mask: str | None) -> list[Gpu]:
    if mask is None:
        return list(boards)
    visible: list[Gpu] = []
    for entry in (entry.strip().lower() for entry in mask.split(",")):
        if entry.isdecimal():
            found = list(boards[int(entry) : int(entry) + 1])
        else:
            found = [
                board for board in boards if entry.startswith("gpu-") and board.info.uuid.lower().startswith(entry)
            ]
        if len(found) != 1 or found[0] in visible:
            break  # as ROCm does at the first bad entry
        visible += found
    return visible


def _in_cuda_order(boards: Boards) -> Boards:
    """NVML lists by PCI address. CUDA lists the fastest first, which is the same order only if the boards are alike."""
    alike = len({board.info.name for board in boards if board}) == 1
    if not alike and os.environ.get("CUDA_DEVICE_ORDER") != "PCI_BUS_ID":
        raise DeviceError(
            "the GPUs differ and CUDA has not started, so its order for them is unknown; set "
            f"CUDA_DEVICE_ORDER=PCI_BUS_ID, or pass devices= one of {listing(boards)}"
        )
    return boards
