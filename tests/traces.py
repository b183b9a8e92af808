"""Generated readings and spans with a known true energy, on no clock at all."""

import math
from collections import defaultdict
from dataclasses import dataclass, field
from types import SimpleNamespace

import numpy as np

from energy_tracking.analysis.data import READING, SPAN, TELEMETRY
from energy_tracking.analysis.fitter import SensorModel
from energy_tracking.analysis.flags import spoiling
from energy_tracking.analysis.idle import measure_idle
from energy_tracking.analysis.quality import idle_faults
from energy_tracking.analysis.replay import replay
from energy_tracking.devices.base import DeviceInfo
from energy_tracking.record.figures import task_figures
from energy_tracking.record.segment import Segment
from energy_tracking.recorder.schedule import read_gaps_s, sample_gaps_s

NO_TELEMETRY = np.empty(0, TELEMETRY)


def span(task, start_s, end_s, invocations=1, samples=math.nan, step=math.nan, epoch=math.nan, outer=math.nan):
    return (task, start_s, end_s, start_s, end_s, invocations, samples, step, epoch, outer, 0)


def settled(readings, spans, start_s, end_s, source="counter", idle_w=math.inf, **options):
    """A run's sums over that time."""
    sums = replay(readings, spans, NO_TELEMETRY, start_s, end_s, SensorModel(source, least_w=idle_w), **options)
    total_j = sums.total().energy_j if sums.total() else 0.0
    return SimpleNamespace(tasks=sums.totals(), total_j=total_j, flags=sums.flags, period_s=sums.period_s)


@dataclass
class Trace:
    """A board that idles for six seconds, runs what it is given, and idles for six more."""

    seed: int = 0
    period_s: float = 0.1005
    delay_s: float = 0.01
    jitter_s: float = 0.0005
    noise: float = 0.003
    tail_s: float = 0.0  # the time constant with which the sensor follows the load
    missed_reads: float = 0.0
    idle_w: float = 67.0
    awake_w: float = 17.0  # during work and for two seconds after it
    warming_w: float = 0.0  # what idle power gains in the end, from the start of the work
    warming_s: float = 10.0  # the time constant of that
    read_j: float = 0.0  # what each read adds to the counter
    read_loss_s: float = 0.0  # what each read keeps it from counting
    source: str = "counter"  # with "power_samples", there is no counter
    power_window_s: float = 0.025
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
        return self.idle_j(time_s) + np.interp(time_s, knots_s, np.cumsum(np.column_stack(steps_j)))

    def seen_j(self, time_s):
        """What the sensor shows of that, as the mean over equally likely delays."""
        delays_s = -self.tail_s * np.log((np.arange(200) + 0.5) / 200) if self.tail_s else [0]
        return np.mean([self.true_j(time_s - delay_s) for delay_s in delays_s], axis=0)

    def idle_j(self, time_s):
        warm_s = np.maximum(np.subtract(time_s, 6), 0)
        return self.idle_w * time_s + self.warming_w * (warm_s + self.warming_s * np.expm1(-warm_s / self.warming_s))

    def true_adjusted_mj(self, task):
        spans = self.spans()[self.spans()["task"] == task]
        edges_s = np.array([spans["start_s"], spans["end_s"]])
        return 1000 * np.diff(self.true_j(edges_s) - self.idle_j(edges_s), axis=0).mean()

    def true_task_j(self):
        joules, spans = defaultdict(float), self.spans()
        for task, energy_j in zip(
            spans["task"], self.true_j(spans["end_s"]) - self.true_j(spans["start_s"]), strict=True
        ):
            joules[int(task)] += energy_j
        return joules

    def spans(self):
        return np.array(self.rows, SPAN)

    def updates(self):
        """When each update becomes readable, and the counter's value from then on."""
        chance = np.random.default_rng([self.seed, 1])
        update_s = np.arange(-chance.uniform(1, 2) * self.period_s, self.closed_s + 1, self.period_s)
        update_s += 0.004 * np.sin(update_s / 15) + chance.uniform(-1, 1, len(update_s)) * self.jitter_s
        rise_j = np.diff(self.seen_j(update_s)) * chance.normal(1, self.noise, len(update_s) - 1)
        return update_s + self.delay_s, np.floor(7e10 + 1000 * np.r_[0, np.cumsum(rise_j)])

    def readings(self):
        chance = np.random.default_rng([self.seed, 2])
        gaps_s = read_gaps_s() if self.source == "counter" or self.power_window_s >= 0.1 else sample_gaps_s()
        asked_s = 0.05 + np.cumsum(np.fromiter(gaps_s, float, int(self.closed_s * 75)))
        asked_s = asked_s[asked_s < self.closed_s - 0.01]
        asked_s = asked_s[chance.random(len(asked_s)) >= self.missed_reads]
        latency_s = (0.003 if self.source == "counter" else 1e-5) * np.exp(chance.uniform(-0.3, 0.3, len(asked_s)))
        update_s, counter_mj = self.updates()
        seen = np.searchsorted(update_s, asked_s + latency_s * chance.uniform(0.1, 0.9, len(asked_s))) - 1
        reads = np.bincount(seen, minlength=len(update_s))[:-1]
        effect_mj = reads * (1000 * self.read_j - np.diff(counter_mj) * self.read_loss_s / self.period_s)
        counter_mj = counter_mj + np.r_[0, np.cumsum(effect_mj)] if self.source == "counter" else np.nan * counter_mj
        window_s = update_s - self.delay_s - np.array([[self.power_window_s], [0]])
        power_w = np.diff(self.true_j(window_s), axis=0)[0] / self.power_window_s
        power_w *= chance.normal(1, self.noise, len(power_w))
        columns = asked_s + latency_s / 2, latency_s, counter_mj[seen], power_w[seen]
        return np.array(list(zip(*columns, strict=True)), READING)

    def settled(self, readings=None, idle_w=math.inf, **options):
        readings = self.readings() if readings is None else readings
        return settled(readings, self.spans(), self.opened_s, self.closed_s, self.source, idle_w, **options)

    def segment(self, **changes):
        """What a recorder makes of it, with the usual idles. Tasks are named by their numbers."""
        readings = self.readings()
        before, after = (
            measure_idle(readings[readings["time_s"] < end_s], NO_TELEMETRY, end_s - 3, end_s, 3, self.source)
            for end_s in (self.opened_s, self.closed_s)
        )
        sums = self.settled(readings, idle_w=before.window.average_power_w)
        fields = {
            "id": "s", "pair_id": "p", "device": DeviceInfo("GPU-a", self.source, "A100"), "clock": "cuda",
            "opened_s": self.opened_s, "closed_s": self.closed_s, "idle_before": before, "idle_after": after,
            "given_idle_w": None, "opening_idle_w": before.power_w, "tick_period_s": sums.period_s,
            "total_j": sums.total_j, "tasks": {str(task): totals for task, totals in sums.tasks.items()},
            "checks": {}, "flags": sums.flags | idle_faults(before, after), "scope": None, "trial": None,
            "environment": {},
        }  # fmt: skip
        return Segment(**fields | changes)


