"""What an AMD GPU is, whichever back end reads it."""

from __future__ import annotations

import itertools
import re
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace

from energy_tracking.devices import files
from energy_tracking.devices.amd import kfd
from energy_tracking.devices.base import DeviceError, DeviceInfo
from energy_tracking.devices.cuda import pci_numbers
from energy_tracking.devices.gpu import Gpu, Taken
from energy_tracking.devices.processes import Process
from energy_tracking.devices.values import Readings, divided, first, hexadecimal, text

_MI250 = (0x7408, 0x740C)
_MI300A = 0x74A0
_PCIE_GENERATIONS = {2.5: 1, 5: 2, 8: 3, 16: 4, 32: 5, 64: 6}  # by GT/s


@dataclass(frozen=True)
class Identity:
    """As the back end spells it. Any of it may be missing."""

    pci_address: object = None
    name: object = None
    device_id: object = None
    serial: object = None
    uuid: object = None
    driver: object = None
    hip_index: int | None = None
    is_apu: bool = False


class AmdGpu(Gpu):
    """What AMD's GPUs have in common, whichever back end reads them."""

    vendor = "AMD"

    def __init__(self, who: Identity, status: Readings, has_counter: bool, place: int = 0) -> None:
        """`place` in a tool's list tells GPUs apart where nothing else does."""
        address, model = text(who.pci_address), hexadecimal(who.device_id)
        name = text(who.name)
        if name is None or hexadecimal(name) is not None:  # with no list of names, the tools give an id
            name = f"AMD GPU 1002:{model:04X}" if model else "AMD GPU"
        serial = hexadecimal(who.serial)
        uuid = f"GPU-{serial:016x}" if serial and serial != 2**64 - 1 else text(who.uuid)  # as ROCm's masks spell it
        self.node = kfd.node(address)
        self.hip_index: int | None = first(who.hip_index, self.node.order if self.node else None)
        self.is_mi250 = model in _MI250 or "MI250" in name
        # An MI250's second die has no sensor, and some drivers give it a power of 0.
        self.lacks_sensor = self.is_mi250 and not status.get("power_w")
        source = "counter" if has_counter else "power_samples" if status.get("power_w") else "none"
        self.info = DeviceInfo(
            uuid=uuid or files.stand_in_uuid(address or f"amd-{place}"),
            source="none" if self.lacks_sensor else source,
            name=name,
            pci_address=address,
            driver=text(who.driver),
            power_limit_w=status.get("power_limit_w") or None,
            memory_bytes=status.get("memory_total_bytes"),
            caveat="includes_cpu" if who.is_apu or _is_apu(model) else "includes_other_die" if self.is_mi250 else None,
        )

    def processes(self) -> list[Process] | None:
        return kfd.processes(self.node) if self.node else None

    def energy_mj(self) -> float:
        if self.info.source != "counter":
            return super().energy_mj()
        if (energy_mj := self._energy_mj()) is None:
            raise DeviceError(f"the energy counter of {self.info} cannot be read")
        return energy_mj

    def power_w(self) -> float:
        # A GPU that answers draws something, so 0 is no reading.
        return self._known(None if self.lacks_sensor else self._power_w() or None)

    def readings(self) -> Readings:
        return self._finished(self._readings())

    def status(self) -> Readings:
        return self._finished(self._status())

    @abstractmethod
    def _readings(self) -> Readings: ...

    def _status(self) -> Readings:
        return self._readings()

    def _energy_mj(self) -> float | None:
        return None

    def _power_w(self) -> float | None:
        return self._readings().get("power_w")

    def _finished(self, readings: Readings) -> Readings:
        finished = {name: value for name, value in readings.items() if name != "power_w" or not self.lacks_sensor}
        if {"memory_total_bytes", "memory_used_bytes"} <= readings.keys():
            finished["memory_free_bytes"] = readings["memory_total_bytes"] - readings["memory_used_bytes"]
        return finished


class SecondDie(Gpu):
    """An MI250's die that has no sensor, measured through its partner, whose UUID it takes so that none counts both."""

    vendor = "AMD"

    def __init__(self, die: AmdGpu, partner: AmdGpu) -> None:
        self._die, self._partner, self.backend = die, partner, die.backend
        self.info = replace(partner.info, pci_address=die.info.pci_address)

    def readings(self) -> Readings:
        power = {name: value for name, value in self._partner.readings().items() if name == "power_w"}
        return self._die.readings() | power

    def processes(self) -> list[Process] | None:
        return self._die.processes()

    def start(self) -> None:
        self._partner.start()

    def stop(self) -> None:
        self._partner.stop()

    def energy_mj(self) -> float:
        return self._partner.energy_mj()

    def power_w(self) -> float:
        return self._partner.power_w()

    def relayed_power(self) -> tuple[Taken, float] | None:
        return self._partner.relayed_power()


def arranged(gpus: Sequence[AmdGpu]) -> list[AmdGpu]:
    """By PCI address, in which order an MI250's second die follows its first."""
    ordered = sorted(gpus, key=lambda gpu: pci_numbers(gpu.info.pci_address) or ())
    for one, other in itertools.pairwise(ordered):
        if one.is_mi250 and other.is_mi250 and not one.lacks_sensor and other.lacks_sensor:
            other.stand_in = SecondDie(other, one)
    return ordered


def pcie_generation(speed: object) -> int | None:
    """From "16.0 GT/s"."""
    match = re.search(r"([0-9]+(?:\.[0-9]+)?) ?GT/s", speed) if isinstance(speed, str) else None
    return _PCIE_GENERATIONS.get(float(match[1])) if match else None


def fan_pct(speed: float | None, top: float | None) -> float | None:
    return None if (share := divided(speed, top)) is None else round(100 * share, 1)


def _is_apu(model: int | None) -> bool:
    # AMD numbers its APUs apart from its cards.
    return model is not None and (0x1100 <= model < 0x2000 or 0x9600 <= model < 0x9A00 or model == _MI300A)
