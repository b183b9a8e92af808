"""This process's boards, each with its one sampler."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import replace

from energy_tracking.analysis.flags import flag
from energy_tracking.capture.sampler import Sampler
from energy_tracking.devices import cuda, rapl, selection
from energy_tracking.devices.backends import DRIVER_START_S, Search
from energy_tracking.devices.base import Device, DeviceError
from energy_tracking.devices.gpu import Gpu
from energy_tracking.devices.selection import Target
from energy_tracking.devices.simulated import SimulatedDevice
from energy_tracking.errors import MeasurementError, warn_once
from energy_tracking.runtime.clock import Clock

FIRST_READ_S = 2.0


class Boards:
    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._simulated = SimulatedDevice(clock.now)
        self._samplers: dict[Device, Sampler] = {}

    def select(self, devices: tuple[int | str, ...] | None) -> list[Target]:
        """GPUs first. Never empty: where no board can be had, a target with no device says why."""
        gpus = devices and tuple(name for name in devices if name != "cpu")
        targets = [] if gpus == () else self._gpus(gpus)
        targets += [] if gpus == devices else [Target(device) for device in self._host]
        return [replace(each, no_sensor=self.sampler(each.device).failure) if each.device else each for each in targets]

    def sampler(self, device: Device) -> Sampler:
        """It runs on between measurements, so that a quiet spell can serve as an idle with no wait."""
        if device not in self._samplers:
            if isinstance(device, Gpu):
                device.start()
            self._samplers[device] = Sampler(device, self._clock)
            self._samplers[device].fresh_telemetry(FIRST_READ_S)  # which follows its first read of the counter
        return self._samplers[device]

    def stop(self) -> None:
        for device, sampler in self._samplers.items():
            sampler.stop()
            if isinstance(device, Gpu):
                device.stop()

    def _gpus(self, devices: tuple[int | str, ...] | None) -> list[Target]:
        if devices == ("simulated",):
            return [Target(self._simulated)]
        found = self._search.found()
        try:
            if not found.gpus:
                raise DeviceError(f"no working GPU was found ({found.causes})")
            return selection.select(devices, found.gpus)
        except DeviceError as error:
            return [Target(ordinal=cuda.current_ordinal(), no_sensor=str(error))]

    @functools.cached_property
    def _search(self) -> Search:
        return Search(DRIVER_START_S)

    @functools.cached_property
    def _host(self) -> Sequence[Device]:
        return rapl.open_host()


def check_sensors(targets: Sequence[Target], strict: bool) -> None:
    for target in targets:
        if (cause := target.no_sensor) is None:
            continue
        kind = target.device.info.kind if target.device else "gpu"
        if strict and kind != "dram":  # which many processors lack
            trial = ', or devices="simulated" to try the package' if kind == "gpu" else ""
            raise MeasurementError(
                f"No {kind.upper()} energy can be measured: {cause}. Pass strict=False to go on with times only{trial}."
            )
        if kind == "gpu":
            warn_once(flag("no_sensor", cause=cause)["no_sensor"])
        else:
            warn_once(f"No {kind.upper()} energy is measured: {cause}. It is never estimated.")
