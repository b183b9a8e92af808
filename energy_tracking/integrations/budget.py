"""Tells a training when its run has used the energy that it may."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from energy_tracking import console
from energy_tracking.devices.selection import Target
from energy_tracking.errors import MeasurementError, surviving, warn, warn_once
from energy_tracking.integrations.forecasts import Forecast, in_kwh
from energy_tracking.integrations.limiting import of_all_ranks
from energy_tracking.options import check_amount
from energy_tracking.record.host import headline
from energy_tracking.record.overlaps import gpu_total_j
from energy_tracking.record.ranks import gpu_of, grouped
from energy_tracking.record.segment import Segment
from energy_tracking.runs import session
from energy_tracking.runs.run import Run
from energy_tracking.runs.running import GpuTotal, gpu_totals, job_total_j
from energy_tracking.runs.task import Task

STOPPED_BY = "budget"
STRIDE_SHARE = 1 / 8  # of the steps that are left, after which a job's ranks confer again
BLIND_S = 30.0  # for which the total may stand still before the sensor is doubted


def check_budget(budget_kwh: object) -> float | None:
    if budget_kwh is None:
        return None
    if not (checked_kwh := check_amount("budget_kwh", budget_kwh)):
        raise ValueError(f"budget_kwh={budget_kwh!r} is not valid. Give kWh above 0, or None for no budget.")
    return checked_kwh


def check_measurable(budget_kwh: float | None, targets: Sequence[Target]) -> None:
    """Refuse a budget that nothing could hold the training to."""
    gpus = [each for each in targets if each.device is None or each.device.info.kind == "gpu"]
    if budget_kwh and (cause := next((each.no_sensor for each in gpus or targets[:1] if each.no_sensor), None)):
        raise MeasurementError(
            f"budget_kwh={budget_kwh:g} cannot be kept, as no energy can be measured: {cause}. Leave it out, or pass "
            'devices="simulated" to try it.'
        )


def warn_of_disabled(budget_kwh: float | None) -> None:
    if budget_kwh:
        warn_once(f"ENERGY_TRACKING_DISABLED is set, so nothing holds the training to budget_kwh={budget_kwh:g}.")


class _Used(NamedTuple):
    """What one rank knows of the run's energy."""

    closed_j: float  # in earlier attempts and Trainer calls. Only rank 0 has the whole job's
    totals: list[GpuTotal]  # since then


