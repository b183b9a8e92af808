"""How many samples a batch holds, where the user has not said.

The loader is asked first, as shapes mislead: a batch may be (time, batch), or a list of unstacked samples. Loaders are
known by their attributes, so that neither torch nor Accelerate is imported.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

MOST_CHANNELS = 3  # of an unstacked image or clip
IMAGE_BATCH_DIMENSIONS = 4

Shape = tuple[int, ...]


class Batching(NamedTuple):
    """What a loader says of one of its batches. Each is None where it does not say."""

    samples: int | None = None
    full_size: int | None = None


def samples_in(batch: Any, loader: Any, index: int) -> float:
    """Count the samples in the batch that `loader` gave at place `index` of a pass. Give NaN where that is not known.

    `loader` may be a DataLoader, any other iterable or None. `batch` is None where the caller has not seen it.
    """
    samples, full_size = _ask_loader(loader, index)
    if samples is not None:
        return samples
    shapes = list(_shapes(batch))
    first = _shared_size(shapes, axis=0)
    if first is None:
        return math.nan
    if _stacks_samples(loader) or _is_tokenized(batch) or _only_first_axis_fits(shapes):
        return first
    return _size_within(full_size, first, _shared_size(shapes, axis=1))


def full_batch_size(loader: Any) -> int | None:
    """Give the samples in a batch of that loader's that is not short, or None if it does not say."""
    return _ask_loader(loader, 0).full_size


def full_batches(loader: Any) -> int:
    """Count the batches at the start of a pass that the loader knows to be full."""
    count = (length_of(getattr(loader, "batch_sampler", ())) or 1) - 1
    samples, full_size = _ask_loader(loader, max(0, count - 1))
    return count if samples is not None and samples == full_size else 0


def length_of(items: Any) -> int | None:
    """Give the length of a loader, a sampler or a data set, or None if it has none."""
    try:
        return len(items)
    except (TypeError, NotImplementedError):
        return None


def _ask_loader(loader: Any, index: int) -> Batching:
    sampler = getattr(loader, "batch_sampler", None)
    if sampler is None:  # with batch_size=None, the sampler itself may give lists of indices
        sampler = getattr(loader, "sampler", None)
    batching = _ask_sampler(sampler, index)
    if _iterates_as(loader) == "DataLoaderDispatcher" and loader.state.num_processes > 1 and batching.full_size:
        # Accelerate's first rank loads for all, and cuts the batches up.
        size = batching.full_size // loader.state.num_processes if loader.split_batches else batching.full_size
        return Batching(size if getattr(loader, "_drop_last", False) else None, size)
    return batching


def _ask_sampler(sampler: Any, index: int) -> Batching:
    kind = _iterates_as(sampler)
    if kind == "SkipBatchSampler":  # Accelerate's, for a pass that is resumed
        return _ask_sampler(sampler.batch_sampler, index + sampler.skip_batches)
    size = getattr(sampler, "batch_size", None)
    if not isinstance(size, int):
        return Batching()
    if kind == "BatchSamplerShard" and _iterates_as(sampler.batch_sampler) == "BatchSampler":
        size = size // sampler.num_processes if sampler.split_batches else size
        is_full = sampler.even_batches or sampler.drop_last  # Accelerate pads the last batch of each rank
        return Batching(size if is_full else None, size)
    if kind == "_IndexBatchSamplerWrapper":  # Lightning's, in predict
        return _ask_sampler(getattr(sampler, "_batch_sampler", None), index)
    if kind != "BatchSampler":
        return Batching(None, size)
    if sampler.drop_last or size == 1:
        return Batching(size, size)
    if (length := length_of(sampler.sampler)) is None:  # of a stream, where each worker may end on a short batch
        return Batching(None, size)
    left = length - index * size
    return Batching(min(left, size) if left > 0 else None, size)


def _iterates_as(iterable: Any) -> str:
    """Name the class whose `__iter__` this has. A subclass with its own may batch in any way."""
    method = getattr(type(iterable), "__iter__", None)
    return str(getattr(method, "__qualname__", "")).partition(".")[0]


def _stacks_samples(loader: Any) -> bool:
    """Tell whether the loader collates as torch does by default, which puts the samples along the first axis."""
    return getattr(getattr(loader, "collate_fn", None), "__name__", None) == "default_collate"


def _is_tokenized(batch: Any) -> bool:
    """Tell whether this is what Hugging Face's tokenizers give, which has a row for each sample."""
    return isinstance(batch, Mapping) and "input_ids" in batch and "attention_mask" in batch


def _only_first_axis_fits(shapes: list[Shape]) -> bool:
    """Tell whether parts that share their first axis can have their samples along no other."""
    dimensions = {len(shape) for shape in shapes}
    if max(dimensions) >= IMAGE_BATCH_DIMENSIONS:
        return True
    may_be_unstacked = len(dimensions) == 1 and shapes[0][0] <= MOST_CHANNELS
    second_sizes = {shape[1:2] for shape in shapes}
    return len(second_sizes) > 1 and not may_be_unstacked


def _size_within(full_size: int | None, first: int, second: int | None) -> float:
    """Choose between the sizes of the first two axes, by what a full batch holds."""
    if full_size is None:
        return math.nan
    if first == full_size or (first > full_size and second == full_size):
        return full_size
    if second is not None and min(first, second) < full_size < max(first, second):
        return min(first, second) if min(first, second) > MOST_CHANNELS else math.nan
    return math.nan


def _shared_size(shapes: list[Shape], axis: int) -> int | None:
    sizes = {shape[axis] if axis < len(shape) else None for shape in shapes}
    return sizes.pop() if len(sizes) == 1 else None


def _shapes(part: Any) -> Iterator[Shape]:
    """Give the shape of each array in a batch. A list of texts counts as an array, and a scalar is left out."""
    if (shape := getattr(part, "shape", None)) is not None:
        if len(shape) > 0:
            yield tuple(shape)
    elif isinstance(part, Mapping):
        for item in part.values():
            yield from _shapes(item)
    elif isinstance(part, list | tuple):
        if part and all(isinstance(item, str | bytes) for item in part):
            yield (len(part),)
        else:
            for item in part:
                yield from _shapes(item)
    elif dataclasses.is_dataclass(part):
        yield from _shapes([getattr(part, field.name) for field in dataclasses.fields(part)])
