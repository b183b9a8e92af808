"""What a front end asks the session to track."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field

from energy_tracking.devices.selection import Target
from energy_tracking.options import Options
from energy_tracking.provenance import environment
from energy_tracking.record.segment import Attempt, Checks
from energy_tracking.routing.run import Run


@dataclass(eq=False)
class Task:
    name: str
    options: Options
    run: Run | None = None  # by default the options decide, at each call
    targets: Sequence[Target] | None = None  # likewise
    checks: Checks = field(default_factory=Checks)  # what the front end has hashed itself
    every_n_steps: int = 1
    precision: str | None = None
    ranks: int | None = None  # that run it together; by default, what the launcher says
    attempt: Attempt | None = None  # at a training

    def __post_init__(self) -> None:
        options = self.options
        self.follows_active_run = self.run is None and options.run_id is None and options.logs
        # Tasks with one route are tracked alike. A `with` block in a loop makes a new task on every pass.
        self.route: Hashable = (
            self.name,
            self.run,
            options.devices,
            options.run_id,
            options.trackers,
            options.has_state,
        )

    @property
    def is_joint(self) -> bool:
        """Whether its figures are the whole job's. Those of `measure`, which names its run, are of one GPU."""
        return (self.ranks or (1 if self.run else environment.world_size())) > 1
