"""The power that is subtracted from a task's: what the GPU would have drawn meanwhile with no work."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import fmean

from energy_tracking.analysis.idle import ROUNDING_C, USUAL_LEAK, Idle, Leak
from energy_tracking.analysis.totals import Conditions

UNPAIRED_DRIFT = 0.03  # about 5 K of warming on an A100, as a share of its idle power
OTHER_DRIFT = 0.003  # of idle power: how far two idles differ at one temperature
LEAK_DOUBT = 0.8  # of the usual leak: GPUs on record have from a fifth of it to twice as much
CURVATURE = 0.005  # of a correction, for each degree that it spans: a leak grows faster than a straight line
WAKING_S = 0.05  # how well the moment of a GPU's waking is known
UNSEEN_SLEEP = 0.5  # of idle power: about what sleep saves, where none was measured


@dataclass(frozen=True)
class Baseline:
    """The idle power that is subtracted from one task, with its errors."""

    power_w: float
    idles: tuple[Idle, ...] = ()  # of which it is the mean, before any correction
    drift_w: float = 0.0  # the standard deviation that drift adds, with the sign of the drift
    doubt_w: float = 0.0  # that of its corrections


def pair(*measured: Idle | None) -> Baseline | None:
    """Paired idle: the plain mean, whatever state the GPU was in."""
    idles = tuple(filter(None, measured))
    return _mean(idles, [idle.power_w for idle in idles]) if idles else None


@dataclass(frozen=True)
class Idles:
    """Those that tell of a GPU in each of its two states, the earliest first."""

    awake: tuple[Idle, ...]
    asleep: tuple[Idle, ...]
    closed: bool  # whether one of them shows the state in which the work left the GPU

    @classmethod
    def of(cls, before: Idle | None, after: Idle | None, pauses: Sequence[Idle] = ()) -> Idles:
        """The pair comes first. A pause in the work stands in for an idle that was taken in the other state."""
        if before and after and not before.asleep and before.contexts == 0 < (after.contexts or 0):
            before = replace(before, asleep=True)  # an A100's clocks may not show that it had no context
        awake, asleep = ([each for each in (before, after) if each and each.asleep == state] for state in (False, True))
        if after.asleep if after else not awake:
            awake += [pause for pause in pauses if not pause.asleep]
        return cls(tuple(awake), tuple(asleep or (pause for pause in pauses if pause.asleep)), after is not None)

    @property
    def of_work(self) -> tuple[Idle, ...]:
        """Clocks that have fallen by the closing idle are charged to the work, however far they fall."""
        return self.awake or (self.asleep if self.closed else ())

    @property
    def context_w(self) -> float | None:
        """What a CUDA context added, with the clocks that it raised. None unless the GPU was seen without one."""
        without = [idle for idle in self.asleep if idle.contexts == 0]
        if not without or not any(idle.contexts for idle in self.awake):
            return None
        return _at(self.awake, without[0].temperature_c).power_w - without[0].power_w

    def baseline(self, conditions: Conditions, busy_s: float) -> Baseline | None:
        """For a task that ran in those conditions. None if the GPU was not seen at rest in the task's state."""
        asleep, share = pair(*self.asleep), conditions.asleep_share
        if not self.of_work:
            return asleep if share * busy_s > busy_s - WAKING_S and share else None
        awake = _at(self.of_work, conditions.temperature_c)
        if not (self.awake and share):
            return awake
        saved_w = awake.power_w - asleep.power_w if asleep else UNSEEN_SLEEP * awake.power_w
        sleep_doubt_w = math.hypot(asleep.drift_w, *(idle.error_w for idle in asleep.idles)) if asleep else saved_w
        doubt_w = math.hypot(awake.doubt_w, share * sleep_doubt_w, saved_w * min(1 - share, WAKING_S / busy_s))
        return replace(awake, power_w=awake.power_w - share * saved_w, doubt_w=doubt_w)


def subtracted_error_j(baselines: Sequence[tuple[Baseline, float]]) -> float:
    """The standard deviation of the energy subtracted, given each baseline and the seconds to which it applies."""
    seconds: defaultdict[Idle, float] = defaultdict(float)  # neighbouring pairs share an idle, and so its error
    for baseline, busy_s in baselines:
        for idle in baseline.idles:
            seconds[idle] += busy_s / len(baseline.idles)
    drifts_j = [baseline.drift_w * busy_s for baseline, busy_s in baselines]
    # Drift that keeps one direction adds up. Where it comes and goes, it averages out.
    drift_j = max(abs(sum(drifts_j)), math.hypot(*drifts_j))
    doubt_j = sum(baseline.doubt_w * busy_s for baseline, busy_s in baselines)
    return math.hypot(drift_j, doubt_j, *(idle.error_w * its_s for idle, its_s in seconds.items()))


def _mean(idles: tuple[Idle, ...], powers_w: Sequence[float], unpaired_drift: float = UNPAIRED_DRIFT) -> Baseline:
    # Of two, the truth lies anywhere between them.
    drift_w = (powers_w[-1] - powers_w[0]) / math.sqrt(12) if len(idles) > 1 else unpaired_drift * powers_w[0]
    return Baseline(fmean(powers_w), idles, drift_w)


def _at(idles: tuple[Idle, ...], temperature_c: float | None) -> Baseline:
    """The idles of one state, as they would have read at that temperature."""
    known_c = [idle.temperature_c for idle in idles if idle.temperature_c is not None]
    if temperature_c is None or len(known_c) < len(idles):
        return _mean(idles, [idle.power_w for idle in idles])
    leak, warmer_c = _leak(idles, known_c), [temperature_c - each_c for each_c in known_c]
    powers_w = [idle.power_w + leak.w_per_c * by_c for idle, by_c in zip(idles, warmer_c, strict=True)]
    doubt_w_per_c = math.hypot(leak.error_w_per_c, CURVATURE * fmean(warmer_c) * leak.w_per_c)
    doubt_w = math.hypot(fmean(warmer_c) * doubt_w_per_c, ROUNDING_C * leak.w_per_c)
    return replace(_mean(idles, powers_w, OTHER_DRIFT), doubt_w=doubt_w)


def _leak(idles: Sequence[Idle], temperatures_c: Sequence[float]) -> Leak:
    """From what most GPUs show, how this one cooled before each idle, and how its idles differ."""
    first, last = idles[0], idles[-1]
    usual_w_per_c = USUAL_LEAK * last.power_w
    leaks = [Leak(usual_w_per_c, LEAK_DOUBT * usual_w_per_c), *(idle.leak for idle in idles if idle.leak)]
    if warmed_c := temperatures_c[-1] - temperatures_c[0]:
        rounding_w = math.sqrt(2) * ROUNDING_C * usual_w_per_c
        error_w = math.hypot(first.error_w, last.error_w, OTHER_DRIFT * last.power_w, rounding_w)
        leaks.append(Leak((last.power_w - first.power_w) / warmed_c, error_w / abs(warmed_c)))
    weights = [leak.error_w_per_c**-2 for leak in leaks]
    w_per_c = sum(weight * leak.w_per_c for weight, leak in zip(weights, leaks, strict=True)) / sum(weights)
    return Leak(max(0.0, w_per_c), sum(weights) ** -0.5)
