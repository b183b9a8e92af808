"""What ROCm's kernel driver shows in sysfs: the order in which HIP lists the GPUs, and the processes on each."""

from __future__ import annotations

from pathlib import Path
from typing import NamedTuple

from energy_tracking.devices import files
from energy_tracking.devices.cuda import pci_numbers
from energy_tracking.devices.processes import Process
from energy_tracking.devices.values import whole


class Node(NamedTuple):
    """A GPU as AMD's compute driver lists it."""

    order: int
    gpu_id: int
    root: Path


def node(pci_address: str | None) -> Node | None:
    """None too for a GPU that this container may not use."""
    root = files.sysfs() / "class" / "kfd" / "kfd"
    for folder in root.glob("topology/nodes/*"):
        properties = files.pairs(folder / "properties", " ")
        order, gpu_id = whole(folder.name), whole(files.read(folder / "gpu_id"))  # a CPU's is 0
        if order is not None and gpu_id and (location := whole(properties.get("location_id"))) is not None:
            place = whole(properties.get("domain")) or 0, location >> 8, location >> 3 & 0x1F
            if place == pci_numbers(pci_address):
                return Node(order, gpu_id, root)
    return None


def processes(gpu: Node) -> list[Process] | None:
    if not (folder := gpu.root / "proc").is_dir():
        return None
    used = ((whole(each.name), whole(files.read(each / f"vram_{gpu.gpu_id}"))) for each in sorted(folder.glob("*")))
    # Every ROCm process has such a file for every GPU, and holds memory only on those that it uses.
    return [Process(pid, memory_bytes=memory_bytes) for pid, memory_bytes in used if pid and memory_bytes]
