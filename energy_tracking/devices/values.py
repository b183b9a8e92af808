"""Turns what drivers and their tools say into numbers. Whatever is not plainly a number is missing, never 0."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

from energy_tracking.errors import warn_once

Readings: TypeAlias = dict[str, Any]  # under the inventory's names, with what is missing left out


@dataclass(frozen=True)
class Units:
    """The ways in which vendors' tools write one kind of quantity, and the values that it can have."""

    sizes: Mapping[str, float]  # of each spelling, in our unit; "" is that of a bare number
    most: float = math.inf
    whole: bool = False


# The vendors' tools all mean powers of two, however they spell them.
_BYTES = {"b": 1, "kb": 2**10, "kib": 2**10, "mb": 2**20, "mib": 2**20, "gb": 2**30, "gib": 2**30}

COUNT = Units({"": 1})
PERCENT = Units({"": 1, "%": 1}, most=100)
FAN_PERCENT = Units(PERCENT.sizes)  # of its rated speed, which it may pass
CELSIUS = Units({"": 1, "c": 1, "°c": 1})
WATTS = Units({"": 1, "w": 1, "mw": 1e-3, "uw": 1e-6})
MEGAHERTZ = Units({"": 1, "mhz": 1, "ghz": 1000})
BYTES = Units({"": 1, **_BYTES}, whole=True)
MEBIBYTES = Units({"": 2**20, **_BYTES}, whole=True)

_QUANTITY = re.compile(r"\(?([0-9]{1,20}(?:\.[0-9]+)?) ?([a-z%°]*)\)?")
_NOT_AVAILABLE = re.compile(
    r"|-|\[.*\]|n/a.*|none|unknown( error)?|not (supported|available|found)|insufficient permissions"
    r"|gpu (is lost|requires reset)"
)
_ALL_ONES = (2**16 - 1, 2**32 - 1, 2**64 - 1)


def number(value: object, units: Units = COUNT) -> float | None:
    """From 41, "41.5 W" or "(500Mhz)". A whole number stays an int."""
    if isinstance(value, str) and (match := _QUANTITY.fullmatch(value.strip().lower())):
        amount, unit = float(match[1]) if "." in match[1] else int(match[1]), match[2]
    elif isinstance(value, int | float) and not isinstance(value, bool):
        amount, unit = value, ""
    else:
        return None
    if unit not in units.sizes or not 0 <= amount <= min(units.most, _ALL_ONES[-1]):
        return None
    return round(amount * units.sizes[unit]) if units.whole else amount * units.sizes[unit]


def field(value: object, units: Units = COUNT) -> float | None:
    """A number from one of AMD's fixed-width fields, in which all ones mean that it is not available."""
    as_written = Units(dict.fromkeys(units.sizes, 1))
    return None if number(value, as_written) in _ALL_ONES else number(value, units)


def whole(value: object) -> int | None:
    amount = number(value)
    return amount if isinstance(amount, int) else None


def hexadecimal(value: object) -> int | None:
    return int(value, 16) if isinstance(value, str) and re.fullmatch(r"(0x)?[0-9a-f]+", value, re.I) else None


def text(value: object) -> str | None:
    return value.strip() if isinstance(value, str) and not _NOT_AVAILABLE.fullmatch(value.strip().lower()) else None


def divided(amount: float | None, by: float | None) -> float | None:
    return amount / by if amount is not None and by else None


def first(*values: Any) -> Any:
    """Unlike `or`, it keeps a reading of 0."""
    return next((value for value in values if value is not None), None)


def present(**readings: Any) -> Readings:
    return {name: value for name, value in readings.items() if value is not None}


def warn_unparsed(source: str, sample: str) -> None:
    warn_once(
        f"Some output of {source} could not be parsed ({sample.strip()[:80]!r}), so those readings are left out. "
        f"Run {source} yourself to see what it prints.",
        key=("unparsed", source),
    )
