"""This process's boards, each with its one sampler."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import replace

from energy_tracking.analysis.flags import flag
from energy_tracking.capture.sampler import Sampler
from energy_tracking.devices import cuda, nvml, selection
from energy_tracking.devices.base import Device, DeviceError
from energy_tracking.devices.selection import Target
from energy_tracking.devices.simulated import SimulatedDevice
from energy_tracking.errors import MeasurementError, warn_once

DRIVER_START_S = 15.0  # without persistence mode, it takes a second or so a board
FIRST_READ_S = 2.0


class Boards:
    def __init__(self) -> None:
        self._simulated = SimulatedDevice()
        self._opened: Future[selection.Boards] | None = None
        self._samplers: dict[Device, Sampler] = {}

    def select(self, devices: tuple[int | str, ...] | None) -> list[Target]:
        """Never empty: where no board can be had, a target with no device says why."""
        try:
            simulated = devices == ("simulated",)
            targets = [Target(self._simulated)] if simulated else selection.select(devices, self._nvidia())
        except DeviceError as error:
            return [Target(ordinal=cuda.current_ordinal(), no_sensor=str(error))]
        return [replace(target, no_sensor=self.sampler(target.device).failure) for target in targets if target.device]

    def sampler(self, device: Device) -> Sampler:
        """It runs on between measurements, so that a quiet spell can serve as an idle with no wait."""
        if device not in self._samplers:
            self._samplers[device] = Sampler(device)
            self._samplers[device].fresh_telemetry(FIRST_READ_S)  # which follows its first read of the counter
        return self._samplers[device]

    def stop(self) -> None:
        for sampler in self._samplers.values():
            sampler.stop()

    def _nvidia(self) -> selection.Boards:
        if self._opened is None:
            self._opened = Future()
            # Not a pool's thread, for which the interpreter would wait at exit if the driver hung.
            opener = threading.Thread(target=_open_into, args=(self._opened,), name="energy-driver", daemon=True)
            opener.start()
            opener.join(DRIVER_START_S)
        if not self._opened.done():
            raise DeviceError(f"NVIDIA's driver did not answer in {DRIVER_START_S:g} s")
        return self._opened.result()


def _open_into(opened: Future[selection.Boards]) -> None:
    try:
        opened.set_result(nvml.open_boards())
    except Exception as error:
        opened.set_exception(error)


def check_sensors(targets: Sequence[Target], strict: bool) -> None:
    for cause in filter(None, (target.no_sensor for target in targets)):
        if strict:
            raise MeasurementError(
                f"No GPU energy can be measured: {cause}. Pass strict=False to go on with times only, or "
                'devices="simulated" to try the package.'
            )
        warn_once(flag("no_sensor", cause=cause)["no_sensor"])
