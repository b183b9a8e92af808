"""Generated stamps and spans with a known true energy, on no clock at all."""

import math
from collections import defaultdict
from dataclasses import dataclass, field

import numpy as np

from energy_tracking.analysis.data import SPAN, STAMP, TELEMETRY
from energy_tracking.analysis.ledger import Ledger
from energy_tracking.capture.schedule import read_gaps_s

NO_TELEMETRY = np.empty(0, TELEMETRY)


def span(task, start_s, end_s, invocations=1, samples=math.nan, step=math.nan, epoch=math.nan):
    return (task, start_s, end_s, start_s, end_s, invocations, samples, step, epoch)


@dataclass
class Trace:
    """A board that idles for six seconds, runs what it is given, and idles for six more."""

    seed: int = 0
    period_s: float = 0.1005
    delay_s: float = 0.01
    jitter_s: float = 0.0005
    noise: float = 0.003
    missed_reads: float = 0.0
    idle_w: float = 67.0
    awake_w: float = 17.0  # during work and for two seconds after it
    now_s: float = 6.0
    bursts: list = field(default_factory=list)
    rows: list = field(default_factory=list)

    def __post_init__(self):
        self.chance = np.random.default_rng(self.seed)
        self.opened_s = self.now_s - 0.001

    def run(self, task, watts, seconds):
        """Work that draws `watts` above idle. A task of None is untracked."""
        self.bursts.append((self.now_s, self.now_s + seconds, watts))
        if task is not None:
            self.rows.append(span(task, self.now_s, self.now_s + seconds))
        self.now_s += seconds
        return self

    def pause(self, seconds):
        self.now_s += seconds
        return self

    def cycle(self, loads, seconds):
        """(task, watts, seconds) in turn, each 30% longer or shorter at random."""
        until_s = self.now_s + seconds
        while self.now_s < until_s:
            for task, watts, length_s in loads:
                self.run(task, watts, length_s * self.chance.uniform(0.7, 1.3))
        return self

    @property
    def closed_s(self):
        return self.now_s + 6

    def true_j(self, time_s):
        """The energy drawn up to those times."""
        start_s, end_s, watts = np.array(self.bursts or [(0, 0, 0)], float).T
        asleep_s = np.minimum(end_s + 2 * (end_s > 0), np.r_[start_s[1:], np.inf])
        knots_s = np.column_stack([start_s, end_s, asleep_s]).ravel()
        steps_j = [0 * watts, (watts + self.awake_w) * (end_s - start_s), self.awake_w * (asleep_s - end_s)]
        return self.idle_w * time_s + np.interp(time_s, knots_s, np.cumsum(np.column_stack(steps_j)))

    def true_task_j(self):
        joules, spans = defaultdict(float), self.spans()
        for task, energy_j in zip(
            spans["task"], self.true_j(spans["end_s"]) - self.true_j(spans["start_s"]), strict=True
        ):
            joules[int(task)] += energy_j
        return joules

    def spans(self):
        return np.array(self.rows, SPAN)

    def ticks(self):
        """When each tick becomes readable, and the counter's value from then on."""
        chance = np.random.default_rng([self.seed, 1])
        tick_s = np.arange(-chance.uniform(1, 2) * self.period_s, self.closed_s + 1, self.period_s)
        tick_s += 0.004 * np.sin(tick_s / 15) + chance.uniform(-1, 1, len(tick_s)) * self.jitter_s
        rise_j = np.diff(self.true_j(tick_s)) * chance.normal(1, self.noise, len(tick_s) - 1)
        return tick_s + self.delay_s, np.floor(7e10 + 1000 * np.r_[0, np.cumsum(rise_j)])

    def stamps(self):
        chance = np.random.default_rng([self.seed, 2])
        asked_s = 0.05 + np.cumsum(np.fromiter(read_gaps_s(), float, int(self.closed_s * 17)))
        asked_s = asked_s[(asked_s < self.closed_s - 0.01) & (chance.random(len(asked_s)) >= self.missed_reads)]
        latency_s = 0.003 * np.exp(chance.uniform(-0.3, 0.3, len(asked_s)))
        tick_s, counter_mj = self.ticks()
        seen = np.searchsorted(tick_s, asked_s + latency_s * chance.uniform(0.1, 0.9, len(asked_s))) - 1
        return np.array(list(zip(asked_s + latency_s / 2, latency_s, counter_mj[seen], strict=True)), STAMP)

    def ledger(self, stamps=None, **options):
        ledger = Ledger(self.opened_s, **options)
        ledger.add(self.stamps() if stamps is None else stamps, self.spans())
        ledger.close(self.closed_s)
        return ledger
