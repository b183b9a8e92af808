"""What a front end asks the session to track."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

from energy_tracking.devices.selection import Target
from energy_tracking.errors import warn_once
from energy_tracking.options import Options
from energy_tracking.record.provenance import environment
from energy_tracking.record.segment import Attempt, Checks

MAX_TASK_NAMES = 1000


@dataclass(eq=False)
class Task:
    name: str
    options: Options
    targets: Sequence[Target] | None = None  # a decorated call has none, and its options decide
    checks: Checks = field(default_factory=Checks)  # what the front end has hashed itself
    recheck: Callable[[], Checks] | None = None  # gives those anew, after the closing idle
    every_n_steps: int = 1
    precision: str | None = None
    ranks: int | None = None  # that run it together; by default, what the launcher says
    nodes: int | None = None  # likewise
    attempt: Attempt | None = None  # at a training
    tuning: dict[str, Any] | None = None  # what its search for a power limit found

    def __post_init__(self) -> None:
        options = self.options
        # Tasks with one key share a probe. A `with` block in a loop makes a new task on every pass.
        self.key: Hashable = (
            self.name,
            options.devices,
            options.run_id,
            options.trackers,
            options.strict,
            options.has_state,
        )
        self.logs = options.logs  # this and the next are asked at every call
        self.has_updates = bool(options.has_state or options.tariff or options.scope or options.unit)

    @property
    def is_joint(self) -> bool:
        """Whether its figures are the whole job's. Those of `measure`, which names its targets, are of one GPU."""
        return (self.ranks or (1 if self.targets else environment.world_size())) > 1


class TaskNames:
    """Those of one process. It takes no lock, as a call that is refused must not wait for one."""

    def __init__(self) -> None:
        self._names: set[str] = set()

    def admit(self, name: str) -> bool:
        if len(self._names) < MAX_TASK_NAMES:
            self._names.add(name)
        elif name not in self._names:
            warn_once(
                f"There are already {MAX_TASK_NAMES:,} task names, so {name!r} and any further ones are not tracked. "
                "Keep step numbers and ids out of names.",
                key="too many names",
            )
        return name in self._names
