"""`measure`: repeated trials of one task, each between two idles."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from typing_extensions import Unpack

from energy_tracking import console
from energy_tracking.analysis.data import EDGE_S
from energy_tracking.analysis.series import Point
from energy_tracking.devices import cuda
from energy_tracking.devices.selection import Target
from energy_tracking.errors import MeasurementError, RepeatError, no_figure, warn_once
from energy_tracking.integrations.subject import Subject
from energy_tracking.options import (
    KeywordsButStrict,
    Options,
    check_amount,
    check_count,
    check_function,
    check_text,
    count_samples,
    lists_options,
)
from energy_tracking.record.figures import task_figures
from energy_tracking.record.names import stored_name
from energy_tracking.record.result import Result, Trial, build_result
from energy_tracking.record.segment import Checks
from energy_tracking.record.text import call_text, number
from energy_tracking.recorder.gpus import check_sensors
from energy_tracking.recorder.timeline import Counts
from energy_tracking.runs import session
from energy_tracking.runs.router import one_off
from energy_tracking.runs.run import Run
from energy_tracking.runs.task import Task

DEFAULT_SCOPE = "The GPU's energy during the task's repeats. Warm-up, calibration and the host are left out."
TELEMETRY_TIMEOUT_S = 0.5
MAX_SECONDS = 300.0
PROTOCOL_S = 3.0  # for which the published protocol lets a GPU settle, and then measures it


@lists_options
def measure(
    task: Any,
    trials: int = 3,
    target_seconds: float = 5.0,
    *,
    name: str = "task",
    synchronize: Callable[[Any], object] | None = None,
    strict: bool = True,
    precision: float | None = None,
    max_seconds: float = MAX_SECONDS,
    **keywords: Unpack[KeywordsButStrict],
) -> Result:
    """Repeat `task` for `target_seconds` in each trial, and return its energy above paired idle.

    `task` is a callable, or has `run()` and `outputs() -> (predictions, metadata)`. If the predictions, the `state`, or
    metadata whose key contains "sha256" or "hash" differ after the trials, RepeatError is raised and carries the
    result. `settle_s` and `idle_s` are 3 by default, as the protocol asks. The shared options are in docs/reference.md.

    Two calls with one `name` in one MLflow run are pooled there, so give different tasks different names.

    The result has the protocol's keys. `summary` has the `mean`, `sample_sd` and `values` of each figure, and
    `summary["idle_adjusted_mj_per_task"]` also has its `margin`. Each of `trials` has its `invocations`, its figures,
    and its windows `idle_before`, `active` and `idle_after`. `stopped_by` says what ended the trials. `source`,
    `quality` and `flags` are as in a record.

    Args:
        trials: How many trials to run.
        target_seconds: How long the task is repeated in each trial.
        precision: Add trials until the margin is within this share of the figure.
        max_seconds: Add no trial that would end later than this.
    """
    options = Options.checked(strict=strict, **keywords)
    if check_amount("target_seconds", target_seconds) == 0:
        raise ValueError("target_seconds=0 is not valid. Give a number above 0.")
    goal = _Goal(
        check_count("trials", trials), _check_precision(precision, options), check_amount("max_seconds", max_seconds)
    )
    name = check_text("name", name) or "task"
    synchronize, current = check_function("synchronize", synchronize), session.current()
    subject = Subject(task, options.state if options.has_state else None, synchronize, current.clock)
    started_s = current.clock.now()

    run = current.router.route(options, one_off())  # first, as it takes seconds, in which a GPU would cool
    subject.repeat(1)  # the warm-up, which also starts CUDA if the task uses it
    subject.targets = targets = current.gpus.select(options.devices)
    check_sensors(targets, strict)
    before = after = subject.outputs()
    calibration_s = subject.calibrate()
    repeats = max(1, math.ceil(target_seconds / calibration_s))
    console.say(f"energy-tracking: {name!r} takes {number(1000 * calibration_s)} ms, so a trial is {repeats:,} repeats")

    # The state is hashed, and strictness enforced, once for all the trials and not by the session for each.
    settle_s, idle_s = (PROTOCOL_S if each is None else each for each in (options.idle.settle_s, options.idle.idle_s))
    idle = replace(options.idle, settle_s=settle_s, idle_s=idle_s, by_protocol=True)
    once = replace(options, idle=idle, state=None, strict=False, samples=count_samples(options, (), {}))
    tracked = Task(stored_name(name), once, targets, before.checks(None))

    def recheck() -> Checks:
        nonlocal after
        after = subject.outputs()
        current.clock.sleep(EDGE_S)  # the GPU work of fetching them must stay out of a further trial's first updates
        return before.checks(after)

    done: list[Trial] = []
    stopped_by = None
    try:
        current.close(run)  # what was tracked earlier in this run is no part of a trial
        while stopped_by is None:
            current.prepare(tracked, run, len(done))
            telemetry_before = _telemetry(current, targets)
            _run_trial(current, tracked, run, subject, repeats, target_seconds)
            telemetry_after = _telemetry(current, targets)
            tracked.recheck = recheck if len(done) + 1 >= goal.trials else None  # if this one may be the last
            segments = [segment for segment in current.close(run) if tracked.name in segment.tasks]
            done.append(Trial(segments, telemetry_before, telemetry_after))
            _show_trial(run, tracked.name, done, goal)
            stopped_by = goal.reached(tracked.name, done, current.clock.now() - started_s)
    except BaseException:
        current.finish(run, failed=True)
        raise

    result = build_result(
        tracked.name,
        done,
        None if targets[0].ordinal is None else cuda.pci_address(targets[0].ordinal),
        calibration_ms=1000 * calibration_s,
        repeats_per_trial=repeats,
        scope=options.scope or DEFAULT_SCOPE,
        stopped_by=stopped_by,
        **before.comparison(after),
    )
    changed = before.changes(after)
    current.finish(run, failed=bool(changed) and strict, table=result)
    _check(result, name, changed, strict)
    return result


@dataclass(frozen=True)
class _Goal:
    """When `measure` has made enough trials."""

    trials: int
    precision: float | None
    max_seconds: float

    def reached(self, task: str, done: Sequence[Trial], spent_s: float) -> str | None:
        """The option that ends the trials. None if there is to be another."""
        if len(done) < self.trials:
            return None
        figures = task_figures([segment for trial in done for segment in trial.segments], task)
        energy_mj, margin_mj = figures["idle_adjusted_mj_per_task"], figures["margin_mj_per_task"]
        if self.precision is None or energy_mj is None or margin_mj is None:
            return "trials"
        if margin_mj <= self.precision * abs(energy_mj):
            return "precision"
        with_another_s = spent_s * (len(done) + 1) / len(done)
        return "max_seconds" if with_another_s > self.max_seconds else None


def _check_precision(precision: float | None, options: Options) -> float | None:
    if precision is not None and not 0 < check_amount("precision", precision) < 1:
        raise ValueError(f"precision={precision!r} is not valid. Give a share of the figure, such as 0.01 for 1%.")
    if precision is not None and not options.idle.measures and options.idle.idle_w is None:
        raise ValueError("precision is about the idle-adjusted figure, which idle_s=0 leaves out. Drop one of the two.")
    return precision


def _run_trial(current: session.Session, task: Task, run: Run, subject: Subject, repeats: int, target_s: float) -> None:
    samples = count_samples(task.options, (), {})
    if (call := current.start_call(task, run)) is None:
        raise MeasurementError(f"{task.name!r} cannot be timed inside a graph capture, or as a task name too many.")
    invocations, elapsed_s = 0, 0.0
    try:
        while elapsed_s < target_s:  # more than once only if the task has sped up since its calibration
            elapsed_s += subject.repeat(repeats)
            invocations += repeats
            repeats = math.ceil((target_s - elapsed_s) * invocations / elapsed_s)
    except BaseException:
        call.cancel()
        raise
    current.end_call(call, Counts(invocations, samples * invocations))


def _telemetry(current: session.Session, targets: Sequence[Target]) -> Mapping[str, float | None]:
    device = targets[0].device
    return current.gpus.sampler(device).fresh_telemetry(TELEMETRY_TIMEOUT_S) if device else {}


def _show_trial(run: Run, task: str, done: Sequence[Trial], goal: _Goal) -> None:
    segments = done[-1].segments
    figures = task_figures(segments, task)
    if (energy_mj := figures["idle_adjusted_mj_per_task"]) is not None:
        run.log_points(task, [Point("idle_adjusted_mj_by_trial", len(done) - 1, energy_mj)])
    simulated = " (simulated)" if segments[0].source == "simulated" else ""
    figure = "done" if figures["unadjusted_mj_per_task"] is None else call_text(figures)
    out_of = f" of {goal.trials}" if goal.precision is None else ""
    console.say(f"energy-tracking: trial {len(done)}{out_of}: {figure}{simulated}")


def _check(result: Result, name: str, changed: Sequence[str], strict: bool) -> None:
    if changed:
        message = (
            f"Repeating {name!r} changed {' and '.join(changed)}, so the repeats did not all do the same work. Have "
            "each call reset its weights and seeds."
        )
        if strict:
            raise RepeatError(f"{message} The figures are in this error's .result.", result)
        warn_once(message)
    if strict and result["summary"]["unadjusted_mj_per_task"]["mean"] is None:
        raise no_figure(name, result["flags"])
