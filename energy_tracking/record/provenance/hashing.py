"""SHA-256 of model state and predictions: names, dtypes, shapes and bytes, wherever and however they are stored."""

from __future__ import annotations

import re
import sys
from collections.abc import Iterable, Iterator, Mapping, Set
from typing import Any

import numpy as np

from energy_tracking.record.provenance import digests
from energy_tracking.record.provenance.digests import Part

CHUNK_BYTES = 16 * 2**20  # the most that is copied off the device at once. The largest models' hashes depend on it
_COMPILED = "_orig_mod"  # what torch.compile adds to the names of a module's state


class WeightsAbsent(Exception):
    """A hash would be the same for any weights. The message is the cause, as a clause."""


def hash_value(value: Any) -> str:
    """Of a module, a tensor, an array, a plain value, or containers of those."""
    return digests.of_stream(_parts(value))


def hash_state(state: Any) -> str:
    """Of the `state` option, which may also be a function that gives the state."""
    state = state() if callable(state) and not hasattr(state, "state_dict") else state
    if not _is_sharded(state):  # of which a rank may hold nothing
        state = state.state_dict() if callable(getattr(state, "state_dict", None)) else state
        state = list(state) if isinstance(state, Iterator) else state
        _refuse_emptied(state)
    return digests.of_state(list(_parts(state)))


def _refuse_emptied(state: Any) -> None:
    """Offloading leaves `torch.empty(0)` in a weight's place. So do some models, to know their own device."""
    named = state.items() if isinstance(state, Mapping) else enumerate(state) if isinstance(state, list | tuple) else ()
    emptied = {name: _is_emptied(value) for name, value in named}
    if emptied and (all(emptied.values()) or any(str(name).endswith("weight") for name in emptied if emptied[name])):
        raise WeightsAbsent("its weights are empty tensors, as offloading leaves them")


def _is_emptied(value: Any) -> bool:
    torch = sys.modules.get("torch")
    plain = torch and type(value) in (torch.Tensor, torch.nn.Parameter) and not value.is_nested
    return bool(plain) and value.shape == (0,) and not hasattr(value, "ds_tensor")


def _label(*words: object) -> bytes:
    # With its length, so that no two different values give the same stream of bytes.
    text = " ".join(map(str, words)).encode(errors="backslashreplace")
    return b"%d:%s" % (len(text), text)


def _parts(value: Any) -> Iterator[Part]:
    torch = sys.modules.get("torch")
    if isinstance(value, np.generic):
        value = value.item()
    if value is None or isinstance(value, bool | int | float | complex | str | bytes):
        yield _label(repr(value))
    elif torch and isinstance(value, torch.Tensor):
        yield from _tensor_parts(value, torch)
    elif _is_sharded(value):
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


def _is_sharded(value: Any) -> bool:
    """Whether its parameters lead to this rank's shards. FSDP's `state_dict` would gather, and ZeRO-3's is empty."""
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(value, torch.nn.Module):
        return False
    wrapper = getattr(sys.modules.get("torch.distributed.fsdp"), "FullyShardedDataParallel", ())
    flattened = any(isinstance(part, wrapper) or hasattr(part, "_flat_param") for part in value.modules())
    return flattened or any(hasattr(parameter, "ds_tensor") for parameter in value.parameters())


def _name(key: object) -> str:
    return ".".join(part for part in key.split(".") if part != _COMPILED) if isinstance(key, str) else f"<{key!r}>"


def _fields(value: Any) -> dict[str, Any]:
    names = [*getattr(value, "__dict__", ()), *getattr(value, "__slots__", ())]
    return {name: getattr(value, name) for name in names if not name.startswith("__") and hasattr(value, name)}


def _array_parts(array: np.ndarray[Any, Any]) -> Iterator[Part]:
    yield _label("array", array.dtype, array.shape)
    if array.dtype.hasobject:
        yield from _parts(array.tolist())
    else:
        yield from _chunks(array, array.itemsize)


def _tensor_parts(tensor: Any, torch: Any) -> Iterator[Part]:
    if isinstance(tensor, torch.nn.parameter.UninitializedTensorMixin):
        yield _label("uninitialised")
        return
    if (shard := getattr(tensor, "ds_tensor", None)) is not None:  # DeepSpeed's ZeRO-3
        if getattr(shard, "final_location", None) == "nvme":
            raise WeightsAbsent("DeepSpeed has offloaded its weights to disk")
        tensor = shard
    tensor = tensor.detach()
    if tensor.is_nested:
        yield from _parts(tensor.unbind())
    elif hasattr(tensor, "to_local"):  # sharded: this rank's part, as gathering it is a collective
        yield from _parts(tensor.to_local())
    elif hasattr(tensor, "__tensor_flatten__"):  # made of other tensors, as torchao's quantized ones are
        yield _label(type(tensor).__name__, tensor.dtype, tuple(tensor.shape))
        yield from _parts({name: getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]})
    elif tensor.is_meta:
        raise WeightsAbsent("some of its tensors are on the meta device, as offloading leaves them")
    elif tensor.is_quantized:
        yield from _parts([str(tensor.dtype), tensor.dequantize()])
    elif tensor.layout != torch.strided:
        entries = tensor.to_sparse().coalesce()
        yield from _parts(["sparse", tuple(tensor.shape), entries.indices(), entries.values()])
    elif tensor.numel() and not tensor.untyped_storage().nbytes():
        raise WeightsAbsent("the memory of some of its tensors has been freed, as offloading does")
    else:
        yield _label("tensor", tensor.dtype, tuple(tensor.shape))
        yield from _chunks(tensor, tensor.element_size())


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
