"""The difference between two estimates, its margin, and the verdict."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass, replace

from scipy.special import stdtrit

from energy_tracking.record.merge import SENSOR_GAIN_ERROR_PCT
from energy_tracking.tools.comparison.side import Estimate, Side

LOWER, HIGHER, CANNOT_TELL, NOT_COMPARABLE = "lower", "higher", "cannot_tell", "not_comparable"
NOT_REACHED = "not_reached"
SINGLE_RUNS, ONE_SIDE_REPEATED, REPEATS = "single_runs", "repeats_of_one_side", "repeats"

# A run's margin says how well that run was measured, and not how far the next one would differ. Repeats show that.
# Without them this stands in for it.
RUN_TO_RUN_PCT = 1.0
LEAK_W_PER_C = 0.6  # what a GPU draws for each degree that it is warmer, on the leakiest one recorded
MAX_WARMER_C = 50.0
HEADROOM = 1.43  # a true difference of this many margins is found four times in five
MAX_REPEATS = 100


@dataclass(frozen=True)
class Difference:
    """How one side differs from the baseline, and whether that is real."""

    verdict: str
    difference_pct: float | None = None  # this and the margin are shares of the baseline's figure
    margin_pct: float | None = None
    covers: str | None = None
    run_longer: float | None = None  # the factor that `reason` advises, where it advises one
    reason: str | None = None
    warmth_pct: float | None = None  # the part of the margin that allows for one side's GPUs being warmer


def warmth_w(baseline: Side, other: Side) -> float:
    """How much more one side's GPUs may have drawn for being warmer. Between models, it is the models' own doing."""
    if len(models := baseline.models | other.models) > 1:
        return 0.0
    w_per_c = LEAK_W_PER_C * len(models.pop())
    if baseline.idle_w is not None and other.idle_w is not None:
        return min(abs(other.idle_w - baseline.idle_w), w_per_c * MAX_WARMER_C)
    ours_c, theirs_c = (side.gpu_mean("temperature_c") for side in (baseline, other))
    return 0.0 if ours_c is None or theirs_c is None else w_per_c * abs(theirs_c - ours_c)


def unshared(baseline: Side, other: Side) -> float:
    """Give the share of their runs that different sensors measured."""
    shared = sum(min(share, baseline.sensors.get(sensor, 0)) for sensor, share in other.sensors.items())
    return round(1 - shared, 9)


def difference(baseline: Estimate, other: Estimate, unshared: float, warmer_w: float = 0) -> Difference:
    """`unshared` is the share of their runs that different sensors measured, whose gain errors do not cancel."""
    if not (percent_mj := abs(baseline.mean_mj) / 100):
        return Difference(NOT_COMPARABLE, reason="The baseline's figure is 0, so there is no share of it to give.")
    difference_pct = (other.mean_mj - baseline.mean_mj) / percent_mj
    gain_pct = unshared * SENSOR_GAIN_ERROR_PCT / 100 * math.hypot(baseline.mean_mj, other.mean_mj) / percent_mj
    covers = (SINGLE_RUNS, ONE_SIDE_REPEATED, REPEATS)[(baseline.runs > 1) + (other.runs > 1)]
    if covers != REPEATS and (baseline.margin_mj is None or other.margin_mj is None):
        reason = "A run that measured no idle power has no margin. Measure idle power, or repeat each run."
        return Difference(CANNOT_TELL, difference_pct, covers=covers, reason=reason)

    own_pct = math.hypot(own_margin_mj(baseline, other), own_margin_mj(other, baseline)) / percent_mj
    fixed_pct = math.hypot(gain_pct, 0 if covers == REPEATS else RUN_TO_RUN_PCT)
    warmth_pct = warmer_w * max(baseline.time_ms, other.time_ms) / percent_mj
    margin_pct = math.hypot(own_pct, fixed_pct) + warmth_pct  # a known bias, so it adds in full
    found = functools.partial(Difference, CANNOT_TELL, difference_pct, margin_pct, covers, warmth_pct=warmth_pct)
    if abs(difference_pct) > margin_pct:
        return replace(found(), verdict=HIGHER if difference_pct > 0 else LOWER)
    if warmth_pct > margin_pct / 2 or abs(difference_pct) > margin_pct - warmth_pct:
        return found(
            reason="One ran on a warmer GPU, which draws more. Start both equally warm, or compare above idle."
        )

    # The margin to aim for would show this difference, unless the part that no length of run shrinks forbids it.
    aim_pct = max(abs(difference_pct) / HEADROOM, math.sqrt(2) * fixed_pct)
    shrink = math.sqrt(aim_pct**2 - fixed_pct**2) / own_pct if own_pct else 1
    run_longer = None
    if shrink >= 1:
        remedy = "Measure both on one GPU." if gain_pct > RUN_TO_RUN_PCT else "Repeat each run, and pool the repeats."
        reason = f"Running longer would hardly narrow the margin. {remedy}"
    elif covers == SINGLE_RUNS:
        run_longer = _rounded_up(shrink**-2)  # at least, as the drift of idle power does not average out
        idles_pct = math.hypot(baseline.idle_margin_mj, other.idle_margin_mj) / percent_mj
        what = "each, and its idles," if idles_pct > own_pct / 2 else "each"
        reason = f"Run {what} at least {run_longer:,.0f} times longer for a margin of {aim_pct:,.1f}%."
    else:
        runs = min(estimate.runs for estimate in (baseline, other) if estimate.runs > 1)
        enough = (count for count in range(runs + 1, MAX_REPEATS + 1) if _reach(count) <= shrink * _reach(runs))
        if needed := next(enough, None):
            run_longer = needed / runs
            reason = f"It would take about {needed} repeats of each for a margin of {aim_pct:,.1f}%."
        else:
            reason = f"It would take over {MAX_REPEATS} repeats of each to show a difference this small."
    return found(run_longer=run_longer, reason=reason)


def own_margin_mj(side: Estimate, opposite: Estimate) -> float:
    """Each side has its own t, which is safe however unequal the two are. A lone run borrows the other's spread."""
    if side.spread_mj is not None:
        spread_mj = _reach(side.runs) * side.spread_mj
    elif opposite.spread_mj is not None and opposite.mean_mj:
        spread_mj = _t(opposite.runs) * opposite.spread_mj * abs(side.mean_mj / opposite.mean_mj)
    else:
        spread_mj = 0
    return max(spread_mj, side.margin_mj or 0)


@functools.cache
def _t(runs: int) -> float:
    return float(stdtrit(runs - 1, 0.975))


def _reach(runs: int) -> float:
    """The margin of a mean, in standard deviations of one run."""
    return _t(runs) / math.sqrt(runs)


def _rounded_up(factor: float) -> float:
    """To a whole number of two significant digits."""
    unit = 10.0 ** max(0, math.floor(math.log10(factor)) - 1)
    return math.ceil(factor / unit) * unit
