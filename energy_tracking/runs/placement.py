"""Which GPUs a call is measured on. One that names no device follows the job's memory, and its thread's device."""

from __future__ import annotations

import logging
import math
from collections.abc import Sequence

from energy_tracking.devices import cuda
from energy_tracking.devices.selection import Target
from energy_tracking.recorder.calls import own_calls
from energy_tracking.recorder.gpus import Gpus
from energy_tracking.recorder.recorders import Recorders
from energy_tracking.recorder.timeline import Timeline
from energy_tracking.runs.ledger import Ledger
from energy_tracking.runs.ledgers import Ledgers

log = logging.getLogger(__name__)


class Placement:
    """Places calls on GPUs as they begin, and moves those in flight when the job turns out to use others."""

    def __init__(self, gpus: Gpus, recorders: Recorders, ledgers: Ledgers) -> None:
        self._gpus, self._recorders, self._ledgers = gpus, recorders, ledgers
        gpus.on_change = self._follow

    def note_home(self) -> int | None:
        """Give this thread's current device, to which the calls that it is inside now belong too."""
        if not self._gpus.has_choice or (home := cuda.current_ordinal()) is None:
            return None
        moved = [call for call in own_calls() if call.home != home]
        for call in moved:
            call.home = home
        self._gpus.note_home(home)
        if moved:
            self._follow(-math.inf)
        return home

    def targets(self, chosen: Sequence[Target], ledger: Ledger | None, home: int | None) -> list[Target]:
        """Give the devices for a task whose options chose those, from a thread with that current device."""
        named = [each for each in chosen if not each.by_default]
        if len(named) == len(chosen):
            return named
        used = [each.target for each in list(ledger.builders.values()) if each.is_held] if ledger else []
        used += [each for each in self._gpus.held if not each.no_sensor]
        candidates = used or self._gpus.candidates([each for each in chosen if each.by_default])
        distinct = {each.device: each for each in candidates}.values()
        return [each for each in distinct if self._gpus.is_used_from(home, each)] + named

    def timelines(self, targets: Sequence[Target], ledger: Ledger, home: int | None) -> list[Timeline]:
        """Have the ledger take those devices' windows, and give their timelines. The caller holds the lock."""
        held, recorders = {each.device for each in self._gpus.held}, [self._recorders.of(each) for each in targets]
        for recorder, target in zip(recorders, targets, strict=True):
            ledger.use(recorder, target, is_held=target.by_default and target.device in held)
        ledger.homes.add(home)
        self._leave_others_gpus(ledger)
        return [recorder.timeline for recorder in recorders]

    def _leave_others_gpus(self, ledger: Ledger) -> None:
        """Take out of a run's figures any GPU that has turned out to be another thread's."""
        for builder in ledger.builders.values():
            builder.is_held &= any(self._gpus.is_used_from(home, builder.target) for home in ledger.homes)

    def _follow(self, since_s: float) -> None:
        if not any(not each.no_sensor for each in self._gpus.held):
            return
        log.debug("torch holds memory on %s", ", ".join(map(str, self._gpus.held)))
        with self._recorders.lock:
            self._recorders.calls.expire_factories()
            for call in self._recorders.calls.in_flight():
                if ledger := self._ledgers.of_label(call.label):
                    targets = self.targets(call.factory.chosen, ledger, call.home)
                    call.move_to(self.timelines(targets, ledger, call.home), since_s)
            for ledger in self._ledgers.all:
                self._leave_others_gpus(ledger)
