"""The options that every way in shares. `Options.checked` has each one's default and check."""

from __future__ import annotations

import difflib
import inspect
import math
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any, NamedTuple, TypeAlias, TypedDict, TypeVar, get_type_hints

from energy_tracking import packages
from energy_tracking.errors import warn_and_continue
from energy_tracking.units import singular

DeviceChoice: TypeAlias = int | str | Sequence[int | str] | None
TrackerChoice: TypeAlias = str | Sequence[str] | None
Samples: TypeAlias = float | Callable[..., float] | None
F = TypeVar("F", bound=Callable[..., Any])

USUAL_WAIT_S = 4.5  # the longest that an idle takes, unless its lengths are given
AUTO = "auto"
TRACKERS = ("mlflow", "wandb")
PCI_ADDRESS = re.compile(r"(?:([0-9a-f]{1,8}):)?([0-9a-f]{1,2}):([0-9a-f]{1,2})(?:\.[0-7])?", re.IGNORECASE)
_UUID = re.compile(r"(GPU|MIG)-[\w/-]+|[0-9a-f]{8}(-[0-9a-f]+){4}", re.IGNORECASE)
_DEVICE_CHOICES = (
    'a CUDA ordinal (0, "cuda:0"), a UUID ("GPU-..."), a PCI address ("0000:1A:00.0"), a list of those, "all" or '
    '"simulated", and with or in place of any of them "cpu"'
)

_ways_in_by_option: dict[str, set[str]] = {}  # of the options that only some take, as `lists_options` has seen them


class SharedKeywords(TypedDict, total=False):
    """For `tune`, which counts samples in a way of its own."""

    devices: DeviceChoice
    settle_s: float | None
    idle_s: float | None
    idle_w: float | None
    trackers: TrackerChoice
    run_id: str | None
    scope: str | None
    unit: str | None
    grams_co2_per_kwh: float | None
    price_per_kwh: float | None
    pue: float | None


class KeywordsButStrict(SharedKeywords, total=False):
    """For `measure`, which has a default of its own for `strict`."""

    samples: Samples
    state: Any


class Keywords(KeywordsButStrict, total=False):
    """The keywords of `Options.checked`, for type checkers and editors."""

    strict: bool


@dataclass(frozen=True)
class IdlePlan:
    """How a task gets its idle power. A length that is None is as short as the GPU allows."""

    settle_s: float | None = None
    idle_s: float | None = None
    idle_w: float | None = None
    waits: bool = True  # if not, idle power is taken from moments that happen to be quiet
    by_protocol: bool = False  # for `measure`, whose figures follow the published formula with no correction

    @property
    def measures(self) -> bool:
        return self.idle_s != 0 and self.idle_w is None

    @property
    def longest_wait_s(self) -> float:
        return (USUAL_WAIT_S if self.settle_s is None else self.settle_s) + (self.idle_s or 0)


@dataclass(frozen=True)
class Tariff:
    """The user's own rates, for carbon and cost."""

    grams_co2_per_kwh: float | None = None
    price_per_kwh: float | None = None
    pue: float | None = None

    @classmethod
    def checked(cls, **rates: float | None) -> Tariff | None:
        given = {name: check_amount(name, rate) for name, rate in rates.items() if rate is not None}
        if given.get("pue", 1) < 1:
            raise ValueError(
                f"pue={rates['pue']!r} is not valid. Give the site's power over its computers', 1 or more."
            )
        return cls(**given) if given else None


class PowerLimitOptions(NamedTuple):
    """What the user has asked of a Trainer call's power limit."""

    power_limit: float | str | None = None
    max_slowdown: float = 0.05

    @classmethod
    def checked(cls, power_limit: object, max_slowdown: object) -> PowerLimitOptions:
        slowdown = check_slowdown(max_slowdown)
        return cls(
            None if power_limit is None else AUTO if is_auto(power_limit) else watts("power_limit", power_limit),
            slowdown,
        )


