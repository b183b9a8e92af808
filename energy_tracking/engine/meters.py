"""A measurement's meters, and which of them count. Those of a task that names no device follow the job's memory."""

from __future__ import annotations

import logging
import math
from collections.abc import Collection, Sequence

from energy_tracking.analysis.data import EDGE_S
from energy_tracking.devices.selection import Target
from energy_tracking.engine.meter import Meter
from energy_tracking.options import IdlePlan
from energy_tracking.recorder.gpus import Boards
from energy_tracking.runtime.clock import Clock

logger = logging.getLogger(__name__)


class Meters:
    def __init__(self, boards: Boards, clock: Clock) -> None:
        self._boards, self._clock = boards, clock
        self._by_device: dict[object, Meter] = {}
        self._named: set[Meter] = set()
        self._following: list[Meter] = []  # on the boards that the job uses, or may turn out to
        self._used: set[Meter] = set()  # of those, the ones on which torch has held memory
        self._ready_s = -math.inf  # when the last board to join has shown its first ticks

    @property
    def open(self) -> list[Meter]:
        return [meter for meter in list(self._by_device.values()) if meter.is_open]

    @property
    def counted(self) -> list[Meter]:
        """Boards that are only watched, in case the job goes there, are in no figure."""
        following = self._following
        chosen = (
            self._used
            or [meter for meter in following if meter.held_memory]
            or [meter for meter in following if meter.timeline.timer.name == "cuda"]
            or [meter for meter in following if not meter.target.is_spare]
        )
        return [meter for meter in self.open if meter in self._named or meter in chosen]

    def of(self, targets: Sequence[Target]) -> list[Meter]:
        """Those on which a task with these targets is timed. The new ones are not open yet."""
        named = [self._meter(target) for target in targets if not target.by_default]
        self._named.update(named)
        if len(named) == len(targets):
            return named
        if not any(meter.is_open for meter in self._following):
            candidates = self._boards.candidates([target for target in targets if target.by_default])
            self._following, self._used = [self._meter(target) for target in candidates], set()
        self._clock.sleep_until(self._ready_s)
        return self._following + named

    def follow(self, tasks: Collection[int], plan: IdlePlan) -> bool:
        """Joins the boards that the job has gone to, and lets go of those that it passed over. Whether any changed.

        `tasks` are those that name no device. The caller holds the timelines' lock. It makes no CUDA call.
        """
        if not (before := [meter for meter in self._following if meter.is_open]):
            return False
        for target, since_s in self._boards.held:
            if (meter := self._meter(target)) not in self._following and not target.no_sensor:
                logger.debug("Measuring %s too, as torch now holds memory on it", target)
                if not meter.is_open:
                    meter.join(before[0], tasks, since_s, plan)
                self._following.append(meter)
                self._ready_s = since_s + EDGE_S
            self._used |= {meter} & set(self._following)
        # A call that began before the job chose may yet go to the others.
        if self._used and before[0].timeline.busy_until_s > -math.inf:
            for meter in set(self._following) - self._used:
                logger.debug("Not measuring %s, as torch holds no memory on it", meter.target)
                self._following.remove(meter)
                if meter not in self._named:
                    meter.timeline.retire()
                    del self._by_device[meter.target.device]
        return self._following != before

    def _meter(self, target: Target) -> Meter:
        key = target.device or target.ordinal
        if key not in self._by_device:
            self._by_device[key] = Meter(target, self._boards, self._clock)
        return self._by_device[key]
