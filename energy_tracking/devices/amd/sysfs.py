"""AMD GPUs from the kernel's own files, which need nothing installed."""

from __future__ import annotations

import re
from pathlib import Path

from energy_tracking.devices import files
from energy_tracking.devices.amd import gpu_metrics
from energy_tracking.devices.amd.gpu import AmdGpu, Identity, arranged, fan_pct, pcie_generation
from energy_tracking.devices.base import DeviceError
from energy_tracking.devices.counter import WrappingCounter
from energy_tracking.devices.values import BYTES, COUNT, PERCENT, Readings, Units, divided, first, number, present

AMD = "0x1002"


class SysfsDevice(AmdGpu):
    """An AMD GPU that is read through the kernel's files."""

    backend = "sysfs"

    def __init__(self, device: Path) -> None:
        self._device = device
        self._hwmon = min(device.glob("hwmon/hwmon*"), default=device / "hwmon")
        self._counter = WrappingCounter(2**32, gpu_metrics.J_PER_COUNT)  # some firmware fills 32 of the 64 bits
        uevent = files.pairs(device / "uevent", "=")
        who = Identity(
            pci_address=uevent.get("PCI_SLOT_NAME"),
            name=files.read(device / "product_name"),
            device_id=uevent.get("PCI_ID", "").partition(":")[2] or files.read(device / "device"),
            serial=files.read(device / "unique_id"),
            driver=files.read(files.sysfs() / "module" / "amdgpu" / "version") or uevent.get("DRIVER"),
            is_apu=gpu_metrics.is_an_apus(files.read_bytes(device / "gpu_metrics")),
        )
        super().__init__(who, self._status(), has_counter="accumulator" in self._metrics())

    def _energy_mj(self) -> float | None:
        return self._counter.energy_mj(count) if (count := self._metrics().get("accumulator")) else None

    def _power_w(self) -> float | None:
        # One at a time, as each read is a round trip to the GPU's firmware.
        if (power_w := self._metrics().get("power_w")) is not None:
            return float(power_w)
        average_w = self._sensor("power1_average", 1e6)
        return self._sensor("power1_input", 1e6) if average_w is None else average_w

    def _readings(self) -> Readings:
        metrics = {name: value for name, value in self._metrics().items() if name != "accumulator"}
        return metrics | present(
            power_w=None if "power_w" in metrics else self._power_w(),
            # An Instinct card has no sensor at its edge, only the second.
            temperature_c=first(self._sensor("temp1_input", 1000), self._sensor("temp2_input", 1000)),
            graphics_clock_mhz=first(self._sensor("freq1_input", 1e6), self._level("pp_dpm_sclk")),
            memory_clock_mhz=first(self._sensor("freq2_input", 1e6), self._level("pp_dpm_mclk")),
            utilization_pct=self._number("gpu_busy_percent", PERCENT),
            memory_used_bytes=self._number("mem_info_vram_used", BYTES),
        )

    def _status(self) -> Readings:
        return self._readings() | present(
            memory_controller_pct=self._number("mem_busy_percent", PERCENT),
            memory_total_bytes=self._number("mem_info_vram_total", BYTES),
            power_limit_w=self._sensor("power1_cap", 1e6),
            fan_pct=fan_pct(self._sensor("pwm1"), self._sensor("pwm1_max") or 255),
            pcie_generation=pcie_generation(files.read(self._device / "current_link_speed")),
            pcie_max_generation=pcie_generation(files.read(self._device / "max_link_speed")),
            pcie_width=self._lanes("current_link_width"),
            pcie_max_width=self._lanes("max_link_width"),
        )

    def _metrics(self) -> Readings:
        return gpu_metrics.parse(files.read_bytes(self._device / "gpu_metrics"))

    def _number(self, name: str, units: Units = COUNT) -> float | None:
        return number(files.read(self._device / name), units)

    def _sensor(self, name: str, per_unit: float = 1) -> float | None:
        return divided(number(files.read(self._hwmon / name)), per_unit)

    def _lanes(self, name: str) -> float | None:
        return lanes if (lanes := self._number(name)) not in (0, 255) else None  # which both stand for unknown

    def _level(self, name: str) -> float | None:
        """The clock level that is marked as the current one."""
        match = re.search(r"([0-9]+) ?mhz *\*", files.read(self._device / name), re.IGNORECASE)
        return number(match[1]) if match else None


def open_gpus() -> list[AmdGpu]:
    drm = files.sysfs() / "class" / "drm"
    cards = [card / "device" for card in drm.glob("card*") if re.fullmatch(r"card[0-9]+", card.name)]  # no connectors
    if not (gpus := [SysfsDevice(card) for card in sorted(cards) if files.read(card / "vendor") == AMD]):
        raise DeviceError(f"{drm} has no AMD card")
    return arranged(gpus)
