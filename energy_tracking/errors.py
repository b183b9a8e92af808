"""What the package raises, how it warns instead, and where its debug log goes."""

from __future__ import annotations

import contextlib
import logging
import os
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

LOG_LEVELS = ("debug", "info", "warning", "error")
LOG_FORMAT = "%(asctime)s %(name)s [%(process)d %(threadName)s] %(message)s"

log = logging.getLogger(__name__)


class EnergyWarning(UserWarning):
    """A figure is missing or doubtful. The job runs on."""


class MeasurementError(RuntimeError):
    """No figure can be had. Raised only under `strict`, or for a budget."""


class InputError(ValueError):
    """A file, run or tool that the user named cannot be used. The command line shows the message and exits with 2."""


class MissingPackageError(ModuleNotFoundError, InputError):
    """A feature needs a package that is not installed. The message says what to install."""


class LimitError(ValueError):
    """A power limit is outside the GPU's range. Like any wrong option, it stops the job."""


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
    warn(message)


def warn(message: str) -> None:
    try:
        warnings.warn_explicit(message, EnergyWarning, "energy_tracking", 0)  # no line of source would help the reader
    except EnergyWarning:  # `-W error` must not turn a doubt into a crashed job
        log.warning(message)


def warn_and_continue(error: Exception, doing: str, *, strict: bool = False) -> None:
    """Keep a failure of ours out of the user's job, unless they asked for it."""
    if strict:
        raise error
    log.debug("Absorbed an error while %s", doing, exc_info=error)
    if isinstance(error, MissingPackageError):  # no failure, and its message says all
        return warn_once(str(error))
    warn_once(
        f"Energy tracking failed while {doing} ({type(error).__name__}: {error}). The job runs on, but figures may be "
        "missing. Set ENERGY_TRACKING_LOG=debug to see the traceback.",
        key=(doing, type(error)),
    )


@contextlib.contextmanager
def surviving(doing: str, *, strict: bool = False) -> Iterator[None]:
    """Run a block whose failure is only a warning. On a call's own path, a plain `try` is cheaper."""
    try:
        yield
    except Exception as error:
        warn_and_continue(error, doing, strict=strict)


def configure_logging() -> None:
    """Without ENERGY_TRACKING_LOG, the package's loggers follow the job's own configuration."""
    level = os.environ.get("ENERGY_TRACKING_LOG", "").strip().lower()
    if level in LOG_LEVELS:
        package, handler = logging.getLogger("energy_tracking"), logging.StreamHandler()
        handler.setFormatter(logging.Formatter(LOG_FORMAT))
        package.addHandler(handler)
        package.setLevel(level.upper())
        package.propagate = False  # or a job that logs to stderr too would show each line twice
    elif level:
        warn_once(f"ENERGY_TRACKING_LOG={level!r} is ignored. Give one of {', '.join(LOG_LEVELS)}.")
