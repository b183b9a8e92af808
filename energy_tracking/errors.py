"""What the package raises, and how it warns instead."""

from __future__ import annotations

import logging
import warnings
from collections.abc import Mapping
from typing import Any


class EnergyWarning(UserWarning):
    """A figure is missing or doubtful. The job runs on."""


class MeasurementError(RuntimeError):
    """No figure can be had. Raised only under `strict`."""


class InputError(ValueError):
    """A file, run or tool that the user named cannot be used. The command line shows the message and exits with 2."""


def no_figure(task: str, flags: Mapping[str, str]) -> MeasurementError:
    """The flags' messages give the cause and the remedy."""
    return MeasurementError(" ".join([f"{task!r} has no energy figure.", *flags.values()]))


class RepeatError(AssertionError):
    """Predictions or state that must repeat have changed. `result` holds the finished measurement."""

    def __init__(self, message: str, result: dict[str, Any] | None = None) -> None:
        super().__init__(message)
        self.result = result


_warned: set[object] = set()


def warn_once(message: str, key: object = None) -> None:
    """Warn the first time that `key`, by default the message, is seen."""
    key = message if key is None else key
    if key in _warned:
        return
    _warned.add(key)
    try:
        warnings.warn_explicit(message, EnergyWarning, "energy_tracking", 0)  # no line of source would help the reader
    except EnergyWarning:  # `-W error` must not turn a doubt into a crashed job
        logging.getLogger("energy_tracking").warning(message)


def absorb(error: Exception, doing: str, *, strict: bool = False) -> None:
    """Keep a failure of ours out of the user's job, unless they asked for it."""
    if strict:
        raise error
    warn_once(
        f"Energy tracking failed while {doing} ({type(error).__name__}: {error}). The job runs on, but figures may be "
        "missing. Pass strict=True to see the traceback.",
        key=(doing, type(error)),
    )
