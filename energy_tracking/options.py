"""The options that all three ways in share, checked once, when they are given."""

from __future__ import annotations

import importlib.util
import math
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any, TypeAlias

from energy_tracking.errors import absorb

DeviceChoice: TypeAlias = int | str | Sequence[int | str] | None
TrackerChoice: TypeAlias = str | Sequence[str] | None
Samples: TypeAlias = float | Callable[..., float] | None

SETTLE_S = 3.0
IDLE_S = 3.0
TRACKERS = ("mlflow", "wandb")
PCI_ADDRESS = re.compile(r"(?:([0-9a-f]{1,8}):)?([0-9a-f]{1,2}):([0-9a-f]{1,2})(?:\.[0-7])?", re.IGNORECASE)
_UUID = re.compile(r"(GPU|MIG)-[\w/-]+|[0-9a-f]{8}(-[0-9a-f]+){4}", re.IGNORECASE)
_DEVICE_CHOICES = (
    'a CUDA ordinal (0, "cuda:0"), a UUID ("GPU-..."), a PCI address ("0000:1A:00.0"), a list of those, "all" or '
    '"simulated", and with or in place of any of them "cpu"'
)


@dataclass(frozen=True)
class IdlePlan:
    settle_s: float = SETTLE_S
    idle_s: float = IDLE_S
    idle_w: float | None = None

    @property
    def measures(self) -> bool:
        return self.idle_s > 0 and self.idle_w is None


@dataclass(frozen=True)
class Tariff:
    """The user's own rates, for carbon and cost."""

    grams_co2_per_kwh: float | None = None
    price_per_kwh: float | None = None
    pue: float | None = None


@dataclass(frozen=True)
class Options:
    devices: tuple[int | str, ...] | None
    idle: IdlePlan
    trackers: tuple[str, ...] | None
    run_id: str | None
    scope: str | None
    strict: bool
    samples: Samples
    state: Any
    tariff: Tariff | None = None

    @classmethod
    def checked(
        cls,
        *,
        devices: DeviceChoice,
        settle_s: float,
        idle_s: float,
        idle_w: float | None,
        trackers: TrackerChoice,
        run_id: str | None,
        scope: str | None,
        strict: bool,
        samples: Samples,
        state: Any,
        grams_co2_per_kwh: float | None = None,
        price_per_kwh: float | None = None,
        pue: float | None = None,
    ) -> Options:
        if devices is None:
            devices = os.environ.get("ENERGY_TRACKING_DEVICES") or None
        if samples is not None and not callable(samples):
            check_amount("samples", samples)
        if state is True or (isinstance(state, str | int | float) and state is not False):
            raise TypeError(
                f"state={state!r} is not valid. Give a module, tensors, a function returning them, or False."
            )
        options = cls(
            devices=None if devices is None else _devices(devices),
            idle=IdlePlan(
                check_amount("settle_s", settle_s),
                check_amount("idle_s", idle_s),
                None if idle_w is None else check_amount("idle_w", idle_w),
            ),
            trackers=None if trackers is None else _trackers(trackers),
            run_id=check_text("run_id", run_id),
            scope=check_text("scope", scope),
            strict=check_switch("strict", strict),
            samples=samples,
            state=list(state) if isinstance(state, Iterator) else state,  # it is hashed twice
            tariff=_tariff(grams_co2_per_kwh=grams_co2_per_kwh, price_per_kwh=price_per_kwh, pue=pue),
        )
        if options.run_id and not options.uses("mlflow"):
            raise ValueError('run_id names an MLflow run, but trackers leaves out "mlflow". Drop one of the two.')
        return options

    @property
    def has_state(self) -> bool:
        return self.state is not None and self.state is not False

    @property
    def logs(self) -> bool:
        return self.trackers != ()

    def uses(self, tracker: str) -> bool:
        return self.trackers is None or tracker in self.trackers


def count_samples(options: Options, args: Sequence[Any], kwargs: Mapping[str, Any]) -> float:
    """What the `samples` option gives for one call. NaN if it gives nothing."""
    samples = options.samples
    if not callable(samples):
        return math.nan if samples is None else samples
    try:
        return check_amount("samples", float(samples(*args, **kwargs)))
    except Exception as error:
        absorb(error, "calling the samples function", strict=options.strict)
        return math.nan


def is_disabled() -> bool:
    return os.environ.get("ENERGY_TRACKING_DISABLED", "").lower() in ("1", "true", "yes", "on")


def check_amount(name: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{name}={value!r} is not valid. Give a number, 0 or more.")
    if not 0 <= float(value) < math.inf:
        raise ValueError(f"{name}={value!r} is not valid. Give a finite number, 0 or more.")
    return float(value)


def check_count(name: str, value: object) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < 1:
        raise ValueError(f"{name}={value!r} is not valid. Give a whole number, 1 or more.")
    return int(value)


def check_text(name: str, value: object) -> str | None:
    if value is not None and not (isinstance(value, str) and value.strip()):
        raise ValueError(f"{name}={value!r} is not valid. Give some text, or None.")
    return value


def check_switch(name: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise TypeError(f"{name}={value!r} is not valid. Give True or False.")
    return value


def check_function(name: str, value: Callable[[Any], object] | None) -> Callable[[Any], object] | None:
    if value is not None and not callable(value):
        raise TypeError(f"{name}={value!r} is not valid. Give a function of the call's result, or None.")
    return value


def _devices(choice: object) -> tuple[int | str, ...]:
    entries = choice.split(",") if isinstance(choice, str) else choice if isinstance(choice, Sequence) else [choice]
    texts = [str(entry).strip() for entry in entries]
    host, texts = ("cpu",) * ("cpu" in texts), [text for text in texts if text != "cpu"]
    if texts in (["all"], ["simulated"]) or (host and not texts):
        return (*texts, *host)
    names = [text.removeprefix("cuda:") for text in texts]
    if not names or not all(name.isdecimal() or _UUID.fullmatch(name) or PCI_ADDRESS.fullmatch(name) for name in names):
        raise ValueError(
            f"devices={choice!r} is not valid. Give {_DEVICE_CHOICES}, here or in ENERGY_TRACKING_DEVICES."
        )
    return (*(int(name) if name.isdecimal() else name for name in names), *host)


def _trackers(choice: object) -> tuple[str, ...]:
    names = [choice] if isinstance(choice, str) else choice
    if not isinstance(names, Sequence) or any(name not in TRACKERS for name in names):
        raise ValueError(f"trackers={choice!r} is not valid. Give a list from {list(TRACKERS)}, or [] to log nowhere.")
    if "wandb" in names and importlib.util.find_spec("wandb") is None:
        raise ValueError('trackers names "wandb", which is not installed. Run: pip install "energy-tracking[wandb]"')
    return tuple(dict.fromkeys(names))


def _tariff(**rates: float | None) -> Tariff | None:
    given = {name: check_amount(name, rate) for name, rate in rates.items() if rate is not None}
    if given.get("pue", 1) < 1:
        raise ValueError(f"pue={rates['pue']!r} is not valid. Give the site's power over its computers', 1 or more.")
    return Tariff(**given) if given else None