@dataclass(frozen=True)
class Options:
    """The checked options of one way in."""

    devices: tuple[int | str, ...] | None
    idle: IdlePlan
    trackers: tuple[str, ...] | None
    run_id: str | None
    scope: str | None
    strict: bool
    samples: Samples
    state: Any
    tariff: Tariff | None = None
    unit: str | None = None

    @classmethod
    def checked(
        cls,
        *,
        devices: DeviceChoice = None,
        settle_s: float | None = None,
        idle_s: float | None = None,
        idle_w: float | None = None,
        trackers: TrackerChoice = None,
        run_id: str | None = None,
        scope: str | None = None,
        strict: bool = False,
        samples: Samples = None,
        unit: str | None = None,
        state: Any = None,
        grams_co2_per_kwh: float | None = None,
        price_per_kwh: float | None = None,
        pue: float | None = None,
        **unknown: object,
    ) -> Options:
        """Refuse a wrong option as it is given. The manual's table is generated from these lines.

        Args:
            devices: Which GPUs to measure. By default, those that the job uses.
            settle_s: How long the GPU rests before idle power is measured. By default, as long as it needs.
            idle_s: How long idle power is measured. With 0 it is not, and there are no figures above idle.
            idle_w: Each GPU's known idle power, in place of measuring it.
            trackers: A list from "mlflow" and "wandb". An empty one logs nowhere.
            run_id: The MLflow run to log to.
            scope: Your own sentence on what the figures cover.
            strict: Raise, and not warn, if there is no figure or if outputs that must repeat have changed.
            samples: The samples in a call: a number, or a function of its arguments. A callback counts them itself.
            unit: What a sample is, such as "token".
            state: The module or tensors to hash, or False. A callback hashes its model.
            grams_co2_per_kwh: Your grid's rate, for the run's carbon.
            price_per_kwh: Your price, for the run's cost.
            pue: Your site's power usage effectiveness, such as 1.2. It multiplies carbon, cost and every kWh.
        """
        if unknown:
            raise TypeError(_no_such_option(next(iter(unknown))))
        if devices is None:
            devices = setting("ENERGY_TRACKING_DEVICES") or None
        if samples is not None and not callable(samples):
            check_amount("samples", samples)
        if state is True or (isinstance(state, str | int | float) and state is not False):
            raise TypeError(
                f"state={state!r} is not valid. Give a module, tensors, a function returning them, or False."
            )
        options = cls(
            devices=None if devices is None else _devices(devices),
            idle=IdlePlan(
                None if settle_s is None else check_amount("settle_s", settle_s),
                None if idle_s is None else check_amount("idle_s", idle_s),
                None if idle_w is None else check_amount("idle_w", idle_w),
            ),
            trackers=None if trackers is None else _trackers(trackers),
            run_id=check_text("run_id", run_id),
            scope=check_text("scope", scope),
            strict=check_switch("strict", strict),
            samples=samples,
            state=list(state) if isinstance(state, Iterator) else state,  # it is hashed twice
            tariff=Tariff.checked(grams_co2_per_kwh=grams_co2_per_kwh, price_per_kwh=price_per_kwh, pue=pue),
            unit=_unit(check_text("unit", unit)),
        )
        if options.run_id and not options.uses("mlflow"):
            raise ValueError('run_id names an MLflow run, but trackers leaves out "mlflow". Drop one of the two.')
        if options.run_id:
            packages.require("run_id", "mlflow")
        return options

    @property
    def has_state(self) -> bool:
        return self.state is not None and self.state is not False

    @property
    def logs(self) -> bool:
        return self.trackers != ()

    def uses(self, tracker: str) -> bool:
        return self.trackers is None or tracker in self.trackers


