"""Running sums for one device between two idles.

Time is settled in fixed blocks, each fitted with some context on both sides and then forgotten. So memory does not
grow with the run, and the figures do not depend on how the stamps and spans were delivered.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Container
from dataclasses import replace

import numpy as np

from energy_tracking.analysis.attribution import Attribution
from energy_tracking.analysis.conditions import ConditionTracker
from energy_tracking.analysis.curve import Curve
from energy_tracking.analysis.data import EDGE_S, SPAN, STAMP, TELEMETRY, Floats, Rows, Stamp, between, covering
from energy_tracking.analysis.finished import BUSY_S, ENERGY_J, ERROR_J, MEASURED_S, Carry, Finished, SpanKey
from energy_tracking.analysis.fitter import CONTEXT_S, Fitter
from energy_tracking.analysis.flags import Flags, flag
from energy_tracking.analysis.idle import BUSY_PCT, Idle
from energy_tracking.analysis.readout import COUNTER, STALL_S, Readout
from energy_tracking.analysis.sensor import BRIDGED
from energy_tracking.analysis.sharing import Sharing
from energy_tracking.analysis.states import Pieces, by_task
from energy_tracking.analysis.totals import Charges, Totals
from energy_tracking.analysis.usage import UsageSums

BLOCK_S = 10.0
AFTER_WORK_S = np.array([0.15, 0.75])
MAX_SILENCE_S = 120.0  # for which a block waits for the sensor. A counter loses nothing by not being read
NO_SPANS: Rows = np.empty(0, SPAN)
NO_TELEMETRY: Rows = np.empty(0, TELEMETRY)


class Ledger:
    def __init__(
        self,
        opened_s: float,
        idle_w: float | None = None,
        source: str = COUNTER,
        power_window_s: float | None = None,
        block_s: float = BLOCK_S,
        *,
        settle_s: float | None = None,
        quiet_pct: float | None = None,
        reading_w: float = 0.0,
    ) -> None:
        """With `settle_s`, it follows the board's conditions too. `reading_w` is taken out of every figure."""
        self.tasks: defaultdict[int, Totals] = defaultdict(Totals)
        self.total_j = 0.0  # from the first span's start to the last one's end, gaps included
        self.usage = UsageSums()
        self.after_work_w: float | None = None
        self.idle_w = idle_w  # as known at the opening
        self.reading_w = reading_w
        self._block_s, self.settled_s = block_s, opened_s
        self._read_s = 0.0  # of the time that has been fitted, how much the reads went on
        self._conditions = ConditionTracker(source, settle_s, min(math.ceil(quiet_pct or 0), BUSY_PCT), idle_w is None)
        self._carry, self._finished = Carry(), list[Finished]()
        self.paused: Container[SpanKey] = ()  # the spans whose calls go on after a wait
        self._telemetry: list[Rows] = [NO_TELEMETRY]
        self._stamps: list[Rows] = [np.empty(0, STAMP)]
        self._spans: list[Rows] = [NO_SPANS]
        self._readout, self._fitter = Readout(source), Fitter(source, idle_w, power_window_s)
        self._flags: Flags = {}
        self._resume: Stamp | None = None  # where the last block's curve stopped
        self._trailing_j: float | None = None  # since the last span's end; it counts only if another follows

    @property
    def flags(self) -> Flags:
        return self._flags | self._fitter.flags

    @property
    def period_s(self) -> float | None:
        return self._fitter.period_s

    @property
    def pauses(self) -> list[Idle]:
        """The latest times at which the board was seen at rest, awake and asleep."""
        return list(self._conditions.pauses.values())

    def add(self, stamps: Rows, spans: Rows, telemetry: Rows = NO_TELEMETRY) -> Rows:
        """Returns the stamps as they will be used: an unbroken count of energy."""
        stamps = self._readout.mend(stamps)
        self._stamps += [stamps] if len(stamps) else []
        self._spans += [spans] if len(spans) else []
        self._telemetry += [telemetry] if len(telemetry) else []
        return stamps

    def advance(self, known_until_s: float, running: Rows = NO_SPANS) -> list[Charges]:
        """Settle every block that is wholly known. `running` are the spans that have begun and not ended."""
        charges = []
        while self.settled_s + self._block_s + CONTEXT_S <= known_until_s:
            heard_s = np.concatenate([stamps["time_s"][-2:] for stamps in self._stamps[-2:]])[-2:]
            if len(heard_s) and known_until_s - MAX_SILENCE_S < heard_s[0] < self.settled_s + self._block_s:
                break
            charges += self._settle(self.settled_s + self._block_s, running)
        return charges

    def close(self, closed_s: float, running: Rows = NO_SPANS) -> list[Charges]:
        """Settles every span that has ended."""
        return self.settle_until(
            max(closed_s, *(each["end_s"].max(initial=-math.inf) for each in self._spans)), running
        )

    def settle_until(self, until_s: float, running: Rows) -> list[Charges]:
        charges = []
        while self.settled_s + self._block_s + CONTEXT_S <= until_s:
            charges += self._settle(self.settled_s + self._block_s, running)
        return charges + self._settle(max(until_s, self.settled_s), running)

    def take_finished(self) -> list[Finished]:
        """One for each block that has settled since the last time."""
        finished, self._finished = self._finished, []
        return finished

    def _settle(self, end_s: float, running: Rows) -> list[Charges]:
        start_s, self.settled_s = self.settled_s, end_s
        stamps, spans, telemetry = _joined(self._stamps), _joined(self._spans), _joined(self._telemetry)
        self._stamps = [covering(stamps, end_s, math.inf, CONTEXT_S)]
        self._telemetry = [between(telemetry, end_s - CONTEXT_S, math.inf)]
        self._spans = [spans[spans["end_s"] >= end_s - CONTEXT_S]]

        # The fit looks no further than its context, however much more is known by now.
        spans = np.concatenate([rows[rows["start_s"] <= end_s + CONTEXT_S] for rows in (spans, running)])
        spans["end_s"][spans["end_s"] > end_s + CONTEXT_S] = math.inf
        pieces = Pieces.of(spans)
        ended = (pieces.spans["end_s"] > start_s) & (pieces.spans["end_s"] <= end_s)
        sharing, costs = Sharing(pieces, start_s, end_s), np.zeros((len(spans), 4))
        busy_s = costs[:, BUSY_S] = sharing.of(np.asarray)
        around_s = start_s - CONTEXT_S, end_s + CONTEXT_S
        self._conditions.add(between(stamps, *around_s), between(telemetry, *around_s), pieces, start_s, end_s)
        for task, rows in by_task(pieces.task).items():
            if ended[rows].any() or busy_s[rows].any():
                self.tasks[task].count(pieces.spans[rows][ended[rows]])
                self.tasks[task].busy_s += float(busy_s[rows].sum())
                self.tasks[task].conditions = self._conditions.of(task)

        self._doubt_resets(pieces, end_s)
        charges, curve, covered_s = [], None, (start_s, end_s)
        resume, self._resume = self._resume, None
        if fit := self._fitter.fit(stamps, pieces, start_s, end_s):
            curve = self._without_reads(fit.curve, stamps, start_s, end_s)
            curve = curve.continuing(resume) if resume and curve.tick_s[0] <= start_s else curve
            covered_s = max(start_s, float(curve.tick_s[0])), min(end_s, float(curve.tick_s[-1]))
        if fit and curve and covered_s[0] < covered_s[1]:
            if covered_s[1] == end_s and self._readout.source == COUNTER:
                self._resume = curve.stamp(end_s)
            costs[:, MEASURED_S] = sharing.of(lambda time_s: time_s.clip(*covered_s))
            costs[:, ENERGY_J] = sharing.of(lambda time_s: curve.energy_j(time_s.clip(*covered_s)))
            covered = pieces.clipped(*covered_s)
            self._add_to_total(curve, covered, *covered_s)
            self.usage.add(curve, covered, *covered_s, costs[:, ENERGY_J], sharing.is_concurrent)
            invocations = pieces.spans["invocations"] * (ended & (pieces.spans["end_s"] <= covered_s[1]))
            charges = self._charge(fit, curve, covered, invocations, costs)

        self._carry.add(pieces.spans, costs, start_s, end_s, self.paused)
        self._finished.append(Finished(pieces.spans[ended], costs[ended], curve, *covered_s))
        running_sums = self._carry.by_task()
        for task, totals in self.tasks.items():
            totals.running_s, totals.running_j = running_sums.get(task, (0.0, 0.0))
        return charges

    def _without_reads(self, curve: Curve, stamps: Rows, start_s: float, end_s: float) -> Curve:
        unstalled_s = np.r_[0, np.cumsum(np.diff(stamps["time_s"]).clip(max=STALL_S))]
        read_s = np.interp(np.concatenate([[start_s, end_s], curve.tick_s]), stamps["time_s"], unstalled_s)
        read_s += self._read_s - read_s[0]
        self._read_s = float(read_s[1])
        return replace(curve, tick_j=curve.tick_j - self.reading_w * read_s[2:])

    def _doubt_resets(self, pieces: Pieces, end_s: float) -> None:
        resets = self._readout.resets
        while resets and resets[0].time_s <= end_s:
            time_s, fall_j, error_j = resets.pop(0)
            for task in np.unique(pieces.task[pieces.clipped(time_s - EDGE_S, time_s + EDGE_S).duration_s > 0]):
                self.tasks[int(task)].variance_j2 += error_j**2
                self._flags = self._flags or flag("counter_reset", fall_j=fall_j, then=BRIDGED)

    def _charge(
        self, fit: Attribution, curve: Curve, pieces: Pieces, invocations: Floats, costs: Floats
    ) -> list[Charges]:
        """Fills in each span's error too."""
        seconds, energy_j = costs[:, MEASURED_S], costs[:, ENERGY_J]
        unshared_j = curve.energy_j(pieces.end_s) - curve.energy_j(pieces.start_s)
        charges = []
        for task, rows in by_task(pieces.task).items():
            inside = rows.start + np.flatnonzero((seconds[rows] > 0) | (invocations[rows] > 0))
            if len(inside):
                totals, shares = self.tasks[task], energy_j[inside] / (unshared_j[rows].sum() or 1)
                totals.first = totals.first or curve.stamp(float(pieces.start_s[inside[0]]))
                totals.measured_s += float(seconds[inside].sum())
                totals.energy_j += float(energy_j[inside].sum())
                totals.variance_j2 += float(fit.variance_j2[task] * shares.sum() ** 2)
                totals.bias_j += float(fit.bias_j[task] * shares.sum())
                costs[inside, ERROR_J] = shares * math.sqrt(fit.variance_j2[task] + fit.bias_j[task] ** 2)
                ticks = seconds[inside] / (self.period_s or math.inf)
                charges.append(Charges(task, pieces.spans[inside], invocations[inside], energy_j[inside], ticks))
        return charges

    def _add_to_total(self, curve: Curve, pieces: Pieces, start_s: float, end_s: float) -> None:
        inside = pieces.duration_s > 0
        if inside.any():
            moments_s = np.array([start_s, pieces.start_s[inside].min(), pieces.end_s[inside].max(), end_s])
            before_j, during_j, after_j = np.diff(curve.energy_j(moments_s)).tolist()
            self.total_j += during_j if self._trailing_j is None else self._trailing_j + before_j + during_j
            self._trailing_j = after_j
            tail_s, starts_s = moments_s[2] + AFTER_WORK_S, pieces.spans["start_s"]
            if (
                tail_s[1] < min(curve.tick_s[-1], starts_s[starts_s >= moments_s[2]].min(initial=math.inf))
                and not np.isinf(pieces.spans["end_s"]).any()
            ):
                self.after_work_w = float(np.ptp(curve.energy_j(tail_s)) / np.ptp(tail_s))
        elif self._trailing_j is not None:
            self._trailing_j += float(np.ptp(curve.energy_j(np.array([start_s, end_s]))))


def _joined(parts: list[Rows]) -> Rows:
    return parts[0] if len(parts) == 1 else np.concatenate(parts)
