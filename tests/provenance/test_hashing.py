import dataclasses
import hashlib

import numpy as np
import pytest
import torch

from energy_tracking.provenance import hashing
from energy_tracking.provenance.hashing import hash_state, hash_value


def grid(dtype=torch.float32):
    return torch.arange(24).reshape(4, 6).to(dtype)


def model():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.BatchNorm1d(3), torch.nn.Linear(3, 3))


@dataclasses.dataclass
class Output:
    logits: torch.Tensor


def test_the_digest_is_sha256_over_name_dtype_shape_and_bytes():
    stream = b"9:mapping 1" + b"1:w" + b"23:tensor torch.int16 (2,)" + b"\x01\x00\x02\x00"
    assert hash_value({"w": torch.tensor([1, 2], dtype=torch.int16)}) == hashlib.sha256(stream).hexdigest()


def test_every_difference_changes_the_hash():
    values = [
        *(grid(dtype) for dtype in (torch.float32, torch.bfloat16, torch.float16, torch.bool, torch.complex64)),
        *(grid(torch.bfloat16) + 1, grid().view(torch.int32), grid().reshape(6, 4), grid().T),
        *(grid().to_sparse(), (grid() * 2).to_sparse(), grid().T.to_sparse()),
        *(torch.empty(0), torch.empty(0, 3), torch.empty(0, dtype=torch.int8), torch.tensor(0.0), torch.zeros(1)),
        *({"a": grid()}, {"b": grid()}, [grid()], [[1], 2], [1, [2]], ["ab", "c"], ["a", "bc"], None, "None"),
        *(np.zeros(3), np.zeros(3, np.int64), np.array(["a"], object), np.array(["b"], object)),
        *(Output(grid()), Output(grid() + 1), {1, 2}, {1, 3}),
    ]
    assert len({hash_value(value) for value in values}) == len(values)


@pytest.mark.parametrize("chunk_bytes", [1, 10, 50, 2**20])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_neither_strides_nor_chunks_matter(dtype, chunk_bytes, monkeypatch):
    views = [grid(dtype).T, grid(dtype)[::2, 1::2], grid(dtype)[:, 2], grid(dtype)[:1].expand(3, 6)]
    expected = [hash_value(view.contiguous()) for view in views] + [hash_value(grid().numpy().T.copy())]
    monkeypatch.setattr(hashing, "CHUNK_BYTES", chunk_bytes)
    assert [hash_value(view) for view in [*views, grid().numpy().T]] == expected


def test_a_sparse_tensor_is_hashed_by_its_entries_without_being_filled_in():
    shape = (10**6, 10**6)
    split = torch.sparse_coo_tensor([[5, 1, 5], [7, 2, 7]], [1.0, 4.0, 2.0], shape, check_invariants=True)
    whole = torch.sparse_coo_tensor([[1, 5], [2, 7]], [4.0, 3.0], shape, check_invariants=True)
    assert hash_value(split) == hash_value(whole)
    assert hash_value(grid().to_sparse_csr()) == hash_value(grid().to_sparse())


def test_tied_weights_hash_as_equal_copies_do():
    tied, copied = model(), model()
    tied[2].weight = tied[0].weight
    copied[2].weight.data.copy_(copied[0].weight)
    assert hash_state(tied) == hash_state(copied) != hash_state(model())


def test_compiling_a_module_or_a_part_of_it_changes_nothing():
    partly = model()
    partly[0] = torch.compile(partly[0], backend="eager")
    assert hash_state(torch.compile(model(), backend="eager")) == hash_state(partly) == hash_state(model())


def test_buffers_are_state():
    used = model()
    used(torch.ones(2, 3))
    assert hash_state(used) != hash_state(model())


def test_state_may_be_a_module_its_tensors_or_a_function():
    assert hash_state(model()) == hash_state(model().state_dict()) == hash_state(model)


def test_tensors_with_no_data_yet_can_be_hashed():
    assert hash_state(torch.nn.LazyLinear(3)) != hash_state(torch.nn.Linear(3, 3, device="meta"))
