"""The counter as it would read if it moved continuously."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from energy_tracking.analysis.data import Floats, Stamp
from energy_tracking.analysis.states import States


@dataclass(frozen=True)
class Curve:
    """It passes through every tick, so energy is conserved exactly. Between ticks it rises with the fitted powers."""

    states: States
    rate_w: Floats  # from each of the states' knots to the next
    tick_s: Floats
    tick_j: Floats

    def energy_j(self, time_s: Floats) -> Floats:
        modelled_j = self.states.integral(self.rate_w, time_s)
        return np.interp(modelled_j, self.states.integral(self.rate_w, self.tick_s), self.tick_j)

    def stamp(self, time_s: float) -> Stamp:
        return Stamp(time_s, 1000 * float(self.energy_j(np.array([time_s]))[0]))

    def continuing(self, start: Stamp) -> Curve:
        """The curve from where an earlier one stopped, so that no joule falls between the two."""
        later = (self.tick_s > start.time_s) & (self.tick_j >= start.energy_mj / 1000)
        tick_s, tick_j = np.r_[start.time_s, self.tick_s[later]], np.r_[start.energy_mj / 1000, self.tick_j[later]]
        return replace(self, tick_s=tick_s, tick_j=tick_j)
