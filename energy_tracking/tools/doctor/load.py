"""The reference load: a matrix product that keeps any GPU busy."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from energy_tracking import console, packages
from energy_tracking.devices import cuda
from energy_tracking.devices.selection import Target

SIZE = 4096


class Load(NamedTuple):
    """Work with which to examine a sensor."""

    run: Callable[[], object]  # queues one call
    wait: Callable[[], object]


def reference_matmul(target: Target) -> Load | None:
    """None where torch cannot use that GPU."""
    if not packages.are_installed("torch"):
        console.say("energy-tracking: the reference matmul is left out. To have it, run: pip install torch")
        return None
    import torch

    if target.device is None or not torch.cuda.is_available():
        return None
    try:
        torch.cuda.init()  # type: ignore[no-untyped-call]
        if (ordinal := cuda.ordinal_of(target.device.info)) is None:
            return None
        torch.cuda.set_device(ordinal)
        # Constant operands, since the power of a product depends on its values.
        operand, product = torch.ones(2, SIZE, SIZE, device=f"cuda:{ordinal}")
    except (RuntimeError, AssertionError) as error:
        console.say(f"energy-tracking: the reference matmul is left out, as torch cannot use the GPU ({error}).")
        return None
    return Load(lambda: torch.mm(operand, operand, out=product), torch.cuda.synchronize)
