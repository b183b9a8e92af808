"""A trial: about a second of work under one setting, and what the sensor shows of it."""

from __future__ import annotations

from dataclasses import dataclass, field

from energy_tracking.analysis.search import Cost
from energy_tracking.runs import session
from energy_tracking.runs.accounts import Account

LEAD_IN_S, TRIAL_S = 0.25, 1.0  # of each trial: for the GPU to take up its limit, and to be measured
ATTEMPTS = 3  # at a trial that the sensor misses


@dataclass
class Trial:
    """The measured steps of one setting."""

    account: Account = field(default_factory=Account)
    samples: float = 0.0

    def cost(self) -> Cost | None:
        """Give the cost of a sample, once the sensor has shown the trial. None if it missed it."""
        seconds, energy_j, *_ = session.current().cost(self.account)
        return Cost(energy_j / self.samples, seconds / self.samples) if energy_j and seconds and self.samples else None
