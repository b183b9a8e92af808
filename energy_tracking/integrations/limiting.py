"""A Trainer call's power limit: a given one, or the best that a search on its own steps can prove."""

from __future__ import annotations

import math
import sys
from collections.abc import Sequence
from typing import Any

from energy_tracking import console
from energy_tracking.devices import cuda
from energy_tracking.devices.base import DeviceError
from energy_tracking.devices.gpu import Gpu
from energy_tracking.devices.limits import Limiter, SimulatedLimiter, has_default_limit
from energy_tracking.devices.processes import WORKING_PCT, contexts, has_other_work, others_working
from energy_tracking.devices.selection import Target
from energy_tracking.devices.simulated import SimulatedDevice
from energy_tracking.errors import warn_and_continue, warn_once
from energy_tracking.integrations.pilot import Pilot
from energy_tracking.options import AUTO, PowerLimitOptions
from energy_tracking.runs import session
from energy_tracking.runs.accounts import Account

QUIET_WITHIN_S, QUIET_POLL_S = 2.5, 0.5  # the driver's figures of use look back up to 2 s
NEIGHBOURS_EVERY_S = 2.0


def limiter_for(targets: Sequence[Target], limits_w: Sequence[float]) -> Limiter:
    """Raise DeviceError if those GPUs may not be limited, and ValueError for a limit outside their range."""
    devices = [each.device for each in targets if each.device and each.device.info.kind == "gpu"]
    gpus = [device for device in devices if isinstance(device, Gpu) and device.backend == "nvml"]
    limiter: Limiter
    if len(devices) == 1 and isinstance(devices[0], SimulatedDevice):
        limiter = SimulatedLimiter(devices[0])
        session.current().recorders.calls.catch_up = devices[0].catch_up
    elif gpus and gpus == devices:
        limiter = Limiter([gpu.info.uuid for gpu in gpus])
    else:
        raise DeviceError("only NVIDIA GPUs that are read through NVML can be limited")
    for limit_w in limits_w:
        limiter.check(limit_w)
    cuda.synchronize(each.ordinal for each in targets if each.ordinal is not None)
    _check_alone(gpus)
    limiter.try_permission()
    return limiter


def warn_of_refusal(error: DeviceError) -> None:
    warn_once(f"The power limit is left as it is: {error}. The job runs on.", key="power limit")


def of_all_ranks(own: Any, ranks: int) -> list[Any]:
    """Give every rank's value, in their order. It waits for all of them to call it."""
    gathered = [own] * ranks
    if ranks > 1:
        sys.modules["torch"].distributed.all_gather_object(gathered, own)
    return gathered


def _check_alone(gpus: Sequence[Gpu]) -> None:
    """Raise DeviceError if a limit would reach another job. This job must have no work queued."""
    for gpu in gpus:
        if gpu.info.mig:
            raise DeviceError("another job may be at work on a MIG slice of the GPU, and would be slowed too")
        # A job in another container leaves its note where this one cannot see it.
        if contexts(gpu.processes() or ()) > 1 and not has_default_limit(gpu.info.uuid):
            raise DeviceError("another job is on the GPU, and may have set the limit that it has now")
    clock = session.current().clock
    deadline_s = clock.now() + QUIET_WITHIN_S
    while any(map(_is_busy, gpus)):  # this job's own last work still shows for a while
        if clock.now() >= deadline_s:
            raise DeviceError("another job is at work on the GPU, and would be slowed too")
        clock.sleep_until(clock.now() + QUIET_POLL_S)


def _is_busy(gpu: Gpu) -> bool:
    """Tell whether anything works on the GPU. From a container, only the whole GPU's utilisation may show that."""
    return has_other_work(gpu.processes() or ()) or gpu.readings().get("utilization_pct", 0) >= WORKING_PCT


