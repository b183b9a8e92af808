"""The counter as it would read if it moved continuously."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from energy_tracking.analysis.data import CounterValue, Floats
from energy_tracking.analysis.states import States


@dataclass(frozen=True)
class Curve:
    """Energy over time. It passes through every update, and between them rises with the fitted powers."""

    states: States
    rate_w: Floats  # from each of the states' knots to the next
    update_s: Floats
    update_j: Floats

    def energy_j(self, time_s: Floats) -> Floats:
        modelled_j = self.states.integral(self.rate_w, time_s)
        return np.interp(modelled_j, self.states.integral(self.rate_w, self.update_s), self.update_j)

    def reading(self, time_s: float) -> CounterValue:
        return CounterValue(time_s, 1000 * float(self.energy_j(np.array([time_s]))[0]))

    def continuing(self, start: CounterValue) -> Curve:
        """The curve from where an earlier one stopped, so that no joule falls between the two."""
        later = (self.update_s > start.time_s) & (self.update_j >= start.energy_mj / 1000)
        update_s, update_j = (
            np.r_[start.time_s, self.update_s[later]],
            np.r_[start.energy_mj / 1000, self.update_j[later]],
        )
        return replace(self, update_s=update_s, update_j=update_j)
