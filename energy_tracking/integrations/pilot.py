"""Chooses the power limit of a training run from its own steps, for as long as it lasts.

The plan is written as generators. Each `yield` lets the job take some more steps, and gives the seconds after which
to look again.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Generator, Sequence
from typing import Any, TypeAlias, TypeVar

from energy_tracking import console
from energy_tracking.analysis.search import SLOWDOWN_SLACK, Cost, Limits, Search, Setting, verdict_text
from energy_tracking.devices.base import DeviceError
from energy_tracking.integrations.trials import ATTEMPTS, LEAD_IN_S, TRIAL_S, Trial
from energy_tracking.runs import session
from energy_tracking.runs.accounts import Account

MIN_STEPS = 2  # of a trial
TRIAL_STRIDE_S, WATCH_STRIDE_S = 0.125, 0.5  # between looks, at which a job's ranks confer
HOLD_TRIALS = 20  # the limit holds for this many trials' time between checks, so they cost about 5% of the saving
PACE_CHANGE = 0.15  # that brings the next check forward
LIFT_S = 15.0  # for which a limit that fails a check is lifted. It doubles with each search

Outcome = TypeVar("Outcome")
Steps: TypeAlias = Generator[float, None, Outcome]


class _WorkChangedError(Exception):
    """The trials so far were of other work than the job does now."""


class _PaceWatch:
    """Sees a job speed up during a search, as when its loader has filled a cache. No limit makes work quicker."""

    def __init__(self, change: float) -> None:
        self._change = change
        self._baselines_s: list[float] = []
        self._has_been_quick = False

    def note(self, setting: Setting, pace_s: float) -> None:
        if pace_s < (1 - self._change) * min(self._baselines_s, default=0.0):
            if self._has_been_quick:
                raise _WorkChangedError
            self._has_been_quick = True
        elif setting.power_limit_w is None:
            self._baselines_s.append(pace_s)


class Pilot:
    """Searches for a limit, holds it and checks it, and searches again when the work has changed.

    It also adds up the time that limits have cost, and sets none while that is more than `max_slowdown` allows.
    """

    def __init__(
        self, range_w: tuple[float, float], max_slowdown: float, is_shared: Callable[[], bool], is_simulated: bool
    ) -> None:
        self._where = "on the simulated GPU: " if is_simulated else ""
        self.limit_w: float | None = None  # to be set now. None is the one that was found
        self.account: Account | None = None  # which the steps are to be charged to
        self.result: dict[str, Any] | None = None  # of the latest search that has ended
        self._range_w, self._max_slowdown, self._is_shared = range_w, max_slowdown, is_shared
        self._session, self._plan = session.current(), self._steer()
        self._steps, self._samples, self._steps_at_look = 0, 0.0, 0
        self._started_s = self._now_s = math.nan
        self._lost_s = 0.0
        self._unpriced_s: defaultdict[float | None, float] = defaultdict(float)  # under each limit, since its trial
        self._lift_s, self._pace_change = LIFT_S, PACE_CHANGE

    def count(self, samples: float) -> None:
        self._steps += 1
        self._samples += 1 if math.isnan(samples) else samples

    def look(self) -> int:
        """Take the plan on, and give the steps after which to look again."""
        now_s = self._session.clock.now()
        if math.isnan(self._started_s):  # the very first step holds the start-up, and is not counted
            self._started_s = self._now_s = now_s
        spent_s, steps = now_s - self._now_s, self._steps - self._steps_at_look
        self._now_s, self._steps_at_look = now_s, self._steps
        self._unpriced_s[self.limit_w] += spent_s
        stride_s = next(self._plan)
        # A host that runs ahead of its GPU takes some steps in no time, so the stride may only double.
        return 2 * steps if spent_s < stride_s / 2 else math.ceil(steps * stride_s / spent_s)

    def withdraw(self, cause: str) -> None:
        """Lift the limit, and take back the saving that was stated for it."""
        self.limit_w = self.account = None
        if self.result and self.result["verdict"] == "lower":
            best = self.result["best"] | {"power_limit_w": self._range_w[1]}
            nothing = {"verdict": "cannot_tell", "saving_pct": 0.0, "slowdown_pct": 0.0}
            self._conclude(self.result | nothing | {"best": best, "no_limit": f"The power limit was lifted: {cause}."})

    def _conclude(self, result: dict[str, Any]) -> None:
        self.result = result
        console.say(f"energy-tracking: {self._where}{verdict_text(result)}")

    def _steer(self) -> Steps[None]:
        while True:
            search = Search(["training"], Limits(range_w=self._range_w), self._max_slowdown)
            try:
                yield from self._search(search)
            except _WorkChangedError:
                self.limit_w = None
                self._pace_change *= 2  # so that a job whose steps always scatter gets to the end of a search
                yield from self._run_for(self._lift_s, WATCH_STRIDE_S)
            else:
                self._pace_change = PACE_CHANGE
                yield from self._keep(search)
            self._lift_s *= 2

    def _search(self, search: Search) -> Steps[None]:
        rounds, watch = search.rounds(), _PaceWatch(self._pace_change)
        settings = next(rounds)
        while True:
            costs = yield from self._round(settings, watch)
            try:
                settings = rounds.send(costs)
            except StopIteration:
                return self._conclude(search.result(found_w=self._range_w[1]))

    def _keep(self, search: Search) -> Steps[None]:
        """Hold the best limit until it fails a check, and then fails another after it has been lifted for a while."""
        result, pace_s = self.result, search.best_cost.seconds
        while True:
            yield from self._await_leave()
            self.limit_w = search.best.power_limit_w
            has_new_pace = yield from self._hold(pace_s)
            if (yield from self._check(search, is_in_doubt=has_new_pace)):
                # If the pace was a false alarm, as frequent validation makes it, it must not cause check after check.
                self._pace_change *= 2 if has_new_pace else 1
                continue
            self.withdraw("the work changed after the search")
            yield from self._run_for(self._lift_s, WATCH_STRIDE_S)
            if not (yield from self._check(search, is_in_doubt=True)):
                self._pace_change = PACE_CHANGE
                return
            if result and result is not self.result:
                self._conclude(result)

    def _hold(self, pace_s: float) -> Steps[bool]:
        """Let the job run until a check is due. Tell whether that is because a sample no longer takes `pace_s`."""
        odd_spells = 0
        for _ in range(HOLD_TRIALS):
            since_s, samples = self._now_s, self._samples
            yield from self._run_for(TRIAL_S, WATCH_STRIDE_S, MIN_STEPS)
            expected_s = pace_s * (self._samples - samples)
            is_odd = abs(self._now_s - since_s - expected_s) > self._pace_change * expected_s
            odd_spells = odd_spells + 1 if is_odd else 0
            if odd_spells == 2:  # one alone may be a checkpoint, or the start of an epoch
                return True
        return False

    def _check(self, search: Search, is_in_doubt: bool) -> Steps[bool]:
        """Try the best limit against the baseline, and tell whether the search's finding still holds."""
        # The last setting stays on until the costs are in.
        order = [search.best, search.baseline] if is_in_doubt else [search.baseline, search.best]
        costs = dict(zip(order, (yield from self._round(order)), strict=True))
        return search.still_holds(costs[search.baseline], costs[search.best])

    def _round(self, settings: Sequence[Setting], watch: _PaceWatch | None = None) -> Steps[list[Cost]]:
        """Give the cost of each setting. A trial that the sensor misses is repeated."""
        yield from self._await_leave()
        costs: dict[int, Cost] = {}
        for _ in range(ATTEMPTS):
            trials: dict[int, Trial] = {}
            for at, setting in enumerate(settings):
                if at not in costs:
                    trials[at] = yield from self._trial(setting, watch)
            while not self._session.request_fit([trial.account for trial in trials.values()]):
                yield TRIAL_STRIDE_S
            costs |= {at: cost for at, trial in trials.items() if (cost := trial.cost())}
            if len(costs) == len(settings):
                in_order = [costs[at] for at in range(len(settings))]
                self._add_lost_time(settings, in_order)
                return in_order
        raise DeviceError(f"the sensor missed a trial {ATTEMPTS} times")

    def _trial(self, setting: Setting, watch: _PaceWatch | None) -> Steps[Trial]:
        self.limit_w = setting.power_limit_w
        yield from self._run_for(LEAD_IN_S, TRIAL_STRIDE_S)
        trial, samples, since_s = Trial(), self._samples, self._now_s
        self.account = trial.account
        yield from self._run_for(TRIAL_S, TRIAL_STRIDE_S, MIN_STEPS)
        self.account, trial.samples = None, self._samples - samples
        if watch and trial.samples:
            watch.note(setting, (self._now_s - since_s) / trial.samples)
        yield TRIAL_STRIDE_S
        # A new limit would reach the trial's work that is still queued.
        while any(end.device_s is None for end in list(trial.account.ends.values())):
            yield TRIAL_STRIDE_S
        return trial

    def _add_lost_time(self, settings: Sequence[Setting], costs: Sequence[Cost]) -> None:
        """Price the time under each of a round's limits, since it was last tried, at the slowdown that it shows now."""
        seconds: defaultdict[float | None, list[float]] = defaultdict(list)
        for setting, cost in zip(settings, costs, strict=True):
            seconds[setting.power_limit_w].append(cost.seconds)
        paces_s = {limit_w: sum(each) / len(each) for limit_w, each in seconds.items()}
        for limit_w, pace_s in paces_s.items():
            self._lost_s += self._unpriced_s.pop(limit_w, 0.0) * max(0.0, 1 - paces_s[None] / pace_s)

    def _await_leave(self) -> Steps[None]:
        """Run with no limit while another job works on the GPU, or until the time that was lost is made up."""
        while self._is_shared() or self._is_behind():
            self.limit_w = None
            yield from self._run_for(TRIAL_S, WATCH_STRIDE_S)

    def _is_behind(self) -> bool:
        unlimited_s = self._now_s - self._started_s - self._lost_s
        return self._lost_s > (self._max_slowdown + SLOWDOWN_SLACK) * unlimited_s

    def _run_for(self, seconds: float, stride_s: float, steps: int = 1) -> Steps[None]:
        until_s, until_step = self._now_s + seconds, self._steps + steps
        while self._now_s < until_s or self._steps < until_step:
            yield stride_s
