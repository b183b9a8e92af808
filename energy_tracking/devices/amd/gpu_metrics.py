"""amdgpu's binary gpu_metrics file, the one place in sysfs that has the energy counter."""

from __future__ import annotations

import struct
from typing import NamedTuple

from energy_tracking.devices.values import CELSIUS, PERCENT, Readings, field, present

J_PER_COUNT = 2**-16


class _Layout(NamedTuple):
    """Byte offsets."""

    power: int
    utilization: int  # the memory controller's follows it
    accumulator: int
    least_size: int = 0


_LAYOUTS = {
    (1, 1): _Layout(22, 16, 24),
    (1, 2): _Layout(22, 16, 24),
    (1, 3): _Layout(22, 16, 24),
    (1, 4): _Layout(10, 12, 24),
    (1, 5): _Layout(10, 12, 88),
    (1, 6): _Layout(10, 12, 16, least_size=1664),  # a shorter table had this number first, with another layout
    (1, 7): _Layout(10, 12, 24, least_size=1664),
    (1, 8): _Layout(10, 12, 24, least_size=1664),
}


def parse(table: bytes) -> Readings:
    """Empty for a version that is not known, or a table that is cut short."""
    if len(table) < 4:
        return {}
    size, *version = struct.unpack_from("<HBB", table)
    layout = _LAYOUTS.get((version[0], version[1]))
    if layout is None or not max(layout.least_size, layout.accumulator + 8) <= size <= len(table):
        return {}

    def at(offset: int, code: str = "<H") -> int:
        return int(struct.unpack_from(code, table, offset)[0])

    count = at(layout.accumulator, "<Q")
    return present(
        power_w=field(at(layout.power)),
        temperature_c=field(at(4), CELSIUS),
        utilization_pct=field(at(layout.utilization), PERCENT),
        memory_controller_pct=field(at(layout.utilization + 2), PERCENT),
        accumulator=count if 0 < count < 2**64 - 1 else None,  # GPUs that have no counter leave it at 0
    )


def is_an_apus(table: bytes) -> bool:
    return len(table) >= 4 and table[2] in (2, 3)
