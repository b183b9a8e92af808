"""Counts the samples in a Lightning step, which may draw on several loaders, or take several batches from one."""

from __future__ import annotations

import inspect
import math
from collections.abc import Iterator, Mapping
from typing import Any

from energy_tracking.integrations.batches import length_of, samples_in

_UNSEEN = object()  # in place of a loader's part of a batch


class BatchCounter:
    """Counts the steps of one pass over a loop's loaders."""

    def __init__(self, loaders: Any, step: Any) -> None:
        """`loaders` is one loader, or lists and dicts of them. `step` is the module's method that takes the batches."""
        self._loaders = loaders
        self._each_loader = [loader for loader, _ in _paired(loaders, None)]
        self._step_fetches = "dataloader_iter" in inspect.signature(step).parameters
        self._last_index = -1
        self._first_index = 0  # the Trainer's number for the loaders' first batch

    def resume_at(self, index: int) -> None:
        """Note that the Trainer numbers this pass from its middle, though a loader with no state begins anew."""
        is_restored = all(hasattr(loader, "load_state_dict") for loader in self._each_loader)
        self._first_index = 0 if is_restored or self._step_fetches else index

    def count(self, batch: Any, index: int, loader_index: int | None = None) -> float:
        """Count the samples of the step that ended on this batch. `loader_index` is for loaders that take turns."""
        if loader_index is not None:
            if self._step_fetches:  # it may have gone on from one loader to the next
                return math.nan
            is_known = loader_index < len(self._each_loader)
            return samples_in(batch, self._each_loader[loader_index] if is_known else None, index)
        if not self._step_fetches:
            return self._in_all_loaders(batch, index - self._first_index)
        # The Trainer shows only the last of the batches that the step took.
        taken, self._last_index = range(self._last_index + 1, index + 1), index
        return math.fsum(self._in_all_loaders(batch if each == index else None, each) for each in taken)

    def _in_all_loaders(self, batch: Any, index: int) -> float:
        if len(self._each_loader) == 1:
            return samples_in(batch, self._each_loader[0], index)
        samples = 0.0
        for loader, part in _paired(self._loaders, batch):
            if part is None:  # the shorter loader has run out
                continue
            length = length_of(loader)
            if length is None or index < length:
                samples += samples_in(None if part is _UNSEEN else part, loader, index)
            elif part is _UNSEEN:
                return math.nan
            else:  # the shorter loader has begun again
                samples += samples_in(part, loader, index % length)
        return samples


def _paired(loaders: Any, batch: Any) -> Iterator[tuple[Any, Any]]:
    """Give each loader with its part of the batch, which has their layout unless a hook has rearranged it."""
    if isinstance(loaders, Mapping):
        for key, loader in loaders.items():
            yield from _paired(loader, batch.get(key, _UNSEEN) if isinstance(batch, Mapping) else _UNSEEN)
    elif isinstance(loaders, list | tuple):
        fits = isinstance(batch, list | tuple) and len(batch) == len(loaders)
        for place, loader in enumerate(loaders):
            yield from _paired(loader, batch[place] if fits else _UNSEEN)
    else:
        yield loaders, batch
