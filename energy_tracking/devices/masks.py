"""Which GPUs CUDA and HIP show a process, and in what order, worked out without starting either."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import TypeAlias

from energy_tracking.devices import cuda
from energy_tracking.devices.amd.gpu import AmdGpu
from energy_tracking.devices.base import DeviceError
from energy_tracking.devices.gpu import Gpu

Gpus: TypeAlias = Sequence[Gpu | None]  # each vendor's in its driver's order; None is an NVIDIA GPU that is lost

_MASKS = ("CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES")


def cuda_visible(gpus: Gpus, in_order: bool = True) -> list[Gpu]:
    if not any(gpus := [gpu for gpu in gpus if not isinstance(gpu, AmdGpu)]):
        return []
    mask = os.environ.get("CUDA_VISIBLE_DEVICES")
    if mask is None:
        return [gpu for gpu in (_in_cuda_order(gpus) if in_order else gpus) if gpu]
    visible: list[Gpu | None] = []
    for entry in (entry.strip() for entry in mask.split(",")):
        if entry.isdecimal() and int(entry) < len(gpus):
            visible.append(_in_cuda_order(gpus)[int(entry)])
        elif entry.startswith(("GPU-", "MIG-")):
            visible.append(named(entry, gpus))
        else:
            break  # CUDA stops at the first bad entry
    working = [gpu for gpu in visible if gpu]
    return working if len(set(working)) == len(working) else []  # and shows nothing if one repeats


def hip_visible(gpus: Gpus) -> list[Gpu]:
    """ROCr's mask comes first, and HIP's picks among what that leaves."""
    amd = [gpu for gpu in gpus if isinstance(gpu, AmdGpu)]
    listed = sorted((gpu for gpu in amd if gpu.hip_index is not None), key=lambda gpu: gpu.hip_index or 0)
    shown = _rocm_masked(listed or amd, os.environ.get("ROCR_VISIBLE_DEVICES"))
    return _rocm_masked(shown, os.environ.get("HIP_VISIBLE_DEVICES", os.environ.get("CUDA_VISIBLE_DEVICES")))


def named(name: str, gpus: Gpus) -> Gpu:
    """A UUID or the start of one, a PCI address, or a MIG slice."""
    working = [gpu for gpu in gpus if gpu]
    if name.upper().startswith("MIG-GPU-"):  # the older spelling, MIG-<GPU>/<instance>/<instance>
        name = name[len("MIG-") :].split("/")[0]
    if name.upper().startswith("MIG-"):
        found = [gpu for gpu in working if gpu.info.mig]
    else:
        found = [
            gpu
            for gpu in working
            if cuda.bare_uuid(gpu.info.uuid).startswith(cuda.bare_uuid(name))
            or cuda.same_pci_address(name, gpu.info.pci_address)
        ]
    if len(found) != 1:
        raise DeviceError(f"{name} does not name exactly one of the GPUs, so pass devices= one of {listing(gpus)}")
    return found[0]


def listing(gpus: Gpus) -> str:
    """Each by a name that `devices` takes."""
    found = (gpu.info for gpu in gpus if gpu)
    return ", ".join(f"{each.uuid if each.uuid.startswith('GPU-') else each.pci_address} for {each}" for each in found)


def settings() -> str:
    return " with ".join(f"{name}={os.environ[name]!r}" for name in _MASKS if name in os.environ)


def _rocm_masked(gpus: Sequence[Gpu], mask: str | None) -> list[Gpu]:
    if mask is None:
        return list(gpus)
    visible: list[Gpu] = []
    for entry in (entry.strip().lower() for entry in mask.split(",")):
        if entry.isdecimal():
            found = list(gpus[int(entry) : int(entry) + 1])
        else:
            found = [gpu for gpu in gpus if entry.startswith("gpu-") and gpu.info.uuid.lower().startswith(entry)]
        if len(found) != 1 or found[0] in visible:
            break  # as ROCm does at the first bad entry
        visible += found
    return visible


def _in_cuda_order(gpus: Gpus) -> Gpus:
    """NVML lists by PCI address. CUDA lists the fastest first, which is the same order only if the GPUs are alike."""
    alike = len({gpu.info.name for gpu in gpus if gpu}) == 1
    if not alike and os.environ.get("CUDA_DEVICE_ORDER") != "PCI_BUS_ID":
        raise DeviceError(
            "the GPUs differ and CUDA has not started, so its order for them is unknown; set "
            f"CUDA_DEVICE_ORDER=PCI_BUS_ID, or pass devices= one of {listing(gpus)}"
        )
    return gpus
