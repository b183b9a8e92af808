import pytest
import torch

import rig
from energy_tracking.devices import nvml
from energy_tracking.devices.base import DeviceError
from energy_tracking.devices.selection import select


def chosen(devices=None):
    """The NVML indices of the selected boards."""
    uuids = [board.uuid for board in rig.boards()]
    return [uuids.index(target.device.info.uuid) for target in select(devices, nvml.open_gpus())]


@pytest.fixture
def eight():
    return [rig.add_board() for _ in range(8)]


@pytest.mark.parametrize(
    ("mask", "expected"), [("3", [3]), ("5, 2", [5, 2]), ("1,9,2", [1]), ("1,-1,2", [1]), (None, list(range(8)))]
)
def test_without_torch_the_mask_decides(eight, monkeypatch, mask, expected):
    if mask is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", mask)
    assert chosen() == chosen(("all",)) == expected
    assert chosen((0,)) == expected[:1]


@pytest.mark.parametrize("mask", ["", "-1", "2,2", "NoDevFiles"])
def test_a_mask_that_shows_nothing_is_named(eight, monkeypatch, mask):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", mask)
    with pytest.raises(DeviceError, match="CUDA_VISIBLE_DEVICES"):
        chosen()


def test_a_mask_may_hold_the_start_of_a_uuid(eight, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", eight[6].uuid[:12])
    assert chosen() == [6]


def test_a_mig_slice_resolves_to_its_board_or_to_nothing(eight, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "MIG-0f3c5a1e-7b2d-5c48-9e61-d2a4b6c8e0f1")
    eight[4].set(mig=1)
    assert chosen() == [4]
    eight[5].set(mig=1)
    with pytest.raises(DeviceError, match="pass devices="):
        chosen()
    assert chosen((f"MIG-{eight[5].uuid}/1/0",)) == [5]


def test_boards_are_named_by_uuid_or_by_either_spelling_of_an_address(eight):
    names = (eight[2].uuid, eight[3].uuid.removeprefix("GPU-").upper(), "0000:3b:00.0", "00000000:1A:00.0", "1A:00.0")
    assert chosen(names) == [2, 3, 1, 0]


def test_cuda_and_nvml_are_never_matched_by_index(monkeypatch):
    slow, fast = rig.add_board("v100"), rig.add_board("h100")
    rig.stand_in_for_cuda([fast, slow], monkeypatch.setattr)
    assert (chosen(), chosen((1,)), chosen(("all",))) == ([1], [0], [1, 0])
    torch.cuda.set_device(1)
    assert chosen() == [0]


def test_unlike_boards_are_not_guessed_at_before_cuda_starts(monkeypatch):
    rig.add_board("v100"), rig.add_board("h100")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    with pytest.raises(DeviceError, match="CUDA_DEVICE_ORDER=PCI_BUS_ID"):
        chosen()
    monkeypatch.setenv("CUDA_DEVICE_ORDER", "PCI_BUS_ID")
    assert chosen() == [0]


@pytest.mark.parametrize("name", [3, "GPU-ffffffff", "0000:99:00.0"])
def test_an_unknown_board_is_refused_with_the_known_ones(board, cuda, name):
    with pytest.raises(DeviceError, match=board.uuid):
        chosen((name,))
