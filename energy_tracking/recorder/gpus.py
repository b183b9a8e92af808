"""Finds this process's GPUs, reads each with one sampler, and follows which of them the job uses."""

from __future__ import annotations

import contextlib
import functools
import logging
import threading
from collections.abc import Callable, Sequence
from dataclasses import replace

from energy_tracking.analysis.flags import flag
from energy_tracking.devices import cuda, rapl, selection
from energy_tracking.devices.backends import DRIVER_START_S, Search
from energy_tracking.devices.base import Device, DeviceError
from energy_tracking.devices.gpu import Gpu
from energy_tracking.devices.selection import Target
from energy_tracking.devices.simulated import SimulatedDevice
from energy_tracking.errors import MeasurementError, surviving, warn_once
from energy_tracking.recorder.sampler import Sampler
from energy_tracking.runtime.clock import Clock

FIRST_READ_S = 2.0
LOOK_S, LOOK_SHARE = 0.05, 0.005  # between looks at torch's memory, and the most of a core that they may take

logger = logging.getLogger(__name__)


class Gpus:
    """The devices that can be measured, and what is known of which ones the job and each of its threads use."""

    def __init__(self, clock: Clock) -> None:
        self.held: list[Target] = []  # the GPUs on which torch holds memory, once that is being looked at
        # It hears that the job's use of its GPUs has changed, and since when that may have been so.
        self.on_change: Callable[[float], None] = lambda since_s: None
        self._homes: dict[int, int] = {}  # for each ordinal, the last thread that had it as its current device
        self._threads_differ = False
        self._clock = clock
        self._simulated = SimulatedDevice(clock)
        self._samplers: dict[Device, Sampler] = {}
        self._gpus: list[Gpu | None] = []
        self.holds_several = False  # which every call asks
        self._held_ordinals: tuple[int, ...] = ()
        self._looked_s = clock.now()
        self._stop_looking: Callable[[], None] | None = None
        self._lock = threading.RLock()

    @property
    def has_choice(self) -> bool:
        return sum(gpu is not None for gpu in self._gpus) > 1

    def select(self, devices: tuple[int | str, ...] | None, home: Sequence[int] = ()) -> list[Target]:
        """Turn the `devices` option into targets, GPUs first. Where none can be had, one with no device says why."""
        gpus = devices and tuple(name for name in devices if name != "cpu")
        targets = [] if gpus == () else self._select_gpus(gpus, home)
        targets += [] if gpus == devices else [Target(device) for device in self._host]
        why = f"devices={devices!r}" if devices else f"torch holds memory on {cuda.held_ordinals() or 'no device'}"
        logger.debug("Chose %s, as %s", ", ".join(map(str, targets)), why)
        return self._tried(targets)

    def watch(self, devices: tuple[int | str, ...] | None) -> None:
        """Start to read the GPUs that the job is sure to use, so that the quiet before its work is seen.

        Reading a GPU adds to what it draws, so one that may be another job's is left alone until torch goes there.
        """
        if devices is None:
            self._start_looking()
        else:
            self.select(devices)

    def note_home(self, home: int) -> None:
        """Note the calling thread's current device."""
        self._homes[home] = threading.get_ident()
        self._compare_homes()

    def _compare_homes(self) -> None:
        threads = {self._homes[each.ordinal] for each in self.held if each.ordinal in self._homes}
        if len(threads) > 1 and not self._threads_differ:
            self._threads_differ = True
            self.on_change(self._clock.now())

    def is_used_from(self, home: int | None, target: Target) -> bool:
        """Say whether a thread with that current device uses the GPU.

        A thread uses all that the job does, until two threads have been seen with a GPU each.
        """
        if self._threads_differ and any(each.ordinal == home for each in self.held):
            return target.ordinal == home or target.ordinal not in self._homes
        return True

    def candidates(self, chosen: Sequence[Target]) -> list[Target]:
        """Say what to measure of a job whose GPUs were chosen for it. Until it holds memory, it may go to any."""
        if not self.has_choice:
            return list(chosen)
        self._start_looking()
        if self.held:
            return self._tried(self.held)
        spares = [each for each in selection.spares(self._gpus) if each.device not in {one.device for one in chosen}]
        return [*chosen, *(spare for spare in self._tried(spares) if not spare.no_sensor)]

    def look(self) -> None:
        """Bring `held` up to date, and start to read any GPU that is new there. Any thread may call it."""
        since_s, self._looked_s = self._looked_s, self._clock.now()
        with contextlib.suppress(DeviceError):  # a GPU that does not answer cannot be joined
            if self._stop_looking and (ordinals := cuda.held_ordinals()) != self._held_ordinals:
                self._gpus = self._gpus or self._search.found().gpus
                self.held, self._held_ordinals = self._tried(selection.at(ordinals, self._gpus)), ordinals
                self.holds_several = len(self.held) > 1
                self._compare_homes()
                self.on_change(since_s)

    def has_context(self, ordinal: int) -> bool | None:
        """Whether this process has one there, so that timing its work makes none. None if nothing tells."""
        if (known := cuda.has_context(ordinal)) is not None:
            return known
        if held := cuda.held_ordinals():
            return ordinal in held
        listed = [cuda.ordinal_of(device.info) for device, each in list(self._samplers.items()) if each.lists_us]
        return ordinal in listed if listed else None

    def sampler(self, device: Device) -> Sampler:
        """Give the device's one sampler. It runs on between runs, so that quiet which it sees costs no wait."""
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

    def _start_looking(self) -> None:
        with self._lock:
            self._stop_looking = self._stop_looking or self._clock.repeat(self._look_often, "energy-gpus")
        self.look()

    def _look_often(self) -> float:
        spent_s = self._clock.cpu_s()
        with surviving("looking for the job's GPUs"):
            self.look()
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
