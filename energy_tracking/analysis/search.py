"""Finds the setting with the least energy per sample, and then proves its saving on trials that it has not seen.

Each round runs its settings forwards and then backwards, beside the baseline, so that warming favours none.
"""

from __future__ import annotations

import math
import statistics
from collections import defaultdict
from collections.abc import Generator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from scipy.special import stdtrit

MAX_ROUNDS = 3  # of one race
GRID, REFINEMENTS = 5, 3  # limits that are tried at first, and how often the step is then halved
LIMITED_CANDIDATES, LIMITS_GAIN = 3, 0.25  # how many are tried at other limits, and about the most that one saves
PROOF_PAIRS, MAX_PROOFS = 6, 2
LEAST_NOISE = 0.002  # of a ratio between two trials
LEAST_MARGIN = 0.003  # for what interleaving does not cancel
BLEED = 0.015  # of a difference, which the update between two trials smears
SLOWDOWN_SLACK = 0.005
UPPER_GRID = 3  # limits that are tried together. Each lower one may slow work severalfold, so it waits for the last
CHECK_NOISES = 5  # by which one pair of trials may be off: over three of its standard deviations
OTHER_WORK = 0.2  # a change in the baseline's time or energy, beyond which another limit may be the best


class Setting(NamedTuple):
    """One way to run the work: a candidate, under a power limit."""

    name: str
    power_limit_w: float | None = None  # None is the limit that was found


class Cost(NamedTuple):
    """Of one sample, idle included."""

    energy_j: float
    seconds: float


@dataclass(frozen=True)
class Limits:
    """Either those to try, or the range in which to look."""

    listed_w: Sequence[float] = ()
    range_w: tuple[float, float] | None = None


Rounds: TypeAlias = Generator[list[Setting], list[Cost], None]


