import threading
import time

import pytest

import rig
from energy_tracking.devices import backends
from energy_tracking.devices.backends import Search


def searched_again(search):
    rig.sleep(backends.MAX_RETRY_S)
    search.found()
    for thread in threading.enumerate():
        if thread.name == "energy-driver":
            thread.join(5)
    return search.found().gpus


def test_a_driver_that_starts_late_is_found(board):
    board.set(init_error=9)
    search = Search(5, rig.now)
    assert search.found().gpus == searched_again(search) == []
    assert "Driver Not Loaded" in search.found().causes
    board.set(init_error=0)
    assert [each.info.uuid for each in searched_again(search)] == [board.uuid]


def test_a_board_that_comes_back_takes_its_place_and_the_others_stay_as_they_were(board):
    lost = rig.add_board(device_error=15)
    search = Search(5, rig.now)
    first, missing = search.found().gpus
    board.set(init_error=9)
    assert searched_again(search) == [first, missing] == [first, None]
    board.set(init_error=0), lost.set(device_error=0)
    same, back = searched_again(search)
    assert (same, back.info.uuid) == (first, lost.uuid)


def test_a_search_that_found_every_board_is_not_repeated(board):
    search = Search(5, rig.now)
    search.found()
    queries = board["other_queries"]
    searched_again(search)
    assert board["other_queries"] == queries


@pytest.mark.parametrize("hanging", [1, 100])
def test_a_driver_that_hangs_is_asked_again_by_a_few_threads_and_never_waited_for(board, monkeypatch, hanging):
    released, asked = threading.Event(), []

    def open_gpus():
        asked.append(True)
        if len(asked) <= hanging:
            released.wait()
        return backends.nvml.open_gpus()

    monkeypatch.setattr(backends, "_BACKENDS", {"NVIDIA": {"nvml": open_gpus}})
    search = Search(0.01, rig.now)
    assert "did not answer" in search.found().causes
    for _ in range(10):
        rig.sleep(backends.MAX_RETRY_S)
        found = search.found()
        time.sleep(0.02)
    assert (len(found.gpus), len(asked)) == ((1, 2) if hanging == 1 else (0, backends.MAX_HUNG))
    released.set()
