"""What NVML and nvidia-smi have in common."""

from __future__ import annotations

_THROTTLES = {
    0x1: "idle",
    0x2: "application_clocks",
    0x4: "power_cap",
    0x8: "hardware_slowdown",
    0x10: "sync_boost",
    0x20: "software_thermal",
    0x40: "hardware_thermal",
    0x80: "power_brake",
    0x100: "display_clocks",
}

# NVIDIA documents a mean over a second from Ampere on, except for the A100's chip, whose capability is this.
LAST_INSTANT_CAPABILITY = 8.0
AVERAGE_S = 1.0


def throttle_reasons(mask: int) -> list[str]:
    bits = (1 << place for place in range(mask.bit_length()))
    return [_THROTTLES.get(bit, hex(bit)) for bit in bits if mask & bit]


def process_type(compute: bool, graphics: bool) -> str | None:
    return "+".join(name for name, it_is in (("compute", compute), ("graphics", graphics)) if it_is) or None
