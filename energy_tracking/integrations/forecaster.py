"""Follows a training from its settled windows, which costs its steps nothing, and announces its forecast once."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

from energy_tracking import console
from energy_tracking.analysis.flags import spoiling
from energy_tracking.analysis.history import History
from energy_tracking.analysis.plans import Plan
from energy_tracking.errors import surviving, warn_and_continue
from energy_tracking.integrations.budget import Budget
from energy_tracking.integrations.forecasts import Basis, Forecast
from energy_tracking.integrations.limiting import Limiting
from energy_tracking.record.host import headline
from energy_tracking.record.merge import merge
from energy_tracking.record.ranks import gpu_of
from energy_tracking.record.resumes import of_training
from energy_tracking.record.segment import Segment
from energy_tracking.recorder.recorders import Windows
from energy_tracking.runs import session
from energy_tracking.runs.following import Following
from energy_tracking.runs.run import Run
from energy_tracking.runs.running import gpu_totals, job_total_j
from energy_tracking.runs.task import Task

FORECAST_KEY = "energy/forecast_kwh"
FRESH_S = 1.0  # for which one fit of the unsettled tail serves, so that asking at every step costs little
SETTLED_AFTER_S = 180.0  # in recorded jobs, the first two minutes are unlike the rest
SETTLED_MARGIN, LATEST_SHARE = 0.05, 0.1  # it has settled with this margin, or else this far into the training


class Forecaster:
    """The history and the plan of one training. Windows come in on any thread, under the recorders' lock."""

    def __init__(
        self, main: Task, run: Run, plan: Callable[[], Plan], limiting: Limiting, budget: Budget | None
    ) -> None:
        self._main, self._run, self._plan, self._limiting, self._budget = main, run, plan, limiting, budget
        self._session = session.current()
        self._attempt = main.attempt
        self._is_announced = False
        self._judged: History | None = None
        self.begin_history()
        self._session.ledgers.after_settling.append(self._add)
        self._session.ledgers.after_collecting.append(self._judge)

    def begin_history(self) -> None:
        """Forget the steps so far, if any, as the training begins anew."""
        self._following = Following(self._session.clock.now())
        self._searched_until_s = -math.inf
        self._fresh: tuple[float, Basis] | None = None  # with the time until which it serves

    def basis(self) -> Basis:
        """Give the basis as far as the sensor has shown. It waits for neither the GPU nor the other ranks."""
        now_s = self._session.clock.now()
        if self._session.is_interrupted:  # by a signal handler, which could not take the lock
            return self._fresh[1] if self._fresh else Basis("the job is handling a signal")
        if self._fresh is None or now_s > self._fresh[0]:
            self._fresh = now_s + FRESH_S, _or_obstacle(self._basis_with_tail)
        return self._fresh[1]

    def finish(self, segments: Sequence[Segment]) -> Basis:
        """Stop following the training, which has closed those segments, and give its last basis."""
        ledgers = self._session.ledgers
        ledgers.after_settling.remove(self._add)
        ledgers.after_collecting.remove(self._judge)
        return _or_obstacle(lambda: self._basis(self._following.history.ended(), segments))

    def _basis_with_tail(self) -> Basis:
        histories: list[History] = []
        self._session.time_marks()
        self._session.ledgers.peek(lambda tails: histories.append(self._extended(tails).history))
        return self._basis(histories[0], self._job_so_far())

    def _add(self, windows: Windows) -> None:
        with surviving("following the training for its forecast"):
            self._following = self._extended(windows)

    def _extended(self, windows: Windows) -> Following:
        ledger = self._session.ledgers.of_run(self._run)
        return self._following.extended(ledger, windows) if ledger else self._following

    def _job_so_far(self) -> list[Segment]:
        ledger = self._session.ledgers.of_run(self._run)
        return ledger.coordinator.gather(self._session.ledgers.rough(ledger)) if ledger else []

    def _basis(self, history: History, segments: Sequence[Segment]) -> Basis:
        """Make a basis of this rank's history, and all ranks' segments of this attempt."""
        record, earlier = merge(segments), merge(self._earlier_attempts())
        own_j = job_total_j(gpu_totals(_levelled([each for each in segments if each.rank == 0])))
        return Basis(
            obstacle=self._obstacle(segments),
            history=history,
            plan=self._plan(),
            steady_from_s=max(0.0, self._searched_until_s - start.at_s) if (start := self._following.start) else 0.0,
            job_factor=job_total_j(gpu_totals(_levelled(segments))) / own_j if own_j else 1.0,
            earlier_j=earlier["total_j"] or 0.0,
            earlier_s=earlier["duration_s"] or 0.0,
            sensor_error_w=sum({gpu_of(each): each.reading_error_w for each in segments}.values()),
            tariff=self._main.options.tariff,
            source=record["source"],
            # Idle power is not subtracted here, so doubts about it do not matter.
            spoiled_by=[name for name in spoiling(record["flags"]) if not name.startswith("idle_")],
        )

    def _obstacle(self, segments: Sequence[Segment]) -> str | None:
        ranks = {each.rank for each in segments}
        if any(each.source == "none" for each in headline(segments)):
            return "no energy is measured"
        if ranks and 0 not in ranks:
            return "only rank 0 has the whole job's figures"
        if ranks and len(ranks) < (self._main.ranks or 1):
            return f"only {len(ranks)} of the job's {self._main.ranks} ranks have reported"
        if self._limiting.is_searching:
            return "the search for a power limit, which takes about 80 s, has not ended"
        return None

    def _earlier_attempts(self) -> list[Segment]:
        if self._attempt is None:
            return []
        segments = of_training(self._run.segments, self._attempt.training_id)
        started_s = self._attempt.started_unix_s
        earlier = {each.joint for each in segments if each.attempt and each.attempt.started_unix_s < started_s}
        return [each for each in segments if each.joint in earlier]

    def _judge(self) -> None:
        """Announce the forecast if it has settled, and hold it against the budget. The collector calls this."""
        if self._limiting.is_searching:
            self._searched_until_s = self._session.clock.now()
        history = self._following.history
        is_new, self._judged = history is not self._judged, history
        may_announce = not self._is_announced and history.seconds >= SETTLED_AFTER_S
        if not is_new or not (may_announce or (self._budget and self._budget.may_warn)):
            return
        try:
            basis = self._basis(history, self._job_so_far())
            if not (forecast := basis.forecast()):
                return
            has_settled = history.seconds >= SETTLED_AFTER_S and _has_settled(forecast)
            if has_settled and may_announce:
                self._is_announced = True
                console.say(f"energy-tracking: {forecast}")
                self._run.log_files({}, {FORECAST_KEY: float(f"{forecast['energy_kwh']:.5g}")})
            if self._budget:
                self._budget.warn_if_short(forecast, has_settled, basis.earlier_j)
        except Exception as error:
            warn_and_continue(error, "making a forecast")


def _or_obstacle(make: Callable[[], Basis]) -> Basis:
    """Keep a failure of ours out of the user's hook, and out of the run's end."""
    try:
        return make()
    except Exception as error:
        warn_and_continue(error, "making a forecast")
        return Basis(f"making it failed ({error})")


def _has_settled(forecast: Forecast) -> bool:
    energy_kwh = forecast["energy_kwh"]
    is_narrow = forecast["high_kwh"] <= (1 + SETTLED_MARGIN) * energy_kwh and not forecast["guessed"]
    return bool(is_narrow or forecast["used_kwh"] >= LATEST_SHARE * energy_kwh)


def _levelled(segments: Sequence[Segment]) -> list[Segment]:
    """Put unfinished segments' mean power in place of their totals, as the ranks' reports are of different moments."""
    if all(each.finished for each in segments):
        return list(segments)
    return [replace(each, total_j=each.total_j / (each.closed_s - each.opened_s or 1)) for each in segments]
