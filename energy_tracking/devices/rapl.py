"""The CPU packages and their memory, through the RAPL counters that Linux shows for Intel's and AMD's processors."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from energy_tracking.devices import files
from energy_tracking.devices.base import DeviceError, DeviceInfo
from energy_tracking.devices.counter import WrappingCounter
from energy_tracking.devices.values import whole


class _Zone:
    """One of RAPL's counters, such as a socket's."""

    def __init__(self, folder: Path) -> None:
        self._file = folder / "energy_uj"
        self._counter = WrappingCounter(whole(files.read(folder / "max_energy_range_uj")), j_per_count=1e-6)

    def energy_mj(self) -> float:
        try:
            count = whole(files.contents(self._file).decode(errors="replace"))
        except PermissionError as error:
            raise DeviceError(
                f"only root may read {self._file}; to let every user do so until the next boot, run `sudo chmod a+r "
                f"{self._file.parent.parent}/intel-rapl:*/energy_uj`"
            ) from error
        except OSError as error:
            raise DeviceError(f"{self._file} cannot be read ({error.strerror})") from error
        if count is None:
            raise DeviceError(f"{self._file} holds no number")
        return self._counter.energy_mj(count)


class RaplDevice:
    """All the zones of one kind, summed."""

    resting_mhz = 0.0

    def __init__(self, kind: str, name: str, zones: Sequence[Path]) -> None:
        self.info = DeviceInfo(uuid=files.stand_in_uuid(kind), source="counter", name=name, driver="rapl", kind=kind)
        self._zones = [_Zone(folder) for folder in zones]

    def energy_mj(self) -> float:
        if not self._zones:
            raise DeviceError(
                f"{_powercap()} has no RAPL package, as in most virtual machines and containers; on a physical Linux "
                "machine, run `sudo modprobe intel_rapl_msr`"
            )
        return sum(zone.energy_mj() for zone in self._zones)

    def power_w(self) -> float:
        raise DeviceError("RAPL has no power reading")

    def telemetry(self) -> dict[str, float]:
        return {}


def open_host() -> list[RaplDevice]:
    """The CPU, whose counter says why if it cannot be read, and the memory where it has one."""
    # Not intel-rapl-mmio, which repeats a package. `core` and `uncore` lie inside a package, and `psys` spans it.
    found = [*_powercap().glob("intel-rapl:*"), *_powercap().glob("intel-rapl:*/intel-rapl:*")]
    names = {zone: files.read(zone / "name") for zone in {zone.name: zone for zone in sorted(found)}.values()}
    packages = [zone for zone, name in names.items() if name.startswith("package")]
    memories = [zone for zone, name in names.items() if name == "dram"]
    cpu = RaplDevice("cpu", files.pairs(Path("/proc/cpuinfo"), ":").get("model name") or "CPU", packages)
    return [cpu, RaplDevice("dram", "DRAM", memories)] if packages and memories else [cpu]


def _powercap() -> Path:
    return files.sysfs() / "class" / "powercap"