class Search:
    """`rounds` yields the settings to try in turn, and is sent what each cost."""

    def __init__(self, names: Sequence[str], limits: Limits, max_slowdown: float | None) -> None:
        self.baseline = self.best = Setting(names[0])
        self._names, self._limits = names, limits
        self._max_slowdown = math.inf if max_slowdown is None else max_slowdown
        self._of_baseline: list[Cost] = []
        self._ratios: defaultdict[Setting, list[Cost]] = defaultdict(list)  # against the baseline, one for each round
        self._gaps: list[Cost] = []  # between the two trials of one setting in a round
        self._proof: list[Cost] = []
        self._challenger: Setting | None = None

    def rounds(self) -> Rounds:
        self._of_baseline = yield [self.baseline]  # which warms the GPU
        self._ratios[self.baseline] = [Cost(1, 1)]
        yield from self._race([Setting(name) for name in self._names[1:]])
        least = self._mean(self._leader()).energy_j
        hopeful = [each.name for each in self._ranked() if self._mean(each).energy_j * (1 - LIMITS_GAIN) < least]
        hopeful = hopeful[:LIMITED_CANDIDATES]
        yield from self._race([Setting(name, limit_w) for name in hopeful for limit_w in self._limits.listed_w])
        if self._limits.range_w:
            yield from self._look_within(hopeful, *self._limits.range_w)
        for _ in range(MAX_PROOFS):
            if not (challengers := [each for each in self._contenders() if each != self.baseline]):
                return
            yield from self._prove(challengers[0])
            # Only one that turns out too slow is replaced. A second try at a doubtful saving would invite luck.
            if self.best != self.baseline or self._is_quick(challengers[0]):
                return

    def result(self, found_w: float | None) -> dict[str, Any]:
        """The saving is that of `best`: nothing, where none was proved."""
        saving, margin = self._saving()
        proved = self.best != self.baseline
        costs = self._of_baseline[1:] or self._of_baseline
        base_j, base_s = (statistics.fmean(each) for each in zip(*costs, strict=True))
        return {
            "best": {"name": self.best.name, "power_limit_w": self.best.power_limit_w or found_w},
            "verdict": "lower" if proved else "cannot_tell",
            "saving_pct": 100 * saving * proved,
            "margin_pct": 100 * margin,
            "slowdown_pct": 100 * (_mean(self._proof).seconds - 1) if proved else 0.0,
            "no_limit": self._why_no_limit(),
            "candidates": [
                {
                    "name": each.name,
                    "power_limit_w": each.power_limit_w or found_w,
                    "mj_per_sample": 1000 * base_j * self._mean(each).energy_j,
                    "ms_per_sample": 1000 * base_s * self._mean(each).seconds,
                    "status": self._status(each),
                }
                for each in sorted(self._ratios, key=lambda each: self._mean(each).energy_j)
            ],
        }

    @property
    def best_cost(self) -> Cost:
        base, ratio = _mean(self._of_baseline), self._mean(self.best)
        return Cost(base.energy_j * ratio.energy_j, base.seconds * ratio.seconds)

    def still_holds(self, of_baseline: Cost, of_best: Cost) -> bool:
        """Tell from a later pair of trials whether the work is what it was, and the best is still quick and cheaper."""
        doubt = Cost(*(CHECK_NOISES * each for each in self._noise()))
        # Against the first round, so that a change during the search shows too.
        change = _ratio(of_baseline, _mean(self._of_baseline[1:3] or self._of_baseline))
        is_same = all(abs(ratio - 1) <= OTHER_WORK + each for ratio, each in zip(change, doubt, strict=True))
        ratio = _ratio(of_best, of_baseline)
        is_quick = ratio.seconds - 1 <= self._max_slowdown + SLOWDOWN_SLACK + doubt.seconds
        return is_same and is_quick and ratio.energy_j <= 1 + doubt.energy_j

    def _race(self, settings: list[Setting]) -> Rounds:
        """Clear losers drop out after each round."""
        for _ in range(MAX_ROUNDS):
            if settings:
                yield from self._round(settings)
            settings = [each for each in self._contenders() if each != self.baseline] if settings else []
            settings = settings if len(settings) > 1 else []

    def _look_within(self, names: Sequence[str], lowest_w: float, highest_w: float) -> Rounds:
        def drawn_w(name: str) -> float:
            ratio, base = self._mean(Setting(name)), _mean(self._of_baseline)
            return min(highest_w, base.energy_j * ratio.energy_j / (base.seconds * ratio.seconds))

        # A limit above what the work draws changes nothing.
        steps_w = {name: (drawn_w(name) - lowest_w) / GRID for name in names if drawn_w(name) > lowest_w + GRID}
        if not steps_w:
            return
        grids = [
            [Setting(name, math.ceil(lowest_w + at * step_w)) for at in reversed(range(GRID))]
            for name, step_w in steps_w.items()
        ]
        yield from self._round([setting for grid in grids for setting in grid[:UPPER_GRID]])
        for at in range(UPPER_GRID, GRID):
            slowest = 1 + self._max_slowdown + 2 * self._noise().seconds
            if grids := [grid for grid in grids if self._mean(grid[at - 1]).seconds <= slowest]:
                yield from self._round([grid[at] for grid in grids])
        for halving in range(1, REFINEMENTS + 1):
            if (leader := self._leader()).name not in steps_w:
                return
            middle_w, step_w = leader.power_limit_w or drawn_w(leader.name), steps_w[leader.name] / 2**halving
            near_w = {round(middle_w + sign * step_w) for sign in (-1, 1)}
            if near := [Setting(leader.name, each_w) for each_w in sorted(near_w) if lowest_w <= each_w <= highest_w]:
                yield from self._round(near)

    def _round(self, settings: list[Setting]) -> Rounds:
        order = [self.baseline, *settings]
        costs = yield order + order[::-1]
        pairs = list(zip(costs[: len(order)], costs[::-1], strict=False))
        self._of_baseline += pairs[0]
        self._gaps += [_ratio(*pair) for pair in pairs]
        for setting, pair in zip(settings, pairs[1:], strict=True):
            self._ratios[setting].append(_ratio(_mean(pair), _mean(pairs[0])))

    def _prove(self, challenger: Setting) -> Rounds:
        order = [self.baseline, challenger, challenger, self.baseline] * (PROOF_PAIRS // 2)
        costs = yield order
        ours, theirs = ([cost for each, cost in zip(order, costs, strict=True) if each == one] for one in order[:2])
        self._challenger, self._proof = challenger, list(map(_ratio, theirs, ours))
        self._ratios[challenger] = [_mean(self._proof)]
        saving, margin = self._saving()
        if saving > margin and _mean(self._proof).seconds - 1 <= self._max_slowdown + SLOWDOWN_SLACK:
            self.best = challenger

    def _saving(self) -> tuple[float, float]:
        if not self._proof:
            return 0.0, 2 * self._noise().energy_j
        ratios = [each.energy_j for each in self._proof]
        spread = float(stdtrit(len(ratios) - 1, 0.975)) * statistics.stdev(ratios) / math.sqrt(len(ratios))
        return 1 - statistics.fmean(ratios), math.hypot(spread, LEAST_MARGIN, BLEED * (1 - statistics.fmean(ratios)))

    def _noise(self) -> Cost:
        """The standard deviation of one round's ratio."""
        columns = zip(*self._gaps or [Cost(1, 1)], strict=True)
        return Cost(*(max(LEAST_NOISE, statistics.median(abs(gap - 1) for gap in gaps)) for gaps in columns))

    def _mean(self, setting: Setting) -> Cost:
        return _mean(self._ratios[setting])

    def _is_quick(self, setting: Setting) -> bool:
        return (
            setting == self.baseline
            or self._mean(setting).seconds - 1 <= self._max_slowdown - self._noise().seconds / 2
        )

    def _ranked(self) -> list[Setting]:
        return sorted(filter(self._is_quick, self._ratios), key=lambda each: self._mean(each).energy_j)

    def _leader(self) -> Setting:
        return self._ranked()[0]

    def _contenders(self) -> list[Setting]:
        reach = self._mean(self._leader()).energy_j * (1 + 2 * self._noise().energy_j)
        return [each for each in self._ranked() if self._mean(each).energy_j <= reach]

    def _why_no_limit(self) -> str | None:
        if self._limits.range_w and not any(each.power_limit_w for each in self._ratios):
            return f"No power limit was tried: the work draws about the lowest, {self._limits.range_w[0]:g} W, or less."
        return None

    def _status(self, setting: Setting) -> str:
        if setting in (self.best, self.baseline):
            return "best" if setting == self.best else "baseline"
        return "too_slow" if not self._is_quick(setting) else "not_proved" if setting == self._challenger else "dropped"


def verdict_text(result: Mapping[str, Any]) -> str:
    name, limit_w = result["best"]["name"], result["best"]["power_limit_w"]
    best = f"{name} at {limit_w:g} W" if limit_w else name
    no_limit: str = result.get("no_limit") or ""
    if no_limit and result["verdict"] != "lower" and len({row["name"] for row in result["candidates"]}) < 2:
        return no_limit  # and there was nothing else to compare
    return f"{_saving_text(result, best)} {no_limit}".strip()


def _saving_text(result: Mapping[str, Any], best: str) -> str:
    if result["verdict"] != "lower":
        return f"No saving was proved, to within {result['margin_pct']:.1f}%, so {best} is kept."
    pace = f"{abs(result['slowdown_pct']):.1f}% {'more' if result['slowdown_pct'] >= 0 else 'less'} time"
    saving = f"{result['saving_pct']:.1f} +- {result['margin_pct']:.1f}%"
    return f"{best} saves {saving} of the energy per {result.get('unit', 'sample')}, and takes {pace}."


def _mean(costs: Sequence[Cost]) -> Cost:
    return Cost(*map(statistics.fmean, zip(*costs, strict=True)))


def _ratio(cost: Cost, other: Cost) -> Cost:
    return Cost(cost.energy_j / other.energy_j, cost.seconds / other.seconds)