def random_trace(seed, **settings):
    """Any board on record or between, and any of four kinds of job, with tasks of 1 ms to 2 s."""
    chance = np.random.default_rng([seed, 3])
    period_s = chance.uniform(0.02, 0.11)
    board = {
        "period_s": period_s,
        "delay_s": chance.uniform(0, 0.02),
        "jitter_s": period_s * chance.uniform(0.001, 0.008),
        "noise": chance.uniform(0.001, 0.006),
        "missed_reads": chance.choice([0, 0.05, 0.25]),
        "idle_w": chance.uniform(25, 120),
        "awake_w": chance.uniform(0, 25),
        "warming_w": chance.choice([0, chance.uniform(-1, 4)]),
        "warming_s": chance.uniform(2, 40),
        "read_j": chance.choice([0, 0.08]),
    }
    trace = Trace(seed, **board | settings)
    loads = [(task, chance.uniform(20, 300), math.exp(chance.uniform(-6.9, 0.69))) for task in (0, 1, None)]
    kind, seconds = seed % 4, chance.uniform(3, 12)
    if kind == 0:
        return trace.run(*loads[0])  # a single call
    return trace.cycle({1: loads[:1], 2: loads[:2], 3: loads[::2]}[kind], seconds)


def held(seed, source="counter"):
    """Whether a random trace's margin holds the truth. None if a flag spoils its figure."""
    period_s, window_s = [(0.02, 0.02), (0.1, 0.025), (0.1, 0.1), (0.1, 1.0), (0.5, 0.5)][seed % 5]
    readings = {"source": source, "period_s": period_s, "jitter_s": 2e-4, "power_window_s": window_s}
    trace = random_trace(seed, **{} if source == "counter" else readings)
    figures = task_figures([segment := trace.segment()], "0")
    error_mj = abs(figures["idle_adjusted_mj_per_task"] - trace.true_adjusted_mj(0))
    return None if spoiling(segment.flags) else error_mj <= figures["margin_mj_per_task"]
