"""How many samples a batch holds, where the user has not said."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator, Mapping
from typing import Any


def batch_size(batch: Any) -> float:
    """The first dimension on which all of the batch's parts agree. NaN, and no guess, if they do not."""
    sizes = set(_sizes(batch))
    return sizes.pop() if len(sizes) == 1 else math.nan


def _sizes(part: Any) -> Iterator[int]:
    if (shape := getattr(part, "shape", None)) is not None:
        yield from shape[:1]
    elif isinstance(part, Mapping):
        for item in part.values():
            yield from _sizes(item)
    elif isinstance(part, list | tuple):
        if part and (all(isinstance(item, str | bytes) for item in part) or _are_images(part)):
            yield len(part)
        else:
            for item in part:
                yield from _sizes(item)
    elif dataclasses.is_dataclass(part):
        yield from _sizes([getattr(part, field.name) for field in dataclasses.fields(part)])


def _are_images(items: list[Any] | tuple[Any, ...]) -> bool:
    # Detection models take a list of unstacked images, whose first dimension is their three colours.
    return all(getattr(item, "ndim", None) == 3 and len(item) == 3 for item in items)
