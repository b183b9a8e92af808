"""Each finding needs evidence of its cause, and its remedy saves from half to all of what it promised."""

import threading
from dataclasses import replace

import lightning.pytorch as pl
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins import TorchCheckpointIO
from pytest import approx
from torch.utils.data import DataLoader

import rig
from energy_tracking import EnergyCallback, flush, track_energy, tune
from energy_tracking.options import Options
from energy_tracking.record.merge import merge
from energy_tracking.record.segment import LoaderSettings, Process
from energy_tracking.recorder.timeline import Counts
from energy_tracking.runs import session
from energy_tracking.runs.task import Task
from lightning_parts import OneWeight

MEASURING_ERROR = 0.01  # where a remedy saves all that was promised, either figure may be the larger


@pytest.fixture
def board():
    return rig.add_board("a100-tunable")


class Rows:
    """A data set whose every row takes a while to load."""

    def __init__(self, count, load_s=0.0):
        self.count, self.load_s = count, load_s

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        rig.sleep(self.load_s)
        return torch.zeros(1)


class SlowDisk(TorchCheckpointIO):
    def save_checkpoint(self, *args, **kwargs):
        rig.sleep(1)
        super().save_checkpoint(*args, **kwargs)


def fit(work, rows, validation_rows=None, callbacks=(), limit=None, **options):
    """Train for four epochs in a session of its own, and give the record."""

    class Model(OneWeight):
        def training_step(self, batch, index):
            work(200, 0.06)
            return self.weight.sum()

        def validation_step(self, batch, index):
            work(200, 0.06)

    callback = EnergyCallback(devices="all", trackers=[], power_limit=limit)
    quiet = {"enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}
    place = {} if "strategy" in options else {"accelerator": "cpu"}
    usual = {"max_epochs": 4, "logger": False, "num_sanity_val_steps": 0, **quiet, **place}
    trainer = pl.Trainer(callbacks=[callback, *callbacks], **usual | options)
    trainer.fit(Model(), DataLoader(rows), DataLoader(validation_rows) if validation_rows else [])
    session._stop()
    return callback.record


def call(name, work, *arguments, **options):
    track_energy(name=name, trackers=[], **options)(work)(*arguments)


def finished():
    record = flush()
    session._stop()
    return record


def kinds(record):
    return [each["kind"] for each in record["findings"] if each["kind"] != "try_power_limit"]


def finding(record, kind):
    (found,) = (each for each in record["findings"] if each["kind"] == kind)
    return found


def assert_promise_is_kept(kind, before, after):
    assert not after["spoiled"]
    promised_j = finding(before, kind)["saving_j"]
    assert promised_j / 2 <= before["total_j"] - after["total_j"] <= (1 + MEASURING_ERROR) * promised_j
    assert kind not in kinds(after)


@pytest.mark.parametrize("model", ["a100", "h100-real", "rtx3070ti", "rtx4090"])
def test_preparing_the_data_beforehand_saves_what_a_slow_loader_cost(model):
    board = rig.add_board(model)
    board.open_context()
    starved, fed = fit(board.run, Rows(40, 0.04)), fit(board.run, Rows(40))
    assert kinds(starved) == ["waiting_for_data"]
    assert_promise_is_kept("waiting_for_data", starved, fed)
    assert "It has no workers: set num_workers" in str(starved)


def test_of_a_wait_behind_queued_work_only_the_part_that_idles_the_gpu_counts(board, cuda):
    hidden, starved, fed = (fit(board.launch, Rows(40, s), strategy=cuda.strategy()) for s in (0.05, 0.11, 0))
    assert kinds(hidden) == []
    assert_promise_is_kept("waiting_for_data", starved, fed)


def test_evaluating_less_often_saves_what_was_promised(board):
    often, seldom = (fit(board.run, Rows(40), Rows(20), check_val_every_n_epoch=every) for every in (1, 4))
    assert_promise_is_kept("evaluation", often, seldom)
    assert "check_val_every_n_epoch" in finding(often, "evaluation")["remedy"]


def test_saving_less_often_saves_what_was_promised(board):
    def saving(every):
        options = {"plugins": [SlowDisk()], "enable_checkpointing": True}
        return fit(board.run, Rows(40), callbacks=[ModelCheckpoint(".", every_n_train_steps=every)], **options)

    assert_promise_is_kept("checkpoints", saving(20), saving(150))


def test_giving_up_an_unused_gpu_saves_what_was_promised(board):
    rig.add_board("a100")

    def train(gpus):
        with pytest.MonkeyPatch.context() as patch:
            cuda = rig.stand_in_for_cuda(rig.boards()[:gpus], patch.setattr)
            for ordinal in range(gpus):
                cuda.place_model(ordinal)
            for _ in range(20):
                call("train_step", board.run, 200, 0.5)
            return finished()

    assert_promise_is_kept("unused_boards", train(2), train(1))


def two_ranks(boards, work_s, waits_inside=False):
    """Measure each rank of a job in lockstep in turn, and merge them as rank 0 would."""
    segments = []
    for rank, board in enumerate(boards):
        wait_s = max(work_s) - work_s[rank]
        for _ in range(80):
            with track_energy(name="train_step", trackers=[], devices=board.uuid):
                board.run(200, work_s[rank])
                rig.sleep(wait_s * waits_inside)
            rig.sleep(wait_s * (not waits_inside))
        flush()
        (run,) = session.current()._runs
        segments += [replace(each, joint_id="job", process=Process(0, rank, 2)) for each in run.own_segments]
        session._stop()
    return merge(segments)


def test_giving_the_ranks_equal_work_saves_what_the_faster_one_drew_while_it_waited(board):
    boards = [board, rig.add_board("a100")]
    uneven, even = two_ranks(boards, (0.05, 0.15)), two_ranks(boards, (0.1, 0.1))
    assert kinds(uneven) == ["straggler"]
    assert_promise_is_kept("straggler", uneven, even)


def test_a_wait_for_a_slower_rank_is_not_blamed_on_a_loader(board):
    assert kinds(two_ranks([board, rig.add_board("a100")], (0.05, 0.15), waits_inside=True)) == []


def test_work_outside_every_task_is_found_and_joins_its_task_once_that_waits_for_it(board):
    def train(**options):
        for _ in range(40):
            call("train_step", lambda: (board.run(200, 0.1), board.launch(200, 0.1)), **options)
            rig.sleep_until(board.free_at())
        rig.sleep(0.2)
        call("train_step", board.run, 200, 0.1, **options)
        return finished()

    before, after = train(), train(synchronize=lambda _: rig.sleep_until(board.free_at()))
    found = finding(before, "work_outside_tasks")
    assert (found["saving_j"], "synchronize" in found["remedy"], kinds(after)) == (None, True, [])
    stated_j = float(found["evidence"].split()[4].replace(",", ""))
    assert stated_j == approx(40 * 0.1 * 200, rel=0.05)
    gained_j = after["tasks"]["train_step"]["energy_j"] - before["tasks"]["train_step"]["energy_j"]
    assert gained_j >= stated_j


def test_a_little_work_outside_the_tasks_is_no_finding(board):
    for _ in range(20):
        call("train_step", board.run, 200, 0.5)
        board.run(200, 0.05)
    assert kinds(finished()) == []


def test_the_trial_that_is_advised_for_a_busy_gpu_finds_a_saving(board):
    for _ in range(12):
        call("step", board.run, 230, 0.5, idle_w=0)
    rig.sleep(2)
    (found,) = finished()["findings"]
    assert (found["kind"], found["saving_j"], "tune" in found["remedy"]) == ("try_power_limit", None, True)
    assert tune({"step": lambda: board.run(230, 0.05)}, power_limits="auto", trackers=[])["verdict"] == "lower"


@pytest.mark.parametrize("limit", [300, "auto"])
def test_a_job_that_has_asked_for_a_power_limit_is_not_told_to(board, limit):
    assert "EnergyCallback" in finding(fit(board.run, Rows(25)), "try_power_limit")["remedy"]
    assert fit(board.run, Rows(25), limit=limit)["findings"] == []


@pytest.mark.parametrize("model", ["a100", "l40s", "rtx3070ti", "rtx4090"])
@pytest.mark.parametrize("quiet_s", [0.02, 1])
def test_a_server_with_little_traffic_has_no_finding(model, quiet_s):
    board = rig.add_board(model)
    board.open_context()
    for route in ["GET /predict", "GET /evaluate", "GET /embed"] * 10:
        call(route, board.run, 250, 0.1)
        rig.sleep(quiet_s)
    assert kinds(finished()) == []


def test_a_slow_start_and_a_slow_callback_are_not_blamed_on_the_loader(board):
    class ColdRows(Rows):
        def __getitem__(self, index):
            row, self.load_s = super().__getitem__(index), 0
            return row

    class SlowLogging(pl.Callback):
        def on_train_batch_end(self, *_):
            rig.sleep(0.05)

    assert kinds(fit(board.run, ColdRows(40, 8), callbacks=[SlowLogging()])) == []


def test_a_loader_that_another_thread_reads_keeps_nobody_waiting_and_torch_is_left_as_it_was(board):
    fetch = torch.utils.data.dataloader._BaseDataLoaderIter.__next__

    def work(watts, seconds):
        board.run(watts, seconds)
        (thread := threading.Thread(target=lambda: list(DataLoader(Rows(1, 0.05))))).start()
        thread.join()

    assert kinds(fit(work, Rows(30))) == []
    assert torch.utils.data.dataloader._BaseDataLoaderIter.__next__ is fetch


def test_functions_are_told_apart_by_their_names_and_a_gpus_joules_are_promised_once(board, monkeypatch):
    rig.add_board("a100")
    cuda = rig.stand_in_for_cuda(patch=monkeypatch.setattr)
    cuda.place_model(0), cuda.place_model(1)
    for _ in range(12):
        call("train_step", board.run, 200, 1)
    with track_energy(name="val_epoch", trackers=[]):
        call("forward", board.run, 200, 5)
        call("save_best", rig.sleep, 6)
    record = finished()
    assert kinds(record) == ["unused_boards", "evaluation", "checkpoints"]
    promised_j = {each["kind"]: each["saving_j"] for each in record["findings"] if each["saving_j"]}
    true_j = {"evaluation": 5 * (200 + 84.3), "unused_boards": 23 * 67.3, "checkpoints": 2 * 17 + 6 * 67.3}
    assert promised_j == approx(true_j, rel=0.03)
    assert "less often" not in finding(record, "checkpoints")["remedy"]  # as it saved once


def test_the_waits_of_an_evaluation_are_promised_once(board):
    record = fit(board.run, Rows(30, 0.06), Rows(20, 0.06))
    assert sorted(kinds(record)) == ["evaluation", "waiting_for_data"]
    assert finding(record, "waiting_for_data")["saving_j"] == approx(119 * 0.06 * 84.3, rel=0.03)


def test_the_loading_that_follows_a_checkpoint_is_not_part_of_it(board):
    saving = {"callbacks": [ModelCheckpoint(".", every_n_train_steps=1)], "enable_checkpointing": True}
    assert kinds(fit(board.run, Rows(10, 0.2), max_epochs=2, **saving)) == ["waiting_for_data"]


@pytest.mark.parametrize("is_persistent", [False, True])
def test_a_loader_with_workers_is_not_told_to_get_some_and_its_waits_end_with_their_flush(board, is_persistent):
    current, options = session.current(), Options.checked(trackers=[])
    task = Task("train", options, loader=LoaderSettings(4, is_persistent))
    for wait_s in (0.05, 0):
        for _ in range(80):
            step = current.start_call(task)
            rig.sleep(wait_s)
            task.loading_s += wait_s
            board.run(200, 0.05)
            current.end_call(step, Counts())
        record = flush()
    (run,) = current._runs
    assert [each.loading_s["train"] for each in run.own_segments] == approx([4, 0])
    remedy = finding(record, "waiting_for_data")["remedy"]
    assert ("num_workers=4" in remedy, "persistent_workers" in remedy) == (True, not is_persistent)
