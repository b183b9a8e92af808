"""Every GPU of the machine and every process on it, as they are now."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from energy_tracking.devices.backends import discover
from energy_tracking.errors import warn_once
from energy_tracking.tools.inventory import text
from energy_tracking.tools.inventory.entries import describe


class Inventory(list[dict[str, Any]]):
    """A dict for each GPU. It prints as a table."""

    def __init__(self, found: Iterable[dict[str, Any]] = (), tried: Mapping[str, str] | None = None) -> None:
        super().__init__(found)
        self.tried = dict(tried or {})  # why each back end that was passed over gave nothing

    def __repr__(self) -> str:
        return text.brief(self) if self else text.nothing_found(self.tried)


def look() -> Inventory:
    found = discover()
    return Inventory(describe(found.gpus), found.tried)


def gpus() -> Inventory:
    """Give what `energy-tracking gpus --json` lists, whatever the masks hide. A reading that cannot be had is None.

    Each key names its unit. `cuda_ordinal` is the GPU's number in this process, if that is known. `method` says where
    its energy would come from. `power_limit_w` is the limit that is enforced. Each of `processes` has an
    `estimated_power_w`, which only shares out the GPU's power by `sm_pct`, and is no tracked figure.

    With no GPU the list is empty, and a warning says what was tried.
    """
    if not (inventory := look()):
        warn_once(repr(inventory))
    return inventory
