"""This process's boards, each with its one sampler."""

from __future__ import annotations

import contextlib
import functools
import logging
import threading
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from energy_tracking.analysis.flags import flag
from energy_tracking.analysis.recent import Recent
from energy_tracking.devices import cuda, rapl, selection
from energy_tracking.devices.backends import DRIVER_START_S, Search
from energy_tracking.devices.base import Device, DeviceError
from energy_tracking.devices.gpu import Gpu
from energy_tracking.devices.selection import Target
from energy_tracking.devices.simulated import SimulatedDevice
from energy_tracking.errors import MeasurementError, absorb, warn_once
from energy_tracking.record.segment import Segment
from energy_tracking.recorder.sampler import Sampler
from energy_tracking.runtime.clock import Clock

FIRST_READ_S = 2.0
LOOK_S, LOOK_SHARE = 0.05, 0.005  # between looks at torch's memory, and the most of a core that they may take

logger = logging.getLogger(__name__)


class Held(NamedTuple):
    target: Target
    since_s: float


class Boards:
    def __init__(self, clock: Clock) -> None:
        self.held: list[Held] = []  # the boards on which torch holds memory, where there are several to choose from
        self.recent: dict[object, tuple[Recent, Segment | None]] = {}  # by meter's key, with its last closed segment
        self._clock = clock
        self._simulated = SimulatedDevice(clock.now)
        self._samplers: dict[Device, Sampler] = {}
        self._gpus: list[Gpu | None] = []
        self._held_ordinals: tuple[int, ...] = ()
        self._looked_s = clock.now()
        self._stop_looking: Callable[[], None] | None = None
        self._lock = threading.RLock()

    @property
    def has_choice(self) -> bool:
        return sum(board is not None for board in self._gpus) > 1

    def select(self, devices: tuple[int | str, ...] | None, home: Sequence[int] = ()) -> list[Target]:
        """GPUs first. Never empty: where no board can be had, a target with no device says why."""
        gpus = devices and tuple(name for name in devices if name != "cpu")
        targets = [] if gpus == () else self._select_gpus(gpus, home)
        targets += [] if gpus == devices else [Target(device) for device in self._host]
        why = f"devices={devices!r}" if devices else f"torch holds memory on {cuda.held_ordinals() or 'no device'}"
        logger.debug("Chose %s, as %s", ", ".join(map(str, targets)), why)
        return self._tried(targets)

    def candidates(self, chosen: Sequence[Target]) -> list[Target]:
        """What to watch, of a job whose boards were chosen for it. Until it holds memory, it may go to any."""
        if not self.has_choice:
            return list(chosen)
        self._stop_looking = self._stop_looking or self._clock.repeat(self._look_often, "energy-boards")
        self.look()
        if held := [each.target for each in self.held]:
            return self._tried(held)
        spares = [each for each in selection.spares(self._gpus) if each.device not in {one.device for one in chosen}]
        return [*chosen, *(spare for spare in self._tried(spares) if not spare.no_sensor)]

    def look(self) -> None:
        """Brings `held` up to date, and starts to read any board that is new there. Any thread may call it."""
        with self._lock, contextlib.suppress(DeviceError):  # a board that does not answer cannot be joined
            since_s, self._looked_s = self._looked_s, self._clock.now()
            if self._stop_looking and (ordinals := cuda.held_ordinals()) != self._held_ordinals:
                self._held_ordinals, known = ordinals, {each.target.device: each for each in self.held}
                targets = selection.at(ordinals, self._gpus)
                for device in filter(None, (target.device for target in targets)):
                    self.sampler(device)
                self.held = [known.get(target.device) or Held(target, since_s) for target in targets]

    def has_context(self, ordinal: int) -> bool | None:
        """Whether this process has one there, so that timing its work makes none. None if nothing tells."""
        if (known := cuda.has_context(ordinal)) is not None:
            return known
        if held := cuda.held_ordinals():
            return ordinal in held
        listed = [cuda.ordinal_of(device.info) for device, each in list(self._samplers.items()) if each.lists_us]
        return ordinal in listed if listed else None

    def sampler(self, device: Device) -> Sampler:
        """It runs on between measurements, so that a quiet spell can serve as an idle with no wait."""
        with self._lock:
            if device not in self._samplers:
                if isinstance(device, Gpu):
                    device.start()
                self._samplers[device] = Sampler(device, self._clock)
            return self._samplers[device]

    def stop(self) -> None:
        if self._stop_looking:
            self._stop_looking()
        for device, sampler in list(self._samplers.items()):
            sampler.stop()
            if isinstance(device, Gpu):
                device.stop()

    def _select_gpus(self, devices: tuple[int | str, ...] | None, home: Sequence[int]) -> list[Target]:
        if devices == ("simulated",):
            return [Target(self._simulated)]
        found = self._search.found()
        self._gpus = found.gpus
        try:
            if not found.gpus:
                raise DeviceError(f"no working GPU was found ({found.causes})")
            return selection.select(devices, found.gpus, home)
        except DeviceError as error:
            return [
                Target(ordinal=next(iter(cuda.held_ordinals() or home), cuda.current_ordinal()), no_sensor=str(error))
            ]

    def _tried(self, targets: Sequence[Target]) -> list[Target]:
        """Each with why its sensor cannot be read, if it cannot."""
        samplers = {each.device: self.sampler(each.device) for each in targets if each.device}
        for sampler in samplers.values():
            sampler.wait_for_first_read(FIRST_READ_S)
        return [replace(each, no_sensor=samplers[each.device].failure) if each.device else each for each in targets]

    def _look_often(self) -> float:
        spent_s = self._clock.cpu_s()
        try:
            self.look()
        except Exception as error:
            absorb(error, "looking for the job's GPUs")
        return self._clock.now() + max(LOOK_S, (self._clock.cpu_s() - spent_s) / LOOK_SHARE)

    @functools.cached_property
    def _search(self) -> Search:
        return Search(DRIVER_START_S, self._clock.now)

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
