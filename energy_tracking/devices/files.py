"""The kernel's files about devices."""

from __future__ import annotations

import hashlib
import os
import platform
import time
from pathlib import Path

STAND_IN = "host-"
REREADS = 3


def sysfs() -> Path:
    return Path(os.environ.get("ENERGY_TRACKING_SYSFS") or "/sys").absolute()


def read_bytes(path: Path) -> bytes:
    """Empty if it cannot be read, as a file can be that the card does not support, or while the card sleeps."""
    try:
        return contents(path)
    except OSError:
        return b""


def contents(path: Path) -> bytes:
    # Under another root a program may keep the files, and one is empty while it is being written again.
    for _ in range(REREADS):
        if found := path.read_bytes():
            return found
        time.sleep(0.001)
    return b""


def read(path: Path) -> str:
    return read_bytes(path).decode(errors="replace").strip("\0 \r\n")


def pairs(path: Path, separator: str) -> dict[str, str]:
    """A file with a name and a value on each line."""
    lines = (line.partition(separator) for line in read(path).splitlines())
    return {name.strip(): value.strip() for name, _, value in lines}


def stand_in_uuid(place: str) -> str:
    """For a device that has none. It tells this machine's from another's, without giving the machine's name away."""
    return f"{STAND_IN}{hashlib.sha256(platform.node().encode()).hexdigest()[:12]}-{place}"
