"""Turns the `devices` option into GPUs."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass, replace

from energy_tracking.devices import cuda, masks
from energy_tracking.devices.base import Device, DeviceError
from energy_tracking.devices.gpu import Gpu
from energy_tracking.devices.masks import Gpus


@dataclass(frozen=True)
class Target:
    """Something to time, and if it has a device, to measure."""

    device: Device | None = None
    ordinal: int | None = None  # in torch, where that is known
    by_default: bool = False  # the user named no device, so it counts only if the job uses it
    is_spare: bool = False  # nothing speaks for it yet, but the job may still go there
    no_sensor: str | None = None  # why its energy cannot be had

    def __str__(self) -> str:
        if self.device is None:
            return f"no device ({self.no_sensor})"
        return f"{self.device.info}, {self.device.info.uuid}"


def select(devices: tuple[int | str, ...] | None, gpus: Gpus, home: Sequence[int] = ()) -> list[Target]:
    """With no `devices`: where torch holds memory, or else a Trainer's `home`, or torch's current device, or all."""
    if not any(gpus):
        raise DeviceError("the driver lists no working GPU")
    if devices is None and (home or cuda.started()):
        return at(cuda.held_ordinals() or home or (cuda.started().current_device(),), gpus)
    if devices is None or devices == ("all",):
        chosen = _visible(gpus, any_vendor=devices is not None)
    else:
        chosen = [_by_ordinal(name, gpus) if isinstance(name, int) else masks.named(name, gpus) for name in devices]
    if not chosen:
        raise DeviceError(f"{masks.settings()} shows no GPU")
    by_default, is_spare = devices is None, devices == ("all",)
    return [Target(gpu, cuda.ordinal_of(gpu.info), by_default, is_spare) for gpu in _distinct(chosen)]


def at(ordinals: Sequence[int], gpus: Gpus) -> list[Target]:
    """The GPUs behind those ordinals, as the job's own choice."""
    found = {ordinal: _by_ordinal(ordinal, gpus) for ordinal in ordinals}
    timed_by = {gpu.stand_in or gpu: ordinal for ordinal, gpu in reversed(found.items())}
    return [Target(gpu, timed_by.get(gpu), by_default=True) for gpu in _distinct(list(found.values()))]


def spares(gpus: Gpus) -> list[Target]:
    """Every working GPU that torch sees."""
    seen = ordinals(gpus) if cuda.started() else {}
    return [replace(target, is_spare=True) for target in at(sorted(seen.values()), gpus)]


def ordinals(gpus: Gpus) -> dict[Gpu, int]:
    """The CUDA ordinal that each GPU has in this process, where it has one and that can be known."""
    if cuda.started():
        return {gpu: found for gpu in gpus if gpu and (found := cuda.ordinal_of(gpu.info)) is not None}
    known: dict[Gpu, int] = {}
    for visible in (masks.cuda_visible, masks.hip_visible):
        with contextlib.suppress(DeviceError):
            known |= {gpu: ordinal for ordinal, gpu in enumerate(visible(gpus))}
    return known


def _by_ordinal(ordinal: int, gpus: Gpus) -> Gpu:
    if (torch_cuda := cuda.started()) is None:
        found = (masks.hip_visible if _means_amd(gpus) else masks.cuda_visible)(gpus)[ordinal : ordinal + 1]
    else:
        known = ordinal < torch_cuda.device_count()
        found = [gpu for gpu in gpus if known and gpu and cuda.is_gpu(ordinal, gpu.info)]
    if not found:
        raise DeviceError(f"cuda:{ordinal} is not among the GPUs, which are {masks.listing(gpus)}")
    return found[0]


def _visible(gpus: Gpus, any_vendor: bool) -> list[Gpu]:
    """The GPUs that this process is shown: torch's word for it, or else the masks read as the runtimes read them."""
    if torch_cuda := cuda.started():
        return [_by_ordinal(ordinal, gpus) for ordinal in range(torch_cuda.device_count())]
    means_amd = _means_amd(gpus)
    nvidia = masks.cuda_visible(gpus, in_order=False) if any_vendor or not means_amd else []
    amd = masks.hip_visible(gpus) if any_vendor or means_amd else []
    # Beside a real card, an APU or a GPU with no sensor is there for the display, and would only spoil the sum.
    cards = [gpu for gpu in amd if gpu.stand_in or (gpu.info.source != "none" and gpu.info.caveat != "includes_cpu")]
    return nvidia + cards or amd


def _means_amd(gpus: Gpus) -> bool:
    """Whose GPUs the ordinals count."""
    return cuda.is_rocm() or all(gpu and gpu.vendor == "AMD" for gpu in gpus)


def _distinct(chosen: list[Gpu]) -> list[Gpu]:
    """One device for each sensor, which an MI250's two dies share."""
    uuids = {gpu.info.uuid for gpu in chosen}
    return [
        gpu.stand_in or gpu for gpu in dict.fromkeys(chosen) if not (gpu.stand_in and gpu.stand_in.info.uuid in uuids)
    ]
