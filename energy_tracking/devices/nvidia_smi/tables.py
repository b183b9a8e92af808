"""Reads nvidia-smi's tables, by their headers: the columns differ from one driver to the next."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, TypeAlias

from energy_tracking.devices import nvidia
from energy_tracking.devices.processes import Process
from energy_tracking.devices.values import (
    CELSIUS,
    FAN_PERCENT,
    MEBIBYTES,
    MEGAHERTZ,
    PERCENT,
    WATTS,
    Readings,
    first,
    number,
    present,
    text,
    warn_unparsed,
    whole,
)

Row: TypeAlias = dict[str, str]

LOST = "Unable to determine the device handle"  # begins the line that stands for a lost GPU


def _throttles(cell: str) -> list[str] | None:
    return nvidia.throttle_reasons(int(cell, 16)) if re.fullmatch(r"0x[0-9A-Fa-f]{16}", cell) else None


def _pstate(cell: str) -> int | None:
    return whole(cell.removeprefix("P"))


_percent, _mebibytes = partial(number, units=PERCENT), partial(number, units=MEBIBYTES)
_watts, _megahertz = partial(number, units=WATTS), partial(number, units=MEGAHERTZ)

# Each reading's parser, and the fields that may hold it, the best first.
FIELDS: Mapping[str, tuple[Callable[[str], Any], Sequence[str]]] = {
    "index": (whole, ["index"]),
    "uuid": (text, ["uuid"]),
    "name": (text, ["name"]),
    "pci_address": (text, ["pci.bus_id"]),
    "driver": (text, ["driver_version"]),
    "compute_capability": (number, ["compute_cap"]),
    "power_w": (_watts, ["power.draw", "power.draw.average", "power.draw.instant"]),
    "power_limit_w": (_watts, ["enforced.power.limit", "power.limit"]),
    "pstate": (_pstate, ["pstate"]),
    "temperature_c": (partial(number, units=CELSIUS), ["temperature.gpu"]),
    "utilization_pct": (_percent, ["utilization.gpu"]),
    "memory_controller_pct": (_percent, ["utilization.memory"]),
    "memory_used_bytes": (_mebibytes, ["memory.used"]),
    "memory_free_bytes": (_mebibytes, ["memory.free"]),
    "memory_total_bytes": (_mebibytes, ["memory.total"]),
    "fan_pct": (partial(number, units=FAN_PERCENT), ["fan.speed"]),
    "graphics_clock_mhz": (_megahertz, ["clocks.current.graphics"]),
    "sm_clock_mhz": (_megahertz, ["clocks.current.sm"]),
    "memory_clock_mhz": (_megahertz, ["clocks.current.memory"]),
    "throttle_reasons": (_throttles, ["clocks_event_reasons.active", "clocks_throttle_reasons.active"]),
    "pcie_generation": (whole, ["pcie.link.gen.gpucurrent", "pcie.link.gen.current"]),
    "pcie_max_generation": (whole, ["pcie.link.gen.max"]),
    "pcie_width": (whole, ["pcie.link.width.current"]),
    "pcie_max_width": (whole, ["pcie.link.width.max"]),
    "ecc_volatile_corrected": (whole, ["ecc.errors.corrected.volatile.total"]),
    "ecc_volatile_uncorrected": (whole, ["ecc.errors.uncorrected.volatile.total"]),
    "ecc_aggregate_corrected": (whole, ["ecc.errors.corrected.aggregate.total"]),
    "ecc_aggregate_uncorrected": (whole, ["ecc.errors.uncorrected.aggregate.total"]),
    "mig": ({"Enabled": True, "Disabled": False}.get, ["mig.mode.current"]),
}
_HEADERS = {field for _, fields in FIELDS.values() for field in fields} | {"pid"}


class Table:
    """Takes output line by line, so that it serves a child that never ends as well as one that has."""

    def __init__(self) -> None:
        self._header: list[str] = []

    def rows(self, output: str) -> list[Row]:
        return [row for line in re.findall(r".*\n?", output) if (row := self.row(line))]

    def row(self, line: str) -> Row | None:
        """None for a line that is not a row of readings."""
        if not line.strip() or line.startswith(LOST):
            return None
        cells = [cell.strip() for cell in line.split(", ")]
        names = [cell.partition(" [")[0] for cell in cells]  # without their units
        if _HEADERS.intersection(names) and not any(map(whole, cells)):
            self._header = names
            return None
        return self._named(cells, line) if self._header else None  # before the header come notices and errors

    def _named(self, cells: list[str], line: str, free: str = "process_name", separator: str = ", ") -> Row | None:
        header = self._header
        if (extra := len(cells) - len(header)) > 0 and free in header:  # nothing is quoted
            at = header.index(free)
            cells = [*cells[:at], separator.join(cells[at : at + extra + 1]), *cells[at + extra + 1 :]]
        if not line.endswith("\n") and len(cells) <= len(header):
            return dict(zip(header, _surely_whole(cells, header, free), strict=False))
        if len(cells) == len(header):
            return dict(zip(header, cells, strict=True))
        warn_unparsed("nvidia-smi", line)
        return None


class Pmon(Table):
    """`nvidia-smi pmon`, whose columns are set apart by spaces."""

    def row(self, line: str) -> Row | None:
        cells = line.lstrip("# ").split()
        if line.lstrip().startswith("#"):
            self._header = cells if "pid" in cells else self._header  # the other such line holds units
            return None
        return self._named(cells, line, free="command", separator=" ") if self._header and cells else None


def _surely_whole(cells: list[str], header: list[str], free: str) -> list[str]:
    """Of a line with no end, which may have been cut within a number."""
    if len(cells) == len(header) and re.fullmatch(r".* (W|%|MiB|MHz)", cells[-1]):
        return cells
    if free in header:  # how many cells are its own cannot be told
        return cells[:-1][: header.index(free)]
    return cells if len(cells) == len(header) and cells[-1] == "0" else cells[:-1]  # no count goes on from a 0


def gpu(row: Row) -> Readings:
    readings = {}
    for name, (parse, fields) in FIELDS.items():
        cells = [row[field] for field in fields if field in row]
        readings[name] = first(*map(parse, cells))
        if readings[name] is None and any(map(text, cells)):  # neither a value nor a way of saying that there is none
            warn_unparsed("nvidia-smi", f"{fields[0]}: {cells[0]}")
    return present(**readings)


def monitored_process(row: Row) -> Process | None:
    """From pmon, which gives an idle GPU a row with no process."""
    if (pid := whole(row.get("pid"))) is None:
        return None
    letters = row.get("type", "").split("+")
    return Process(
        pid,
        name=text(row.get("command")),
        type=nvidia.process_type("C" in letters or "M" in letters, "G" in letters),
        memory_bytes=_mebibytes(row.get("fb")),
        sm_pct=_percent(row.get("sm")),
        memory_controller_pct=_percent(row.get("mem")),
    )


def compute_process(row: Row) -> Process | None:
    """From --query-compute-apps."""
    if (pid := whole(row.get("pid"))) is None:
        return None
    memory = row.get("used_gpu_memory", row.get("used_memory"))
    return Process(pid, name=text(row.get("process_name")), memory_bytes=_mebibytes(memory))
