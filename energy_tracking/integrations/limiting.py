"""A Trainer call's power limit: a given one, or the best that a search on its own first steps can prove."""

from __future__ import annotations

import math
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from energy_tracking import console
from energy_tracking.analysis.search import Cost, Limits, Search, Setting, verdict_text
from energy_tracking.devices import cuda
from energy_tracking.devices.base import DeviceError
from energy_tracking.devices.gpu import Gpu
from energy_tracking.devices.limits import Limiter, has_default_limit
from energy_tracking.devices.processes import WORKING_PCT, contexts, has_other_work
from energy_tracking.devices.selection import Target
from energy_tracking.errors import warn_and_continue, warn_once
from energy_tracking.options import AUTO, PowerLimitOptions
from energy_tracking.runs import session
from energy_tracking.runs.accounts import Account

LEAD_IN_S, TRIAL_S = 0.25, 1.0  # of each trial: for the GPU to take up its limit, and to be measured
MIN_STEPS = 2
STRIDE_S = 0.25  # between the steps at which a job's ranks confer
QUIET_WITHIN_S, QUIET_POLL_S = 2.5, 0.5  # the driver's figures of use look back up to 2 s


@dataclass
class Trial:
    """The measured steps of one setting."""

    account: Account = field(default_factory=Account)
    samples: float = 0.0

    def cost(self) -> Cost | None:
        """Give the cost of a sample, once the sensor has shown the trial. None if it missed it."""
        seconds, energy_j, *_ = session.current().cost(self.account)
        return Cost(energy_j / self.samples, seconds / self.samples) if energy_j and seconds and self.samples else None


def limiter_for(targets: Sequence[Target], limits_w: Sequence[float]) -> Limiter | None:
    """Give None, with a warning, if those GPUs may not be limited. A limit outside their range raises ValueError."""
    devices = [each.device for each in targets if each.device and each.device.info.kind == "gpu"]
    gpus = [device for device in devices if isinstance(device, Gpu) and device.backend == "nvml"]
    try:
        if not gpus or gpus != devices:
            raise DeviceError("only NVIDIA GPUs that are read through NVML can be limited")
        limiter = Limiter([gpu.info.uuid for gpu in gpus])
        for limit_w in limits_w:
            limiter.check(limit_w)
        cuda.synchronize(each.ordinal for each in targets if each.ordinal is not None)
        _check_alone(gpus)
        limiter.try_permission()
    except DeviceError as error:
        warn_once(f"The power limit is left as it is: {error}. The job runs on.", key="power limit")
        return None
    return limiter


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
        self._wish, self._targets, self._ranks = wish, targets, ranks
        self._searches = wish.power_limit == AUTO and trains
        self._limiter: Limiter | None = None
        self._pilot: _Pilot | None = None
        self._limit_w: float | None = None
        self._steps_left = 1

    def start(self) -> None:
        given_w = [self._wish.power_limit] if isinstance(self._wish.power_limit, float) else []
        if not (given_w or self._searches):
            return
        try:
            self._limiter = limiter_for(self._targets, given_w)
        finally:
            all_may = all(self._of_all_ranks(self._limiter is not None))
        self._searches &= all_may
        if all_may and given_w:
            self._set(given_w[0])
        if self._searches and self._limiter:
            self._pilot = _Pilot(self._limiter, self._wish.max_slowdown)

    def after_step(self, samples: float) -> None:
        if not (pilot := self._pilot):
            return
        pilot.count(samples)
        self._steps_left -= 1
        if self._steps_left:
            return
        decision = self._limit_w, 0
        try:
            decision = pilot.decide() if self._is_leader else decision
        except Exception as error:
            warn_and_continue(error, "searching for a power limit")
            decision = None, 0
        limit_w, steps = self._of_all_ranks(decision)[0]
        self._set(limit_w)
        self.account, self._steps_left = pilot.account, min(steps, steps if self._ranks > 1 else 1)
        if not steps:
            self._pilot, self.account, self.result = None, None, pilot.result
            if self.result:
                console.say(f"energy-tracking: {verdict_text(self.result)}")

    def stop(self) -> None:
        if self._pilot and self._is_leader:
            console.say("energy-tracking: training ended before the search for a power limit, which takes about 70 s.")
        self._pilot = None
        if self._limiter:
            self._limiter.put_back()

    @property
    def _is_leader(self) -> bool:
        return self._ranks == 1 or sys.modules["torch"].distributed.get_rank() == 0

    def _set(self, limit_w: float | None) -> None:
        try:
            if self._limiter and limit_w != self._limit_w:
                self._limit_w = limit_w
                self._limiter.set(limit_w, may_raise=not self._searches)
        except DeviceError as error:
            warn_once(f"The power limit could not be set: {error}. The job runs on.", key="power limit")

    def _of_all_ranks(self, own: Any) -> list[Any]:
        gathered = [own] * self._ranks
        if self._ranks > 1:
            sys.modules["torch"].distributed.all_gather_object(gathered, own)
        return gathered


class _Pilot:
    """Lays a search's trials over the job's steps. Each has a lead-in, then is measured, then waits for the GPU."""

    def __init__(self, limiter: Limiter, max_slowdown: float) -> None:
        self.account: Account | None = None
        self.result: dict[str, Any] | None = None
        self._session, self._found_w = session.current(), limiter.found_w
        self._search = Search(["training"], Limits(range_w=(limiter.lowest_w, limiter.found_w)), max_slowdown)
        self._rounds = self._search.rounds()
        self._settings: list[Setting] = next(self._rounds)
        self._trials: list[Trial] = []
        self._is_draining = False
        self._steps, self._since_s = 0, math.inf  # of this phase. The very first step holds the start-up

    def count(self, samples: float) -> None:
        self._steps += 1
        if self.account:
            self._trials[-1].samples += 1 if math.isnan(samples) else samples

    def decide(self) -> tuple[float | None, int]:
        """The limit to set, and the steps until it is next to be asked: none, once it is done."""
        now_s, trials = self._session.clock.now(), self._trials
        spent_s, steps = now_s - min(now_s, self._since_s), self._steps
        phase = self.account, self._is_draining, len(trials)
        if self.account:
            if spent_s >= TRIAL_S and steps >= MIN_STEPS:
                self.account, self._is_draining = None, True
        elif self._is_draining:  # a new limit would reach the trial's work that is still queued
            self._is_draining = any(end.device_s is None for end in trials[-1].account.ends.values())
        elif len(trials) < len(self._settings):
            if spent_s >= LEAD_IN_S:
                trials.append(Trial())
                self.account = trials[-1].account
        elif self._session.request_fit([trial.account for trial in trials]):
            if len(costs := [cost for trial in trials if (cost := trial.cost())]) < len(trials):
                raise DeviceError("the sensor missed a trial")
            try:
                self._settings, self._trials = self._rounds.send(costs), []
            except StopIteration:
                self.result = self._search.result(self._found_w)
                return self._search.best.power_limit_w, 0
        if phase != (self.account, self._is_draining, len(self._trials)) or self._since_s == math.inf:
            self._steps, self._since_s = 0, now_s
        at = min(len(self._trials) - bool(self.account or self._is_draining), len(self._settings) - 1)
        return self._settings[at].power_limit_w, math.ceil(
            STRIDE_S * steps / spent_s / 2
        ) if spent_s > STRIDE_S / 2 else steps + 1
