"""Raises a flag on a figure, and says what a set of flags comes to. `flag_table.py` lists them all."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import NamedTuple, TypeAlias

from energy_tracking.analysis.flag_table import NOTES, REMEDIES, Remedy

Flags: TypeAlias = dict[str, str]  # a flag's name, and its message

_REMEDY_OF = {name: remedy for remedy in REMEDIES for name in remedy.flags}
_KINDS = NOTES | {name: remedy.flags[name] for name, remedy in _REMEDY_OF.items()}
_UNKNOWN = Remedy("Upgrade energy-tracking", "Upgrade energy-tracking, as a later release raised this.", {})


class Doubt(NamedTuple):
    """Those of a run's flags that one remedy would lift."""

    title: str
    advice: str
    causes: dict[str, str]  # by flag

    @property
    def spoils(self) -> bool:
        return bool(spoiling(self.causes))

    def __str__(self) -> str:
        return " ".join([*self.causes.values(), self.advice])


def flag(name: str, **details: object) -> Flags:
    """Give the flag with its message: the cause in this run's numbers, and then the remedy."""
    cause = _KINDS[name].cause.format(**details).strip()
    return {name: cause if name in NOTES else f"{cause} {_REMEDY_OF[name].advice}"}


def spoiling(names: Iterable[str]) -> list[str]:
    """Pick those that spoil a figure. One from a later release might, so it counts."""
    return [name for name in names if name not in _KINDS or _KINDS[name].spoils]


def quality_of(names: Iterable[str]) -> str:
    """Give "ok", or else the flags that are doubts, joined by commas."""
    return ",".join(sorted(name for name in names if name not in NOTES)) or "ok"


def notes(flags: Mapping[str, str]) -> Flags:
    """Pick those that are no doubt, and only say what the figures cover."""
    return {name: message for name, message in flags.items() if name in NOTES}


def doubts(flags: Mapping[str, str]) -> list[Doubt]:
    """Group the doubts by their remedy. Those that spoil the figures come first."""
    by_title: dict[str, Doubt] = {}
    for name, message in flags.items():
        if name not in NOTES:
            remedy = _REMEDY_OF.get(name, _UNKNOWN)
            doubt = by_title.setdefault(remedy.title, Doubt(remedy.title, remedy.advice, {}))
            doubt.causes[name] = message.removesuffix(f" {remedy.advice}")
    return sorted(by_title.values(), key=lambda doubt: not doubt.spoils)