def lists_options(function: F) -> F:
    """Spell out `**options` in the signature, with the defaults, for `help` and for parsers such as LightningCLI's."""
    shared, signature = inspect.signature(Options.checked).parameters, inspect.signature(function)
    own = {name: each for name, each in signature.parameters.items() if each.kind is not each.VAR_KEYWORD}
    added = [each for name, each in shared.items() if name not in own and each.kind is each.KEYWORD_ONLY]
    for name in own.keys() - shared.keys() - {"self"}:
        _ways_in_by_option.setdefault(name, set()).add(function.__qualname__.removesuffix(".__init__"))
    types = get_type_hints(Keywords)  # resolved here, as the function's module need not import them
    function.__annotations__ = {
        name: hint for name, hint in function.__annotations__.items() if name in (*own, "return")
    } | {each.name: types[each.name] for each in added}
    parameters = [*own.values(), *(each.replace(annotation=types[each.name]) for each in added)]
    vars(function)["__signature__"] = signature.replace(parameters=parameters)
    return function


def count_samples(options: Options, args: Sequence[Any], kwargs: Mapping[str, Any]) -> float:
    """What the `samples` option gives for one call. NaN if it gives nothing."""
    samples = options.samples
    if not callable(samples):
        return math.nan if samples is None else samples
    try:
        return check_amount("samples", float(samples(*args, **kwargs)))
    except Exception as error:
        warn_and_continue(error, "calling the samples function", strict=options.strict)
        return math.nan


def setting(variable: str) -> str:
    """Without the space that `set X=1 && ...` leaves, or the carriage return of an env file from Windows."""
    return os.environ.get(variable, "").strip()


def is_disabled() -> bool:
    return setting("ENERGY_TRACKING_DISABLED").lower() in ("1", "true", "yes", "on")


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


def is_auto(value: object) -> bool:
    return isinstance(value, str) and value.strip().lower() == AUTO


def watts(name: str, value: object) -> float:
    try:
        return check_amount(name, float(value.strip().rstrip("Ww")) if isinstance(value, str) else value)
    except (TypeError, ValueError):
        raise ValueError(f'{name}={value!r} is not valid. Give watts, or "auto".') from None


def check_slowdown(share: object) -> float:
    if (checked := check_amount("max_slowdown", share)) >= 1:
        raise ValueError(f"max_slowdown={share!r} is not valid. Give a share under 1, such as 0.05 for 5%.")
    return checked


def _no_such_option(name: str) -> str:
    """Word the refusal of a keyword, with the real option that is nearest to it."""
    shared = list(Keywords.__annotations__)
    refusal = f"Got an unexpected keyword argument {name!r}."
    if name in _ways_in_by_option:
        return f"{refusal} It is an option of {', '.join(sorted(_ways_in_by_option[name]))}, and not of this."
    if nearest := difflib.get_close_matches(name.lower(), shared, n=1):
        return f"{refusal} Did you mean {nearest[0]!r}?"
    if nearest := difflib.get_close_matches(name.lower(), list(_ways_in_by_option), n=1):
        ways_in = ", ".join(sorted(_ways_in_by_option[nearest[0]]))
        return f"{refusal} Did you mean {nearest[0]!r}, an option of {ways_in}?"
    return f"{refusal} The options that all share are {', '.join(shared)}."


def _entries(choice: object) -> list[str]:
    """Of a list, or of text with commas."""
    entries = choice.split(",") if isinstance(choice, str) else choice if isinstance(choice, Sequence) else [choice]
    return [text for entry in entries if (text := str(entry).strip())]


def _devices(choice: object) -> tuple[int | str, ...] | None:
    texts = [
        text if _UUID.fullmatch(text) or PCI_ADDRESS.fullmatch(text) else text.lower() for text in _entries(choice)
    ]
    if texts == ["cuda"]:  # torch's word for its current device, which is the default here too
        return None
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
    names = [name.lower() for name in _entries(choice)]
    if any(name not in TRACKERS for name in names) or (isinstance(choice, str) and not names):
        raise ValueError(f"trackers={choice!r} is not valid. Give a list from {list(TRACKERS)}, or [] to log nowhere.")
    packages.require(f"trackers={names}", *names)
    return tuple(dict.fromkeys(names))


def _unit(word: str | None) -> str | None:
    """Give it in the singular, so that "Queries" is the same unit as "query"."""
    return word and singular(word.strip().lower())
