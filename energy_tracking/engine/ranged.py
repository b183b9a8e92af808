"""Probes and calls that also mark NVTX ranges. Only under a profiler are any made, so the plain ones pay nothing."""

from __future__ import annotations

from collections.abc import Sequence

from typing_extensions import override

from energy_tracking.recorder import ranges
from energy_tracking.recorder.account import Account
from energy_tracking.recorder.calls import Call, Gate, Probe
from energy_tracking.recorder.timeline import Tally, Timeline


def new_probe(gate: Gate, timelines: Sequence[Timeline], task: int, name: str) -> Probe:
    if marks := ranges.current():
        return _RangedProbe(gate, timelines, task, name, marks)
    return Probe(gate, timelines, task)


class _RangedProbe(Probe):
    def __init__(self, gate: Gate, timelines: Sequence[Timeline], task: int, name: str, marks: ranges.Ranges) -> None:
        super().__init__(gate, timelines, task)
        self.name, self._marks = name, marks

    @override
    def begin(self) -> Call | None:
        call = super().begin()
        return call and _RangedCall(call, self._marks, self.name)


class _RangedCall(Call):
    """Wraps a call, and marks outside its lock: nsys takes seconds to end a capture."""

    def __init__(self, call: Call, marks: ranges.Ranges, name: str) -> None:
        self._call, self._marks, self._range = call, marks, marks.begin(name)

    @override
    def attach(self, handle: object, account: Account | None) -> None:
        self._call.attach(handle, account)

    @override
    def charge_to(self, account: Account | None) -> None:
        self._call.charge_to(account)

    @override
    def end(self, tally: Tally) -> None:
        self._call.end(tally)
        self._marks.end(self._range)

    @override
    def lap(self, tally: Tally) -> None:
        self._call.lap(tally)
        self._go_on_as(self._range.task)

    @override
    def hand_over(self, tally: Tally, successor: Probe) -> None:
        assert isinstance(successor, _RangedProbe)
        self._call.hand_over(tally, successor)
        self._go_on_as(successor.name)

    @override
    def cancel(self) -> None:
        self._call.cancel()
        self._marks.cancel(self._range)

    def _go_on_as(self, name: str) -> None:
        self._marks.end(self._range)
        self._range = self._marks.begin(name)
