"""One Trainer call, as a chain of spans: each batch runs from the end of the one before it."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

from energy_tracking import session
from energy_tracking.measuring.batches import batch_size
from energy_tracking.measuring.calls import Call
from energy_tracking.measuring.task import Task
from energy_tracking.options import count_samples
from energy_tracking.record.merge import Record
from energy_tracking.record.segment import Checks


class Stage:
    def __init__(self, main: Task) -> None:
        assert main.run is not None
        self.main, self.run = main, main.run
        self.broken = False
        self._session = session.current()
        self._started = False
        self._loop: str | None = None
        self._outer_loop: str | None = None
        self._call: Call | None = None

    def start_loop(self, name: str) -> None:
        self.end_loop()
        if not self._started:
            # Not in setup: the checkpoint is not loaded yet, and the model's move to the GPU would spoil the idle.
            self._started = True
            self._session.enter_stage(self.run)
            self._session.prepare(self.main)
        side = replace(self.main, name=name, options=replace(self.main.options, state=None), checks=Checks())
        self._loop, self._call = name, self._session.begin(self.main if name == self.main.name else side)

    def end_batch(self, batch: Any, step: float = math.nan, epoch: float = math.nan) -> None:
        if self._call:
            options = self.main.options
            samples = batch_size(batch) if options.samples is None else count_samples(options, (batch,), {})
            self._call.lap((1, samples, step, epoch))

    def end_loop(self) -> None:
        """What has run since the last batch is part of no batch."""
        if self._call:
            self._call.cancel()
        self._loop = self._call = None

    def start_inner_loop(self, name: str) -> None:
        self._outer_loop = self._loop
        self.start_loop(name)

    def end_inner_loop(self) -> None:
        self.end_loop()
        if self._outer_loop:
            self.start_loop(self._outer_loop)

    def note_predictions(self, digest: str) -> None:
        self.main.checks = replace(self.main.checks, predictions=digest)

    def finish(self, failed: bool) -> Record | None:
        """None if no loop ran, as under the Tuner."""
        if not self._started:
            return None
        self.end_loop()
        self._session.enter_stage(None)
        self._session.finish(self.run, failed)
        return self.run.record
