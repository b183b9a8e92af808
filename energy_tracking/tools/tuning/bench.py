"""`tune`: which of several ways to do the same work, and at which power limit, uses least energy."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from typing_extensions import Unpack

from energy_tracking import console
from energy_tracking.analysis.search import Cost, Limits, Search, Setting
from energy_tracking.devices import cuda
from energy_tracking.devices.base import DeviceError
from energy_tracking.devices.limits import Limiter
from energy_tracking.errors import MeasurementError, no_figure, surviving
from energy_tracking.integrations.limiting import limiter_for, warn_of_refusal
from energy_tracking.integrations.subject import Subject
from energy_tracking.integrations.trials import ATTEMPTS, LEAD_IN_S, TRIAL_S, Trial
from energy_tracking.options import (
    Options,
    SharedKeywords,
    check_amount,
    check_function,
    check_slowdown,
    is_auto,
    lists_options,
    watts,
)
from energy_tracking.record.names import stored_name
from energy_tracking.record.tuning import TUNE, spoiling_a_search
from energy_tracking.recorder.gpus import check_sensors
from energy_tracking.recorder.timeline import Counts
from energy_tracking.runs import session
from energy_tracking.runs.router import Caller
from energy_tracking.runs.task import Task
from energy_tracking.tools.tuning.result import Tuning, log_candidates


@lists_options
def tune(
    candidates: Mapping[Any, Any],
    *,
    samples: Mapping[Any, float] | None = None,
    power_limits: Iterable[float] | str | None = None,
    max_slowdown: float | None = None,
    synchronize: Callable[[Any], object] | None = None,
    **options: Unpack[SharedKeywords],
) -> Tuning:
    """Find the candidate, and the power limit, with the least energy per sample, and measure its saving afresh.

    `candidates` maps names to tasks that can be repeated, as for `measure`. The first is the baseline, and is kept
    unless a saving is proved. `samples` gives each one's samples in a call. `power_limits` is a list of watts or
    "auto", and `max_slowdown` a share such as 0.05. With no sensor it raises MeasurementError. A coroutine is run on an
    event loop of its own, so from a running loop use `await asyncio.to_thread(tune, ...)`.

    The result's `best` has a `name`, which is your own key, and a `power_limit_w`. `verdict` is "lower" or
    "cannot_tell". `saving_pct`, `margin_pct` and `slowdown_pct` are per sample, and 0 where nothing was proved.
    `candidates` lists every setting, also one that failed. `no_limit` says why no limit could be tried, if none could.
    """
    if not (isinstance(candidates, Mapping) and candidates):
        raise ValueError(f"candidates={candidates!r} is not valid. Give a dict of names and tasks, the baseline first.")
    if samples is not None and not (isinstance(samples, Mapping) and all(samples.get(name) for name in candidates)):
        raise ValueError(f"samples={samples!r} is not valid. Give a number above 0 for each of {list(candidates)}.")
    keys = {str(key): key for key in candidates}
    if len(keys) < len(candidates):
        raise ValueError(f"Two of the candidates {list(candidates)} print alike. Give each a name of its own.")
    is_listed = power_limits is not None and not is_auto(power_limits)
    listed: Any = power_limits.split(",") if isinstance(power_limits, str) else power_limits
    limits_w = (
        [watts("power_limits", each) for each in (listed if isinstance(listed, Iterable) else [listed])]
        if is_listed
        else []
    )
    slowdown = None if max_slowdown is None else check_slowdown(max_slowdown)
    bench = _Bench(Options.checked(**options), check_function("synchronize", synchronize))
    for name, task in candidates.items():
        bench.add(str(name), task, check_amount("samples", samples[name]) if samples else 1)

    try:
        bench.open(limits_w if power_limits is not None else None)
        limiter, limits = bench.limiter, Limits()
        if limiter and is_auto(power_limits):
            limits = Limits(range_w=(limiter.lowest_w, limiter.found_w))
        elif limiter:
            limits = Limits([limit_w for limit_w in dict.fromkeys(limits_w) if limit_w != limiter.found_w])
        while (search := bench.search(limits, slowdown)) is None:
            pass
    except BaseException:
        bench.close(failed=True)
        raise
    result = bench.conclude(search)
    for row in (result["best"], *result["candidates"]):
        row["name"] = keys[row["name"]]
    return result


def _printable(row: Mapping[str, Any]) -> dict[str, Any]:
    """Copy a candidate's row, with its name as a record holds a task's."""
    return {**row, "name": console.printable(row["name"])}


class _Bench:
    """Runs the trials."""

    def __init__(self, options: Options, synchronize: Callable[[Any], object] | None) -> None:
        self.limiter: Limiter | None = None
        self._options, self._synchronize, self._session = options, synchronize, session.current()
        self._subjects: dict[str, tuple[Subject, float]] = {}  # each with its samples
        self._call_s: dict[str, float] = {}
        self._tasks: dict[str, Task] = {}
        self._limit_w: float | None = None  # that the first device has as the search begins
        self._no_limit: str | None = None  # why none can be tried
        self._failed: dict[str, str] = {}
        self._run = self._session.router.unlogged(quiet=True)

    def add(self, name: str, task: Any, samples: float) -> None:
        self._subjects[name] = Subject(task, None, self._synchronize, self._session.clock), samples

    def open(self, limits_w: list[float] | None) -> None:
        current = self._session
        for name, (subject, _) in list(self._subjects.items()):
            with self._or_failed(name):
                subject.repeat(1)  # the warm-up, which also starts CUDA if the task uses it
                self._call_s[name] = subject.calibrate()
        self._check_any_left()
        targets = [replace(each, by_default=False) for each in current.gpus.select(self._options.devices)]
        check_sensors(targets, strict=True)
        if device := targets[0].device:
            self._limit_w = device.telemetry().get("power_limit_w", device.info.power_limit_w)
        self._run = current.router.route(self._options, Caller(rank=0))
        for name, (subject, _) in self._subjects.items():
            subject.targets, self._tasks[name] = targets, Task(stored_name(name), self._options, targets)
            current.prepare(self._tasks[name], self._run)
        try:
            self.limiter = None if limits_w is None else limiter_for(targets, limits_w)
        except DeviceError as error:
            warn_of_refusal(error)
            self._no_limit = f"No power limit was tried: {error}."

    def search(self, limits: Limits, max_slowdown: float | None) -> Search | None:
        """None if a candidate has failed, and the search must start again without it."""
        self._check_any_left()
        search = Search(list(self._subjects), limits, max_slowdown)
        rounds = search.rounds()
        settings = next(rounds)
        while costs := self._round(settings, may_raise=limits.range_w is None):
            try:
                settings = rounds.send(costs)
            except StopIteration:
                return search
        return None

    def close(self, failed: bool, table: object = None) -> None:
        if self.limiter:
            self.limiter.put_back()
        self._session.finish(self._run, failed, table)

    def conclude(self, search: Search) -> Tuning:
        if self.limiter:
            self.limiter.put_back()
        found, first = self._found(search), next(iter(self._tasks.values()))
        # The record holds it, and the run's metrics, report and description are made from that.
        first.tuning = found | {
            "by": TUNE,
            "best": _printable(found["best"]),
            "candidates": [_printable(row) for row in found["candidates"]],
        }
        self._session.close(self._run)
        record = self._run.record
        result = Tuning(found, source=record["source"], quality=record["quality"])
        if spoiled := spoiling_a_search(record["flags"]):
            self.close(failed=True)
            raise no_figure("tune", spoiled)
        with surviving("logging the candidates"):
            log_candidates(result, self._run)
        self.close(failed=False, table=result)
        return result

    def _found(self, search: Search) -> dict[str, Any]:
        """Give the search's result, with the candidates that failed."""
        found = search.result(self.limiter.found_w if self.limiter else self._limit_w)
        blank = dict.fromkeys(("power_limit_w", "mj_per_sample", "ms_per_sample"))
        found["candidates"] += [
            {"name": name, **blank, "status": "failed", "error": error} for name, error in self._failed.items()
        ]
        return found | {"no_limit": self._no_limit or found["no_limit"], "unit": self._options.unit or "sample"}

    def _round(self, settings: list[Setting], may_raise: bool) -> list[Cost] | None:
        """Give the cost of each setting, or None if a candidate has failed. A missed trial is repeated."""
        tried = ", ".join(f"{name} at {w:g} W" if w else name for name, w in dict.fromkeys(settings))
        console.say(f"energy-tracking: {len(settings) * (LEAD_IN_S + TRIAL_S):.0f} s on {tried}")
        costs: dict[int, Cost] = {}
        for _ in range(ATTEMPTS):
            trials = {}
            for at, setting in enumerate(settings):
                if at not in costs:
                    with self._or_failed(setting.name):
                        trials[at] = self._trial(setting, may_raise)
                if setting.name in self._failed:
                    return None
            costs |= {at: cost for at, trial in trials.items() if (cost := trial.cost())}
            if len(costs) == len(settings):
                return [costs[at] for at in range(len(settings))]
        raise MeasurementError(f"The sensor missed a trial {ATTEMPTS} times. Run `energy-tracking doctor`.")

    def _trial(self, setting: Setting, may_raise: bool) -> Trial:
        (subject, samples), trial = self._subjects[setting.name], Trial()
        if self.limiter:
            self.limiter.set(setting.power_limit_w, may_raise)
        for seconds, account in ((LEAD_IN_S, None), (TRIAL_S, trial.account)):
            repeats = math.ceil(seconds / self._call_s[setting.name])
            if (call := self._session.start_call(self._tasks[setting.name], self._run)) is None:
                raise MeasurementError("It cannot be timed inside a graph capture, or as a task name too many.")
            call.charge_to(account)
            try:
                self._call_s[setting.name] = subject.repeat(repeats) / repeats
            except BaseException:
                call.cancel()
                raise
            self._session.end_call(call, Counts(repeats, repeats * samples))
        trial.samples = repeats * samples
        return trial

    @contextlib.contextmanager
    def _or_failed(self, name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._failed[name] = f"{type(error).__name__}: {str(error).partition(chr(10))[0]}"
            del self._subjects[name]
            console.say(f"energy-tracking: {name} failed, and is left out ({self._failed[name]})")
        if name in self._failed and (torch_cuda := cuda.started()):
            torch_cuda.empty_cache()  # here, as the error's frames no longer hold its tensors

    def _check_any_left(self) -> None:
        if not self._subjects:
            causes = "; ".join(f"{name} with {error}" for name, error in self._failed.items())
            raise MeasurementError(f"Every candidate failed: {causes}.")
