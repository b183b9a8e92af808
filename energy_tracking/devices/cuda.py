"""The GPUs as torch sees them.

Nothing here imports torch or starts CUDA: a process in which CUDA has started can no longer fork workers that use it.
"""

from __future__ import annotations

import sys
from collections.abc import Iterable
from typing import Any

from energy_tracking.devices.base import DeviceInfo
from energy_tracking.options import PCI_ADDRESS


def started() -> Any:
    """`torch.cuda`, once the job itself has started it. Until then None, and no work can be queued."""
    cuda = getattr(sys.modules.get("torch"), "cuda", None)
    return cuda if cuda is not None and cuda.is_initialized() else None


def is_rocm() -> bool:
    """Whether torch is built for AMD's GPUs, which it calls CUDA devices too."""
    return bool(getattr(getattr(sys.modules.get("torch"), "version", None), "hip", None))


def is_capturing() -> bool:
    return bool((cuda := started()) and cuda.is_current_stream_capturing())


def current_ordinal() -> int | None:
    return int(cuda.current_device()) if (cuda := started()) else None


def held_ordinals() -> tuple[int, ...]:
    """Give the devices on which torch is known to hold memory. Only its allocator is asked, so any thread may do so."""
    if not (cuda := started()):
        return ()
    try:
        return tuple(ordinal for ordinal in range(cuda.device_count()) if cuda.memory_reserved(ordinal))
    except RuntimeError:  # a pluggable allocator, such as RMM's, keeps no statistics
        return ()


def has_side_streams() -> bool:
    """Say whether torch has worked on several streams of one device. Its allocator keeps memory apart for each."""
    if not (cuda := started()):
        return False
    try:
        streams = {(block["device"], block["stream"]) for block in cuda.memory_snapshot()}
    except Exception:  # as under a pluggable allocator. Not knowing must not cost the run its figures
        return True
    return len(streams) > len({device for device, _ in streams})


def has_context(ordinal: int) -> bool | None:
    """Whether this process has one on that device. None if torch cannot say, which it does only in private."""
    ask = getattr(sys.modules["torch"]._C, "_cuda_hasPrimaryContext", None)
    return None if ask is None else bool(ask(ordinal))


def synchronize(named: Iterable[int] = ()) -> None:
    """Waits for the devices that the job uses. Waiting for another would make a context on it."""
    if cuda := started():
        for ordinal in held_ordinals() or {cuda.current_device(), *named}:
            if has_context(ordinal) is not False:
                cuda.synchronize(ordinal)


def pci_address(ordinal: int) -> str | None:
    properties = started().get_device_properties(ordinal)
    if not hasattr(properties, "pci_bus_id"):  # older torch
        return None
    return f"{properties.pci_domain_id:04X}:{properties.pci_bus_id:02X}:{properties.pci_device_id:02X}.0"


def is_gpu(ordinal: int, gpu: DeviceInfo) -> bool:
    """Never by index: CUDA puts the fastest GPU first and obeys a mask, and NVML does neither."""
    uuid = str(getattr(started().get_device_properties(ordinal), "uuid", ""))
    if is_rocm():
        if address := pci_address(ordinal):
            return same_pci_address(address, gpu.pci_address)
        return uuid.replace("-", "") == bare_uuid(gpu.uuid).encode().hex()  # its UUID's bytes are the serial's digits
    # A MIG slice has a UUID of its own, and the PCI address of its GPU.
    return bare_uuid(uuid) == bare_uuid(gpu.uuid) or same_pci_address(pci_address(ordinal), gpu.pci_address)


def ordinal_of(gpu: DeviceInfo) -> int | None:
    count = cuda.device_count() if (cuda := started()) else 0
    return next((ordinal for ordinal in range(count) if is_gpu(ordinal, gpu)), None)


def bare_uuid(uuid: str) -> str:
    return uuid.lower().removeprefix("gpu-")


def same_pci_address(one: str | None, other: str | None) -> bool:
    return (numbers := pci_numbers(one)) is not None and numbers == pci_numbers(other)


def pci_numbers(address: str | None) -> tuple[int, ...] | None:
    """The domain, bus and device. CUDA writes 0000:50:00.0 where NVML writes 00000000:50:00.0."""
    match = PCI_ADDRESS.fullmatch(address or "")
    return tuple(int(part or "0", 16) for part in match.groups()) if match else None