class Budget:
    """One training's budget. The collector's thread reads the run's total, so that a step only looks at a number.

    Every rank must make the same calls. They confer at steps that they have agreed on, more often as the end nears.
    """

    def __init__(self, limit_kwh: float, main: Task, run: Run) -> None:
        self.limit_kwh = limit_kwh
        self.may_warn = True  # of a forecast beyond it
        self._main, self._run, self._session = main, run, session.current()
        self._ranks, self._limit_j = main.ranks or 1, limit_kwh / self._kwh(1.0)
        self._own = _Used(0.0, [])  # replaced, never changed: threads share it
        self._grown_s = self._session.clock.now()
        self._before_validation: list[GpuTotal] | None = None
        self._validation: list[GpuTotal] = []  # what the latest one took
        self._steps = self._next_look = 0
        self._read()
        self._session.ledgers.after_collecting.append(self._read)

    def finish(self) -> None:
        self._session.ledgers.after_collecting.remove(self._read)

    def count_step(self) -> None:
        self._steps, self._before_validation = self._steps + 1, None

    @property
    def is_look_due(self) -> bool:
        """Whether to ask `is_spent` after this step. A lone rank has nobody to wait for, and always asks."""
        return self._steps >= self._next_look

    def start_validation(self) -> None:
        if self._before_validation is None:  # or else it goes on with another dataset
            self._read(afresh=True)
            self._before_validation = self._own.totals

    def end_validation(self) -> None:
        if self._before_validation is not None:
            self._read(afresh=True)
            before_j = {each.gpu: each.energy_j for each in self._before_validation}
            self._validation = [
                each._replace(energy_j=max(0.0, each.energy_j - before_j.get(each.gpu, 0.0)))
                for each in self._own.totals
            ]

    def is_spent(self, step: int, validates: bool, validation_batches: int | None = None) -> bool:
        """Confer with the other ranks, and say whether to stop. All get the same answer.

        `validates` tells that the Trainer would validate before it stopped, so that enough must be kept for that.
        Until it has done so once, each of its `validation_batches` is taken to cost as much as a step.
        """
        if self._main.stopped_by:
            return True
        used, validations = zip(*of_all_ranks((self._own, self._validation), self._ranks), strict=True)
        open_j = job_total_j([total for each in used for total in each.totals])
        validation_j = job_total_j([total for each in validations for total in each])
        used_j = used[0].closed_j + open_j
        left_j = self._limit_j - used_j
        if not validation_j and validation_batches and self._steps and left_j < open_j:  # by when warm-up counts little
            validation_j = validation_batches * open_j / self._steps
        if self._ranks > 1 and open_j:
            steps_left = (left_j - validation_j) / open_j * self._steps
            self._next_look = self._steps + int(min(self._steps, STRIDE_SHARE * steps_left))
        kept_j = validation_j if validates else 0.0
        if left_j > kept_j:
            return False
        self._main.stopped_by = STOPPED_BY
        self._say_stopped(step, used_j, kept_j if left_j > 0 else 0.0)
        return True

    def warn_if_short(self, forecast: Forecast, has_settled: bool, earlier_j: float) -> None:
        """Warn, once, if the forecast passes the budget. Until that has settled, its whole range must.

        `earlier_j` is the part of the forecast that earlier attempts used.
        """
        besides_kwh = self._kwh(self._own.closed_j - earlier_j)  # what else the run has done
        training_kwh = forecast["energy_kwh" if has_settled else "low_kwh"]
        if self.may_warn and not self._main.stopped_by and besides_kwh + training_kwh > self.limit_kwh:
            self.may_warn = False
            warn(
                f"The budget of {self.limit_kwh:g} kWh will stop the training before its planned end. {forecast} "
                "Raise budget_kwh, or plan fewer steps."
            )

    def _kwh(self, energy_j: float) -> float:
        return in_kwh(energy_j, self._main.options.tariff)

    def _say_stopped(self, step: int, used_j: float, kept_j: float) -> None:
        ledger = self._session.ledgers.of_run(self._run)
        if ledger and ledger.coordinator.rank:
            return
        is_simulated = any(each.device and each.device.info.source == "simulated" for each in self._main.targets or ())
        kept = f", and a validation may take {self._kwh(kept_j):.2g}" if kept_j else ""
        console.say(
            f"energy-tracking: the budget of {self.limit_kwh:g} kWh stops the training at step {step:,}. The run has "
            f"used {self._kwh(used_j):.4g} kWh{' on the simulated GPU' if is_simulated else ''}{kept}."
        )

    def _read(self, afresh: bool = False) -> None:
        with surviving("reading the run's total for its budget"):
            ledgers, now_s = self._session.ledgers, self._session.clock.now()
            if afresh:
                self._session.recorders.collect()
            own = ledgers.up_to_date(ledger) if (ledger := ledgers.of_run(self._run)) else []
            open_ids, totals = {each.id for each in own}, gpu_totals(own)
            if totals != self._own.totals:
                self._grown_s = now_s
            elif now_s > self._grown_s + BLIND_S and ledger and any(each.timeline.open for each in ledger.builders):
                warn_once(f"The sensor has shown no energy for {BLIND_S:.0f} s, so the budget may be passed unseen.")
            closed = [each for each in self._run.segments_since_reset if each.id not in open_ids]
            self._own = _Used(_total_j(closed), totals)


def _total_j(segments: Sequence[Segment]) -> float:
    return sum(map(gpu_total_j, grouped(headline(segments), gpu_of).values()))
