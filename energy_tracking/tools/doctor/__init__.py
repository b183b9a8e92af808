"""Examines one GPU's sensor: at rest, in an empty trial, and under a reference load."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

from energy_tracking import console
from energy_tracking.analysis.flags import flag
from energy_tracking.devices.selection import Target
from energy_tracking.errors import InputError
from energy_tracking.integrations.protocol import PROTOCOL_S
from energy_tracking.integrations.subject import Subject
from energy_tracking.options import Options
from energy_tracking.record.merge import merge
from energy_tracking.recorder.timeline import Counts
from energy_tracking.runs import session
from energy_tracking.runs.task import Task
from energy_tracking.tools.doctor.diagnosis import Diagnosis, Reading
from energy_tracking.tools.doctor.load import Load, reference_matmul
from energy_tracking.tools.doctor.rest import at_rest


@dataclass(frozen=True)
class Durations:
    """How long each part of an examination lasts."""

    rest_s: float = 15.0
    trial_s: float = 4.0
    settle_s: float = PROTOCOL_S
    idle_s: float = PROTOCOL_S


def examine(
    device: str | None = None,
    find_load: Callable[[Target], Load | None] = reference_matmul,
    durations: Durations = Durations(),
) -> Diagnosis:
    options = _options(device, durations)
    clock = session.current().clock
    target = session.current().gpus.select(options.devices)[0]
    if target.device is None or target.no_sensor:
        return Diagnosis(None, flags=flag("no_sensor", cause=target.no_sensor))
    console.say(f"energy-tracking: examining {target.device.info} for up to a minute. Leave it alone meanwhile.")
    sampler, repeats = session.current().gpus.sampler(target.device), 0
    if load := find_load(target):
        subject = Subject(load.run, None, lambda _: load.wait(), clock)
        subject.repeat(1)
        repeats = math.ceil(durations.trial_s / subject.calibrate())
        subject.repeat(math.ceil(repeats / 2))
    quiet_from_s = clock.now()
    clock.sleep(durations.rest_s)
    diagnosis = Diagnosis(target.device.info, at_rest(sampler.feed().drain()[0], quiet_from_s, after_load=bool(load)))

    def trial(name: str, calls: int, each: Callable[[], object], invocations: int = 1) -> Reading | None:
        current = session.current()
        task, run = Task(name, options, [replace(target, by_default=False)]), current.router.unlogged(quiet=True)
        for _ in range(calls):
            call = current.start_call(task, run)
            assert call is not None
            each()
            current.end_call(call, Counts(invocations))
        return diagnosis.note(name, merge(current.close(run)))

    diagnosis.empty = trial("empty", 1, lambda: clock.sleep(durations.trial_s))
    if load:
        diagnosis.singly = trial("singly", repeats, load.run)
        diagnosis.block = trial("block", 1, lambda: subject.repeat(repeats), repeats)
    return diagnosis


def _options(device: str | None, durations: Durations) -> Options:
    try:
        return Options.checked(
            devices=device, settle_s=durations.settle_s, idle_s=durations.idle_s, idle_w=None, trackers=[], run_id=None,
            scope=None, strict=False, samples=None, state=None,
        )  # fmt: skip
    except ValueError as error:
        raise InputError(str(error)) from error
