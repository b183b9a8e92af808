"""`EnergyCallback`, for Hugging Face's `Trainer`, and `track_generate`, for its language models."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar

from typing_extensions import Unpack, override

from energy_tracking.analysis.plans import Plan
from energy_tracking.devices.selection import Target
from energy_tracking.errors import InputError, surviving, warn_and_continue
from energy_tracking.integrations import compiling, hugging_face_plan
from energy_tracking.integrations.batches import full_batch_size, length_of, samples_in
from energy_tracking.integrations.budget import check_budget, check_measurable, warn_of_disabled
from energy_tracking.integrations.forecasts import Basis, Forecast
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
from energy_tracking.packages import needed_by
from energy_tracking.record.findings.remedies import HUGGING_FACE
from energy_tracking.record.merge import Record
from energy_tracking.record.names import CHECKPOINT
from energy_tracking.record.resumes import Saved
from energy_tracking.record.segment import Checks
from energy_tracking.recorder.gpus import check_sensors
from energy_tracking.runs import session
from energy_tracking.runs.router import Caller
from energy_tracking.runs.run import Run
from energy_tracking.runs.task import Task

with needed_by(__name__):
    from accelerate.state import GradientState, PartialState  # type: ignore[import-untyped]
    from torch.utils.data import IterableDataset
    from transformers import TrainerCallback

    from energy_tracking.integrations.generation import hooks

__all__ = ["EnergyCallback", "track_generate"]

Model = TypeVar("Model")

STATE_KEY = "energy_tracking"  # among the callbacks' states, which a checkpoint's trainer_state.json holds


@lists_options
def track_generate(model: Model, *, wait: bool = True, **options: Unpack[Keywords]) -> Model:
    """Track each call of a model's `generate`, with the energy of a prompt token and of an output token.

    It takes a pipeline too, and returns what it was given. As with `track_energy`, the first call waits for the GPU's
    idle power unless `wait` is False, and `flush()` gives the record.

    - Padding is not counted, and nor is what follows a sequence's end token. A cache that you pass in is counted apart.
    - With beams, each prompt counts once, and the output tokens are those of the sequences that are returned. If a
      criterion of your own ends one, and it is padded with the end token, that token counts too.
    - An encoder's input is the prompt. Speech or images are no prompt tokens.
    - An assistant model, prompt lookup or `custom_generate` leaves only the figure that includes prefill.
    - A copy of the model is not tracked. Nor is `generate_batch`, or a model's own replacement for `generate`.
    """
    checked = Options.checked(**options)
    if checked.samples is not None or checked.unit not in (None, "token"):
        raise ValueError("track_generate counts the tokens itself. Leave out samples and unit.")
    if not (parts := hooks.generating_parts(model)):
        raise TypeError(
            f"A {type(model).__name__} has no `generate` of transformers. Give a model that writes text, such as one "
            "from AutoModelForCausalLM, or a pipeline that has one."
        )
    hooks.track_models(parts, replace(checked, idle=replace(checked.idle, waits=check_switch("wait", wait))))
    return model


class EnergyCallback(TrainerCallback):
    """Tracks the GPU energy of each optimiser step and evaluation batch, per token where the Trainer counts tokens.

    Its options, `record` and `last` are those of Lightning's callback. This Trainer tells a callback less, though:

    - It shows no batch, so a `samples` function is given the `TrainerState`. Examples are not counted under a batch
      sampler of your own, nor for an iterable dataset that runs out on several workers or ranks.
    - It announces only the evaluations and saves that its strategies schedule. The first batch of any other evaluation,
      and a save under "best", are in the total and in no task. `evaluate()` outside `train()` is the task `predict`.
    - It does not say when the backward pass begins. Under `torch.compile`, `train.forward` holds both passes.
    - It reports no error. After one, the figures are logged at exit, or at the next `train()`.
    """

    @lists_options
    def __init__(
        self,
        *,
        log_every_n_steps: int | None = None,
        breakdown: bool = False,
        power_limit: float | str | None = None,
        max_slowdown: float = 0.05,
        budget_kwh: float | None = None,
        **options: Unpack[Keywords],
    ) -> None:
        self._options, self._wish = Options.checked(**options), PowerLimitOptions.checked(power_limit, max_slowdown)
        self._breakdown = check_switch("breakdown", breakdown)
        self._forward_hook: Any = None
        self._every_n_steps = None if log_every_n_steps is None else check_count("log_every_n_steps", log_every_n_steps)
        self._stage: Stage | None = None
        self._last_run: Run | None = None
        self._evaluating = False
        self._tokens_seen = self._substeps = self._evaluated = self._batch_size = 0
        self._budget_kwh = check_budget(budget_kwh)
        self._planner: hugging_face_plan.Planner | None = None
        self._basis = Basis()  # which the last training left
        self._record: Record | None = None
        self.last: Record | None = None

    def __getstate__(self) -> dict[str, Any]:
        plain: dict[str, Any] = {"_options": to_keywords(self._options), "_basis": self._basis.to_text()}
        plain |= {"record": self._record and dict(self._record), "last": self.last and dict(self.last)}
        live = ("_stage", "_last_run", "_forward_hook", "_planner", "_record")  # no threads or locks
        return vars(self) | plain | {"_wish": tuple(self._wish)} | dict.fromkeys(live)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _wish=PowerLimitOptions(*state["_wish"]))
        self._options, record = from_keywords(state["_options"]), vars(self).pop("record")
        self._record, self.last = record and Record(record), Record(state["last"]) if state["last"] else None
        self._basis = Basis.from_text(state["_basis"])

    @property
    def record(self) -> Record | None:
        """Of the latest Trainer call's run, so far. Only on rank 0 is it the job's."""
        return (self._stage and self._stage.record_so_far()) or self._record

    @record.setter
    def record(self, record: Record | None) -> None:
        self._record = record

    def forecast(self, *, epochs: float | None = None, steps: int | None = None) -> Forecast:
        """Forecast the energy and time of the whole training, from any hook or after a trial.

        `epochs` or `steps` takes the place of the Trainer's own limits. The result is like that of Lightning's
        callback.
        """
        return ((self._stage and self._stage.basis) or self._basis).forecast(epochs, steps)

    @override
    def on_init_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        # Every later hook comes inside the Trainer's own clock, where a wait would lower its samples per second.
        self._see_idle(args)

    def _see_idle(self, args: Any) -> None:
        """Wait for the GPU's idle power now, unless it has been seen."""
        with surviving("setting up", strict=self._options.strict):
            if not is_disabled():
                session.current().see_idle(self._targets(args), self._options)

    @override
    def on_train_begin(self, args: Any, state: Any, control: Any, model: Any = None, **given: Any) -> None:
        is_retry = args.auto_find_batch_size and state.train_batch_size < self._batch_size
        self._tokens_seen, self._substeps, self._batch_size = state.num_input_tokens_seen, 0, state.train_batch_size
        if is_retry and self._stage:  # the same call goes on with smaller batches, having run out of memory
            self._evaluated, self._planner = 0, hugging_face_plan.Planner(args, state, given.get("train_dataloader"))
            self._stage.train_anew()
            return
        self._finish(failed=True)  # a call that ended with an error, of which the Trainer tells no callback
        self._begin("train", args, state, model, self._budget_kwh)
        self._follow_training(args, state, given.get("train_dataloader"))
        if self._breakdown and self._stage:  # the Trainer tells nobody when the backward pass begins
            self._forward_hook = model.register_forward_hook(_AfterForward(self._enter_phase))

    @override
    @guarded
    def on_epoch_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._start_loop(evaluating=False)

    @override
    def on_substep_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._substeps += 1
        self._enter_phase("forward")

    @override
    def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._enter_phase("forward")

    @override
    def on_pre_optimizer_step(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._enter_phase("optimizer")

    @override
    def on_step_end(self, args: Any, state: Any, control: Any, train_dataloader: Any = None, **_: Any) -> None:
        self._end_step(args, state, train_dataloader)
        if stage := self._stage:
            stage.steer()
            if stage.budget:
                stage.budget.count_step()
                if stage.budget.is_look_due:
                    self._stop_if_spent(args, state, control)
            if control.should_evaluate or control.should_save:
                self._start_chores(args, state, control)

    def _stop_if_spent(self, args: Any, state: Any, control: Any) -> None:
        """Check the budget even in a stage that is broken, as the other ranks may wait for this one."""
        if not (self._stage and self._stage.budget) or state.global_step >= state.max_steps:
            return
        if self._stage.budget.is_spent(state.global_step, control.should_evaluate or args.eval_strategy == "epoch"):
            control.should_training_stop = True
            control.should_save |= args.save_strategy == "steps"  # as the Trainer does at its planned end

    @guarded
    def _follow_training(self, args: Any, state: Any, loader: Any) -> None:
        assert self._stage is not None
        self._planner = hugging_face_plan.Planner(args, state, loader)
        self._stage.follow(self._plan, self._budget_kwh)
        try:
            if state.is_world_process_zero and (text := state.stateful_callbacks.get(_state_key(self._stage))):
                self._stage.resume(Saved.from_text(text, "The checkpoint's energy record"))
        except InputError as error:
            warn_and_continue(error, "resuming its sums from a checkpoint", strict=self._options.strict)

    def _plan(self) -> Plan:
        assert self._planner is not None
        return self._planner.plan()

    @guarded
    def _start_chores(self, args: Any, state: Any, control: Any, has_evaluated: bool = False) -> None:
        """Start the loop that the Trainer goes to next. Before a checkpoint, put the run's sums where that has them."""
        assert self._stage is not None
        self._start_loop(control.should_evaluate, control.should_save)
        may_save = control.should_save or (has_evaluated and args.save_strategy == "best")
        if may_save and not control.should_evaluate and self._stage.training_id:
            saved = self._stage.sums_so_far(f"step {state.global_step}")
            state.stateful_callbacks[_state_key(self._stage)] = saved.brief().to_text()

    @guarded
    def _enter_phase(self, phase: str) -> None:
        assert self._stage is not None
        self._stage.enter_phase(phase)

    @guarded
    def _end_step(self, args: Any, state: Any, train_dataloader: Any) -> None:
        assert self._stage is not None
        if not _counts_tokens(args):
            size = _samples_in_step(train_dataloader, state.epoch, self._substeps + 1)
        else:
            size = (state.num_input_tokens_seen - self._tokens_seen) / args.world_size  # which is of all ranks
        self._tokens_seen, self._substeps = state.num_input_tokens_seen, 0
        self._stage.end_batch(state, size, state.global_step, math.ceil(state.epoch) - 1)

    @override
    def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._planner:
            self._planner.end_epoch(is_cut_short=control.should_training_stop or control.should_epoch_stop)
        self._start_chores(args, state, control)

    @override
    @guarded
    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        assert self._stage is not None
        if self._stage.in_loop == CHECKPOINT:  # or else nothing announced it, and it is in no task
            self._stage.end_whole_loop()
        self._start_loop(evaluating=False)

    @override
    def on_prediction_step(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        self._evaluated += 1
        if self._stage is None and self._evaluated == 1 and length_of(given.get("eval_dataloader")) != 1:
            self._begin("predict", args, state, given.get("model"))
        self._end_evaluation_batch(state, given.get("eval_dataloader"))

    @override
    def on_evaluate(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._end_evaluation()
        if self._stage:  # in a training
            self._stop_if_spent(args, state, control)
            self._start_chores(args, state, control, has_evaluated=True)

    @override
    def on_predict(self, args: Any, state: Any, control: Any, metrics: Any, **_: Any) -> None:
        self._end_evaluation()

    @override
    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._finish(failed=False)

    @guarded
    def _end_evaluation_batch(self, state: Any, loader: Any) -> None:
        assert self._stage is not None
        if self._evaluating:
            self._stage.end_batch(state, _samples(loader, self._evaluated - 1))
        else:  # nothing announced this evaluation, so its first batch has gone by
            self._start_loop(evaluating=True)

    def _end_evaluation(self) -> None:
        self._evaluated = 0
        if self._stage and self._stage.main.name == "predict":
            self._finish(failed=False)
        else:
            self._start_loop(evaluating=False)

    @guarded
    def _start_loop(self, evaluating: bool, saving: bool = False) -> None:
        assert self._stage is not None
        main, self._evaluating = self._stage.main.name, evaluating
        self._stage.start_loop(
            main if main != "train" else "validation" if evaluating else CHECKPOINT if saving else main
        )

    def _begin(self, name: str, args: Any, state: Any, model: Any, budget_kwh: float | None = None) -> None:
        if is_disabled():
            warn_of_disabled(budget_kwh)
            return
        with surviving("setting up", strict=self._options.strict or budget_kwh is not None):
            options = replace(self._options, state=model if self._options.state is None else self._options.state)
            check_measurable(budget_kwh, targets := self._targets(args))
            check_sensors(targets, options.strict)
            # The Trainer's MLflow callback ends its run with the training, and what follows still belongs there.
            caller = Caller(rank=args.process_index, previous=self._last_run)
            self._last_run = session.current().router.route(options, caller)
            task = Task(
                name,
                options,
                targets=targets,
                checks=Checks(state_must_repeat=name != "train"),
                every_n_steps=self._every_n_steps or int(state.logging_steps) or 1,
                precision="bf16-mixed" if args.bf16 else "16-mixed" if args.fp16 else None,
                ranks=args.world_size,
                tracked_by=HUGGING_FACE,
                may_wait=self._options.idle.settle_s is not None or self._options.idle.idle_s is not None,
            )
            self._stage = Stage(
                task,
                self._last_run,
                self._breakdown,
                self._wish,
                counts_tokens=name == "train" and _counts_tokens(args),
            )
            self._stage.join_or_lead(state)
            self._evaluating = False

    def _finish(self, failed: bool) -> None:
        stage, self._stage, self._evaluated = self._stage, None, 0
        if self._forward_hook:
            self._forward_hook = self._forward_hook.remove()
        with surviving("finishing the stage", strict=self._options.strict and not failed):
            if stage and (record := stage.finish(failed)):
                self._record, self.last, self._basis = record, stage.record, stage.basis or self._basis
                stage.run.enforce_strict()

    def _targets(self, args: Any) -> list[Target]:
        if self._options.devices is None and args.device.type != "cuda":
            return [Target(no_sensor=f"the Trainer runs on {args.device.type}, not on a GPU that can be measured")]
        used = tuple(range(args.n_gpu)) if args.n_gpu > 1 else (args.device.index or 0,)
        return session.current().gpus.select(self._options.devices, home=used)


class _AfterForward:
    """A hook on the model that marks the end of its forward pass."""

    def __init__(self, enter_phase: Callable[[str], None] | None = None) -> None:
        self._enter_phase = enter_phase

    def __call__(self, module: Any, *_: object) -> None:
        if not compiling.is_tracing() and self._enter_phase and module.training:
            self._enter_phase("backward")

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), ()  # a copy of the model takes no callback with it


def _state_key(stage: Stage) -> str:
    return f"{STATE_KEY}_{stage.place}" if stage.place else STATE_KEY


def _counts_tokens(args: Any) -> bool:
    return args.include_num_input_tokens_seen not in (False, "no")


def _samples_in_step(loader: Any, epoch: float, batches: int) -> float:
    """Count this rank's examples in a step of that many batches, which has brought training to that `epoch`."""
    end = round((epoch - math.ceil(epoch) + 1) * (length_of(loader) or 0))
    return math.fsum(_samples(loader, index, is_latest=index == end - 1) for index in range(end - batches, end))


def _samples(loader: Any, index: int, is_latest: bool = True) -> float:
    """Count this rank's examples in one batch, which the Trainer shows to no callback. NaN if that is not known."""
    samples = samples_in(None, loader, index)
    if not (math.isnan(samples) and isinstance(getattr(loader, "dataset", None), IterableDataset)):
        return samples
    # A stream fills every batch until it runs out, which Accelerate sees one batch ahead.
    progress = GradientState()
    if not (is_latest and progress.end_of_dataloader):
        return full_batch_size(loader) or math.nan
    is_only_short_one = loader.num_workers <= 1 and PartialState().num_processes == 1  # each worker ends on its own
    return progress.remainder if is_only_short_one and progress.remainder > 0 else math.nan
