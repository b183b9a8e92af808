"""`EnergyCallback`, for Trainers of both `lightning.pytorch` and `pytorch_lightning`."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

from typing_extensions import Unpack, override

from energy_tracking.devices.selection import Target
from energy_tracking.errors import surviving, warn_and_continue
from energy_tracking.export.trainer_loggers import TrainerExporter
from energy_tracking.integrations import lightning_plan
from energy_tracking.integrations.budget import check_budget, check_measurable, warn_of_disabled
from energy_tracking.integrations.callback_runs import CallbackRuns
from energy_tracking.integrations.forecasts import Forecast
from energy_tracking.integrations.lightning_batches import BatchCounter
from energy_tracking.integrations.lightning_namespaces import NAMESPACES, Callback
from energy_tracking.integrations.pickling import from_keywords, to_keywords
from energy_tracking.integrations.stage import Stage, guarded
from energy_tracking.options import (
    Keywords,
    Options,
    PowerLimitOptions,
    check_count,
    check_switch,
    is_disabled,
    lists_options,
)
from energy_tracking.record.findings.remedies import LIGHTNING
from energy_tracking.record.merge import Record
from energy_tracking.record.provenance.hashing import hash_value
from energy_tracking.record.resumes import Saved
from energy_tracking.record.segment import Checks
from energy_tracking.recorder.gpus import check_sensors
from energy_tracking.runs import session
from energy_tracking.runs.task import Task

MAIN_TASKS = {"fit": "train", "validate": "validation", "test": "test", "predict": "predict"}
MLFLOW_LOGGERS = tuple(namespace.loggers.MLFlowLogger for namespace in NAMESPACES)
TUNING = "tuning"
CHECKPOINT_KEY = "energy_tracking"
FINDERS = tuple(
    getattr(namespace.callbacks, name) for namespace in NAMESPACES for name in ("LearningRateFinder", "BatchSizeFinder")
)


class EnergyCallback(Callback):
    """Tracks the GPU energy of each batch of fit, validate, test and predict, and logs it to MLflow.

    During and after each Trainer call, `record` holds the run's figures. `last` has those of the last call alone. A
    checkpoint that is saved in the middle of a step stays part of that step. A search by the Tuner is the task
    `tuning`. The shared options are in docs/reference.md.

    Args:
        log_every_n_steps: The fewest steps in a point of a chart. By default, the Trainer's own.
        hash_predictions: Hash what `Trainer.predict` returns.
        breakdown: Split the training step into data, forward, backward and optimizer.
        progress_bar: Show the energy per step in the progress bar.
        power_limit: Watts, or "auto" to search for the best limit.
        max_slowdown: The share by which a searched limit may slow the work.
        budget_kwh: Stop training when the run has used this much.
    """

    @lists_options
    def __init__(
        self,
        *,
        log_every_n_steps: int | None = None,
        hash_predictions: bool = True,
        breakdown: bool = False,
        progress_bar: bool = False,
        power_limit: float | str | None = None,
        max_slowdown: float = 0.05,
        budget_kwh: float | None = None,
        **options: Unpack[Keywords],
    ) -> None:
        self._options, self._wish = Options.checked(**options), PowerLimitOptions.checked(power_limit, max_slowdown)
        self._every_n_steps = None if log_every_n_steps is None else check_count("log_every_n_steps", log_every_n_steps)
        self._hash_predictions = check_switch("hash_predictions", hash_predictions)
        self._breakdown = check_switch("breakdown", breakdown)
        self._progress_bar = check_switch("progress_bar", progress_bar)
        self._budget_kwh = check_budget(budget_kwh)
        self._planner: lightning_plan.Planner | None = None
        self._runs = CallbackRuns()
        self._exporter: TrainerExporter | None = None
        self._stage: Stage | None = None
        self._counters: dict[str, BatchCounter] = {}  # of the passes under way, by the name of the module's step

    def __getstate__(self) -> dict[str, Any]:
        # ddp_spawn pickles the callback. Threads and locks stay behind.
        plain = {"_options": to_keywords(self._options), "_runs": self._runs.state(), "_wish": tuple(self._wish)}
        return vars(self) | plain | {"_stage": None, "_exporter": None, "_counters": {}, "_planner": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _wish=PowerLimitOptions(*state["_wish"]))
        self._options, self._runs, self._exporter = from_keywords(state["_options"]), CallbackRuns(state["_runs"]), None

    @property
    def record(self) -> Record | None:
        """Of the latest Trainer call's run, so far. It is the job's on rank 0, and in a script that spawned that."""
        return (self._stage and self._stage.record_so_far()) or self._runs.record

    @record.setter
    def record(self, record: Record | None) -> None:
        self._runs.record = record

    @property
    def last(self) -> Record | None:
        """Of the last Trainer call alone."""
        return self._runs.last

    def forecast(self, *, epochs: float | None = None, steps: int | None = None) -> Forecast:
        """Forecast the energy and time of the whole training, from any hook or after a trial.

        `epochs` or `steps` takes the place of the Trainer's own limits. The result has `energy_kwh`, its 95% range
        `low_kwh` and `high_kwh`, `used_kwh`, `seconds`, `cost`, `co2_g`, `source` and `spoiled_by`. `guessed` lists
        "validation" or "checkpoint" until one has run.

        The figures are None, and `reason` says why, before 10 steps and 5 s, during the first search for a power limit,
        on ranks other than 0, and for `epochs` of a loader whose length is not yet known.
        """
        return ((self._stage and self._stage.basis) or self._runs.basis).forecast(epochs, steps)

    @override
    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        budget_kwh = self._budget_kwh if stage == "fit" else None
        if is_disabled():
            warn_of_disabled(budget_kwh)
            return
        with surviving("setting up", strict=self._options.strict or budget_kwh is not None):
            task = self._main_task(trainer, pl_module, MAIN_TASKS[stage], budget_kwh)
            logger = next((logger for logger in trainer.loggers if isinstance(logger, MLFLOW_LOGGERS)), None)
            run = self._runs.route(session.current().router, trainer, logger, task.options)
            self._stage = Stage(task, run, self._breakdown, self._wish)
            self._stage.join_or_lead(trainer)
            if stage == "fit":
                self._planner = lightning_plan.Planner(trainer)
                self._stage.follow(self._planner.plan, budget_kwh)
            if trainer.is_global_zero and not self._stage.is_passive:
                targets, logs = self._stage.main.targets or (), self._options.logs
                self._exporter = TrainerExporter(trainer, targets, loggers=logs, progress_bar=self._progress_bar)
                self._stage.run.destination.add(self._exporter)

    @override
    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        # Not state_dict, with which a Trainer would refuse two of these, and warn if a resume had none.
        try:
            if (stage := self._stage) and not stage.started and _is_tuning(trainer):
                stage.start_loop(TUNING)  # the Tuner saves, runs with no callbacks, and loads
                return
            saved = stage.saved(f"step {trainer.global_step}") if stage and stage.training_id else self._runs.saved()
            if saved and trainer.is_global_zero:
                checkpoint[self._checkpoint_key(trainer)] = saved.brief().to_text()
        except Exception as error:
            warn_and_continue(error, "saving its sums in a checkpoint", strict=self._options.strict)

    @override
    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        if (stage := self._stage) is None:
            return
        with surviving("resuming its sums from a checkpoint", strict=self._options.strict):
            if stage.in_loop == TUNING:
                stage.end_whole_loop()
            elif (
                stage.main.name == "train"
                and trainer.is_global_zero
                and (key := self._checkpoint_key(trainer)) in checkpoint
            ):
                stage.resume(Saved.from_text(checkpoint[key], "The checkpoint's energy record"))

    @override
    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        self._start_training()
        self._stop_if_spent(trainer)  # as earlier attempts may have left nothing

    @override
    @guarded
    def on_train_epoch_start(self, trainer: Any, pl_module: Any) -> None:
        self._counters.pop("training_step", None)
        self._live.start_loop("train")

    @override
    @guarded
    def on_train_batch_start(self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int) -> None:
        if "training_step" not in self._counters:
            counter = self._counters["training_step"] = BatchCounter(trainer.train_dataloader, pl_module.training_step)
            if trainer.ckpt_path:
                counter.resume_at(batch_idx)
            if self._planner:
                self._planner.start_epoch(batch_idx)
        self._live.start_batch()

    @override
    @guarded
    def on_before_backward(self, trainer: Any, pl_module: Any, loss: Any) -> None:
        self._live.enter_phase("backward")

    @override
    @guarded
    def on_after_backward(self, trainer: Any, pl_module: Any) -> None:
        self._live.enter_phase("optimizer")

    @override
    def on_train_batch_end(self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        self._end_training_batch(trainer, batch, batch_idx)
        if stage := self._stage:
            stage.steer()
            if stage.budget and not lightning_plan.is_mid_update(trainer, batch_idx):
                stage.budget.count_step()
                if stage.budget.is_look_due:
                    self._stop_if_spent(trainer)

    @override
    @guarded
    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        self._live.end_loop()
        if self._planner:
            self._planner.end_epoch()

    @override
    @guarded
    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        self._live.end_loop()

    @override
    @guarded
    def on_validation_start(self, trainer: Any, pl_module: Any) -> None:
        self._counters["validation_step"] = BatchCounter(_validation_loaders(trainer), pl_module.validation_step)
        self._live.start_inner_loop("sanity_check" if trainer.sanity_checking else "validation")

    @override
    @guarded
    def on_validation_batch_end(
        self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int, dataloader_idx: int | None = None
    ) -> None:
        by_epoch = self._live.main.name == "train" and not trainer.sanity_checking
        samples = self._counters["validation_step"].count(batch, batch_idx, dataloader_idx)
        self._live.end_batch(batch, samples, epoch=trainer.current_epoch if by_epoch else math.nan)

    @override
    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        self._end_validation()
        if not trainer.sanity_checking:
            self._stop_if_spent(trainer)  # here, it stops with no further validation

    @override
    @guarded
    def on_test_start(self, trainer: Any, pl_module: Any) -> None:
        self._counters["test_step"] = BatchCounter(trainer.test_dataloaders, pl_module.test_step)
        self._live.start_loop("test")

    @override
    @guarded
    def on_test_batch_end(
        self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int, dataloader_idx: int | None = None
    ) -> None:
        self._live.end_batch(batch, self._counters["test_step"].count(batch, batch_idx, dataloader_idx))

    @override
    @guarded
    def on_predict_start(self, trainer: Any, pl_module: Any) -> None:
        self._counters["predict_step"] = BatchCounter(trainer.predict_dataloaders, pl_module.predict_step)
        self._live.start_loop("predict")

    @override
    @guarded
    def on_predict_batch_end(
        self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int, dataloader_idx: int | None = None
    ) -> None:
        self._live.end_batch(batch, self._counters["predict_step"].count(batch, batch_idx, dataloader_idx))

    @override
    @guarded
    def on_predict_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        self._live.end_loop()
        if self._hash_predictions and trainer.predict_loop.return_predictions:
            self._live.note_predictions(hash_value(trainer.predict_loop.predictions))

    @override
    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._finish(trainer, failed=False)

    @override
    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._finish(trainer, failed=True)  # the only hook that follows an error, Ctrl-C or SIGTERM

    @property
    def _live(self) -> Stage:
        assert self._stage is not None
        return self._stage

    @guarded
    def _start_training(self) -> None:
        self._live.start_loop("train")  # a resume in mid-epoch has no on_train_epoch_start

    @guarded
    def _end_validation(self) -> None:
        self._live.end_inner_loop()

    def _stop_if_spent(self, trainer: Any) -> None:
        """Check the budget even in a stage that is broken, as the other ranks may wait for this one."""
        if not (self._stage and self._stage.budget) or lightning_plan.is_ending(trainer):
            return
        validates, batches = lightning_plan.validates_on_stopping(trainer), lightning_plan.validation_batches(trainer)
        if self._stage.budget.is_spent(trainer.global_step, validates, batches):
            lightning_plan.stop(trainer)

    @guarded
    def _end_training_batch(self, trainer: Any, batch: Any, index: int) -> None:
        samples = self._counters["training_step"].count(batch, index)
        self._live.end_batch(batch, samples, trainer.global_step, trainer.current_epoch)
        if self._exporter:
            self._exporter.hand_over_points()

    def _finish(self, trainer: Any, failed: bool) -> None:
        stage, self._stage, self._counters, self._planner = self._stage, None, {}, None
        if stage is None:
            return
        with surviving("finishing the stage", strict=self._options.strict and not failed):
            record, exporter, self._exporter = stage.finish(failed), self._exporter, None
            if exporter:
                stage.run.destination.remove(exporter)
                exporter.hand_over_all()
            if record:
                self._runs.note(trainer, stage, record)
                stage.run.enforce_strict()

    def _main_task(self, trainer: Any, module: Any, name: str, budget_kwh: float | None) -> Task:
        options = replace(self._options, state=module if self._options.state is None else self._options.state)
        if trainer.fast_dev_run:  # a smoke test, which should not wait
            options = replace(options, idle=replace(options.idle, idle_s=0))
        targets = self._targets(trainer)
        check_measurable(budget_kwh, targets)
        check_sensors(targets, options.strict)
        return Task(
            name,
            options,
            targets=targets,
            checks=Checks(state_must_repeat=name != "train"),
            every_n_steps=self._every_n_steps or trainer.log_every_n_steps or 1,
            precision=str(trainer.precision),
            ranks=trainer.world_size,
            tracked_by=LIGHTNING,
        )

    def _targets(self, trainer: Any) -> list[Target]:
        root = trainer.strategy.root_device
        if self._options.devices is None and root.type != "cuda":
            return [Target(no_sensor=f"the Trainer runs on {root.type}, not on an NVIDIA GPU")]
        return session.current().gpus.select(self._options.devices, home=(root.index or 0,))

    def _checkpoint_key(self, trainer: Any) -> str:
        place = [each for each in trainer.callbacks if isinstance(each, EnergyCallback)].index(self)
        return f"{CHECKPOINT_KEY}_{place}" if place else CHECKPOINT_KEY


def _validation_loaders(trainer: Any) -> Any:
    if trainer.state.fn == "fit":
        return trainer.val_dataloaders
    # After a fit, `val_dataloaders` goes on giving that fit's, whatever `validate` was handed.
    return getattr(getattr(trainer.validate_loop, "_combined_loader", None), "iterables", None)


def _is_tuning(trainer: Any) -> bool:
    return any(isinstance(callback, FINDERS) for callback in trainer.callbacks)
