import dataclasses
import hashlib

import numpy as np
import pytest
import torch

from energy_tracking.record.provenance import digests, hashing
from energy_tracking.record.provenance.hashing import WeightsAbsent, hash_state, hash_value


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


def test_a_lazy_module_can_be_hashed_before_it_has_weights():
    assert hash_state(torch.nn.LazyLinear(3)) != hash_state(torch.nn.Linear(3, 3))


def counted_model():
    made = torch.nn.Sequential(torch.nn.Linear(40, 60), torch.nn.BatchNorm1d(60), torch.nn.Linear(60, 1100).bfloat16())
    for start, tensor in enumerate(made.state_dict().values()):
        tensor.copy_(((torch.arange(tensor.numel()) + start) % 251).reshape(tensor.shape))
    return made


@pytest.fixture(params=["one stream", "pieces"])
def large(request, monkeypatch):
    """Small models take the ways of large ones."""
    monkeypatch.setattr(digests, "_known", {})
    monkeypatch.setattr(digests, "QUICK_BYTES", 0)
    monkeypatch.setattr(digests, "STREAM_BYTES", 0 if request.param == "pieces" else 2**30)
    return request.param


def test_an_ordinary_model_has_the_hash_that_the_first_release_gave_it(monkeypatch):
    released = "12d49aa7cd49a2912b2b0c8777b9f836d7fcd6fa2d054227927ac6680848228a"
    assert hash_state(counted_model()) == released
    monkeypatch.setattr(digests, "QUICK_BYTES", 0)
    assert [hash_state(counted_model()) for _ in range(2)] == [released, released]


def test_a_huge_models_hash_is_that_of_its_pieces_hashes_in_order(monkeypatch):
    monkeypatch.setattr(digests, "QUICK_BYTES", 0)
    monkeypatch.setattr(digests, "STREAM_BYTES", 0)
    monkeypatch.setattr(hashing, "CHUNK_BYTES", 2)
    pieces = [b"25:tensor torch.uint8 (100,)", *(bytes([first, first + 1]) for first in range(0, 100, 2))]
    expected = hashlib.sha256(b"".join(hashlib.sha256(piece).digest() for piece in pieces)).hexdigest()
    assert hash_state(torch.arange(100, dtype=torch.uint8)) == expected


def test_unchanged_weights_are_hashed_once(large, monkeypatch):
    made, copied = counted_model(), []
    hash_state(made)
    made[0].bias.data += large == "pieces"  # as an adapter is trained beside frozen weights
    on_host = digests._on_host
    monkeypatch.setattr(digests, "_on_host", lambda part: copied.append(digests._size_bytes(part)) or on_host(part))
    hash_state(made)
    assert max(copied) < made[2].weight.nbytes / 10


@pytest.mark.parametrize(
    "change",
    [torch.neg, lambda values: values.flip(0), lambda values: values.roll(1021), lambda values: values + (values == 7)],
)
def test_a_frozen_weight_that_is_written_to_in_secret_changes_the_hash(large, change):
    weights = torch.arange(1.0, 1 + 4 * 1021, dtype=torch.float64)
    before = hash_state(weights)
    weights.data.copy_(change(weights))
    assert hash_state(weights) != before


def test_hashing_goes_on_as_python_exits_and_says_how_far_it_is_when_it_is_slow(large, monkeypatch, capsys):
    expected = hash_state(counted_model())
    assert capsys.readouterr().err == ""
    digests._known.clear()
    monkeypatch.setattr(digests, "PROGRESS_AFTER_S", 0)
    monkeypatch.setattr("concurrent.futures.thread._shutdown", True)
    assert hash_state(counted_model()) == expected
    assert capsys.readouterr().err.count("hashing the state, 0% of") == 1


def partitioned(seed):
    """As DeepSpeed's ZeRO-3 leaves a module."""
    torch.manual_seed(seed)
    made = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.BatchNorm1d(3))
    for weights in made.parameters():
        weights.ds_tensor, weights.data = weights.data.flatten().clone(), torch.empty(0)
    return made


def test_partitioned_weights_are_hashed_where_they_are():
    assert hash_state(partitioned(0)) == hash_state(partitioned(0)) != hash_state(partitioned(1))
    assert hash_state(partitioned(0).parameters()) != hash_state(partitioned(1).parameters())


def on_disk():
    (made := partitioned(0))[0].weight.ds_tensor.final_location = "nvme"
    return made


def freed():
    (made := model())[0].weight.untyped_storage().resize_(0)
    return made


@pytest.mark.parametrize(
    ("state", "cause"),
    [
        (lambda: torch.nn.Sequential(model(), torch.nn.Linear(3, 3, device="meta")), "meta device"),
        (lambda: partitioned(0).state_dict(), "empty tensors"),
        (lambda: (each.data for each in partitioned(0).parameters()), "empty tensors"),
        (on_disk, "to disk"),
        (freed, "freed"),
    ],
)
def test_weights_that_are_elsewhere_give_no_hash_but_the_cause(state, cause):
    with pytest.raises(WeightsAbsent, match=cause):
        hash_state(state)


def test_an_empty_parameter_beside_real_ones_is_no_sign_of_offloading():
    (made := model()).device_marker = torch.nn.Parameter(torch.empty(0))
    assert hash_state(made) == hash_value(made.state_dict())


class Quantized(torch.Tensor):
    """Built as torchao's are: it has no storage, and supports few operations."""

    def __new__(cls, codes, scale):
        made = torch.Tensor._make_wrapper_subclass(cls, codes.shape, dtype=scale.dtype)
        made.codes, made.scale = codes, scale
        return made

    def __tensor_flatten__(self):
        return ["codes", "scale"], None

    @classmethod
    def __torch_dispatch__(cls, operation, types, args, kwargs=None):
        assert operation is torch.ops.aten.detach.default
        return cls(args[0].codes, args[0].scale)


def test_a_quantized_tensor_is_hashed_by_what_it_is_made_of():
    codes, scale = grid(torch.int8), torch.ones(1)
    made = [Quantized(codes, scale), Quantized(codes, scale), Quantized(codes + 1, scale), Quantized(codes, 2 * scale)]
    hashes = [hash_state({"weight": each}) for each in made]
    assert (hashes[0], len(set(hashes))) == (hashes[1], 3)