class Limiting:
    """With several ranks, rank 0 searches, and all set what it decides. Every rank must make the same calls."""

    def __init__(self, wish: PowerLimitOptions, targets: Sequence[Target], ranks: int, trains: bool) -> None:
        self.result: dict[str, Any] | None = None
        self.account: Account | None = None  # which the training steps are to be charged to
        self.is_searching = False  # for the first time, or else it was when the training ended
        self._wish, self._targets, self._ranks = wish, targets, ranks
        self._searches = wish.power_limit == AUTO and trains
        self._limiter: Limiter | None = None
        self._pilot: Pilot | None = None
        self._limit_w: float | None = None  # that is set now
        self._chosen_w: float | None = None  # by the user or by the search
        self._steps_left = 1
        self._neighbours_due_s = math.inf

    def start(self) -> None:
        given_w = [self._wish.power_limit] if isinstance(self._wish.power_limit, float) else []
        if not (given_w or self._searches):
            return
        try:
            self._limiter = limiter_for(self._targets, given_w)
        except DeviceError as error:
            warn_of_refusal(error)
        finally:
            all_may = all(of_all_ranks(self._limiter is not None, self._ranks))
        self._searches &= all_may
        if all_may and given_w:
            self._chosen_w, self._neighbours_due_s = given_w[0], session.current().clock.now() + NEIGHBOURS_EVERY_S
            self._set(self._chosen_w)
            for recorder in session.current().recorders.all:
                recorder.read_telemetry_soon()  # so that the shortest run has the new limit in its record
        if self._searches and self._limiter:
            range_w = self._limiter.lowest_w, self._limiter.found_w
            is_simulated = isinstance(self._limiter, SimulatedLimiter)
            self._pilot = Pilot(range_w, self._wish.max_slowdown, self._is_shared, is_simulated)
            self.is_searching = True

    def after_batch(self) -> None:
        """Lift a given limit while another job works on this rank's GPUs. A search looks for such jobs itself."""
        if self._neighbours_due_s == math.inf or (now_s := session.current().clock.now()) < self._neighbours_due_s:
            return
        self._neighbours_due_s = now_s + NEIGHBOURS_EVERY_S
        if is_shared := self._is_shared():
            warn_once("The power limit is lifted while another job is at work on the GPU, as it would be slowed too.")
        self._set(None if is_shared else self._chosen_w)

    def lift_for_evaluation(self) -> None:
        """Lift a search's limit until the next training step has ended, as it was tried on those steps alone."""
        if self._pilot:
            self._set(None)

    def after_step(self, samples: float) -> None:
        if not (pilot := self._pilot):
            return
        self._set(self._chosen_w)
        pilot.count(samples)
        self._steps_left -= 1
        if self._steps_left:
            return
        steps = 0  # until the next look. None is left once the search has failed
        try:
            steps = pilot.look() if self._is_leader else 0
        except Exception as error:
            pilot.withdraw(str(error))
            warn_and_continue(error, "searching for a power limit")
        self._chosen_w, steps = of_all_ranks((pilot.limit_w, steps), self._ranks)[0]
        self._set(self._chosen_w)
        self.account, self.result = pilot.account, pilot.result
        self.is_searching = bool(steps) and self.result is None
        self._steps_left = steps if self._ranks > 1 else 1  # a lone rank has nobody to wait for
        if not steps:
            self._pilot = None

    def stop(self) -> None:
        if self._pilot and self._is_leader and not self.result:
            console.say("energy-tracking: training ended before the search for a power limit, which takes about 80 s.")
        self._pilot, self._neighbours_due_s = None, math.inf
        if self._limiter:
            self._limiter.put_back()

    @property
    def _is_leader(self) -> bool:
        return self._ranks == 1 or sys.modules["torch"].distributed.get_rank() == 0

    def _is_shared(self) -> bool:
        """Tell whether the driver shows another program's work on one of the GPUs."""
        gpus = [each.device for each in self._targets if isinstance(each.device, Gpu)]
        return any(others_working(gpu.processes() or (), None) for gpu in gpus)

    def _set(self, limit_w: float | None) -> None:
        try:
            if self._limiter and limit_w != self._limit_w:
                self._limit_w = limit_w
                self._limiter.set(limit_w, may_raise=not self._searches)
        except DeviceError as error:
            warn_once(f"The power limit could not be set: {error}. The job runs on.", key="power limit")
