"""SHA-256 of model state and predictions: names, dtypes, shapes and bytes, wherever and however they are stored."""

from __future__ import annotations

import hashlib
import re
import sys
from collections.abc import Iterable, Iterator, Mapping, Set
from typing import Any

import numpy as np

CHUNK_BYTES = 16 * 2**20  # the most that is copied off the device at once
_COMPILED = "_orig_mod"  # what torch.compile adds to the names of a module's state


def hash_value(value: Any) -> str:
    """Of a module, a tensor, an array, a plain value, or containers of those."""
    digest = hashlib.sha256()
    for part in _parts(value):
        digest.update(part)
    return digest.hexdigest()


def hash_state(state: Any) -> str:
    """Of the `state` option, which may also be a function that gives the state."""
    return hash_value(state() if callable(state) and not hasattr(state, "state_dict") else state)


def _label(*words: object) -> bytes:
    # With its length, so that no two different values give the same stream of bytes.
    text = " ".join(map(str, words)).encode(errors="backslashreplace")
    return b"%d:%s" % (len(text), text)


def _parts(value: Any) -> Iterator[bytes]:
    torch = sys.modules.get("torch")
    if isinstance(value, np.generic):
        value = value.item()
    if value is None or isinstance(value, bool | int | float | complex | str | bytes):
        yield _label(repr(value))
    elif torch and isinstance(value, torch.Tensor):
        yield from _tensor_parts(value, torch)
    elif _is_flattened(value):
        yield from _parts(dict(value.named_parameters()) | dict(value.named_buffers()))
    elif callable(getattr(value, "state_dict", None)):
        yield from _parts(value.state_dict())
    elif isinstance(value, Mapping):
        yield _label("mapping", len(value))
        for name, key in sorted(((_name(key), key) for key in value), key=lambda pair: pair[0]):
            yield _label(name)
            yield from _parts(value[key])
    elif isinstance(value, Set):
        yield _label("set", *sorted(map(hash_value, value)))
    elif hasattr(value, "__array__"):
        yield from _array_parts(np.asarray(value))
    elif isinstance(value, Iterable):
        yield _label("[")
        for item in value:
            yield from _parts(item)
        yield _label("]")
    elif fields := _fields(value):
        yield _label(type(value).__qualname__)
        yield from _parts(fields)
    else:
        yield _label(re.sub(r" at 0x\w+", "", repr(value)))  # an address differs from run to run


def _is_flattened(value: Any) -> bool:
    """Under FullyShardedDataParallel, `state_dict` gathers the shards, and the parameters are this rank's alone."""
    fsdp = sys.modules.get("torch.distributed.fsdp")
    if fsdp is None or not isinstance(value, sys.modules["torch"].nn.Module):
        return False
    wrapper = fsdp.FullyShardedDataParallel
    return any(isinstance(part, wrapper) or hasattr(part, "_flat_param") for part in value.modules())


def _name(key: object) -> str:
    return ".".join(part for part in key.split(".") if part != _COMPILED) if isinstance(key, str) else f"<{key!r}>"


def _fields(value: Any) -> dict[str, Any]:
    names = [*getattr(value, "__dict__", ()), *getattr(value, "__slots__", ())]
    return {name: getattr(value, name) for name in names if not name.startswith("__") and hasattr(value, name)}


def _array_parts(array: np.ndarray[Any, Any]) -> Iterator[bytes]:
    yield _label("array", array.dtype, array.shape)
    if array.dtype.hasobject:
        yield from _parts(array.tolist())
    else:
        for chunk in _chunks(array, array.itemsize):
            yield chunk.tobytes()


def _tensor_parts(tensor: Any, torch: Any) -> Iterator[bytes]:
    if isinstance(tensor, torch.nn.parameter.UninitializedTensorMixin):
        yield _label("uninitialised")
        return
    tensor = tensor.detach()
    if tensor.is_nested:
        yield from _parts(tensor.unbind())
    elif hasattr(tensor, "to_local"):  # sharded: this rank's part, as gathering it is a collective
        yield from _parts(tensor.to_local())
    elif tensor.is_meta:
        yield _label("meta", tensor.dtype, tuple(tensor.shape))
    elif tensor.is_quantized:
        yield from _parts([str(tensor.dtype), tensor.dequantize()])
    elif tensor.layout != torch.strided:
        entries = tensor.to_sparse().coalesce()
        yield from _parts(["sparse", tuple(tensor.shape), entries.indices(), entries.values()])
    else:
        yield _label("tensor", tensor.dtype, tuple(tensor.shape))
        for chunk in _chunks(tensor, tensor.element_size()):
            dense = torch.empty(chunk.shape, dtype=chunk.dtype, device="cpu").copy_(chunk)
            yield dense.view(-1).view(torch.uint8).numpy().tobytes()  # as bytes, since NumPy has no bfloat16


def _chunks(values: Any, item_bytes: int) -> Iterator[Any]:
    """Views of a tensor or array that cover it in row-major order, whatever its strides."""
    size_bytes = item_bytes * int(np.prod(values.shape))
    if size_bytes <= CHUNK_BYTES or not values.shape:
        yield from [values] if size_bytes else []
    elif (rows := CHUNK_BYTES * len(values) // size_bytes) == 0:
        for index in range(len(values)):
            yield from _chunks(values[index], item_bytes)
    else:
        for first in range(0, len(values), rows):
            yield values[first : first + rows]
