"""Forecasts and budgets under both Trainers, against the true energy of a board."""

import os

os.environ |= {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}

import inspect
import json
import pickle
import re
from pathlib import Path

import lightning.pytorch as pl
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint, Timer
from lightning.pytorch.plugins import TorchCheckpointIO
from pytest import approx
from torch.utils.data import DataLoader, IterableDataset
from transformers import TrainerCallback

import rig
from energy_tracking import EnergyCallback, MeasurementError, autolog, track_energy
from energy_tracking.integrations import forecaster
from energy_tracking.transformers import EnergyCallback as HuggingFaceCallback
from hugging_face_parts import Stream, trainer_with
from lightning_parts import batches, counts, make_model, make_trainer
from support import OFFLINE, energy_warnings

KWH = 3.6e6
STEP_S, STEP_J = 0.25, 0.25 * 267.3  # with the board's idle power
SLACK_J = 2 * 267.3 + STEP_J  # 2 s of work and one step
ON_BOARD = OFFLINE | {"devices": 0}


class Work:
    """Steps, validation batches and saves on a board, and their true energy."""

    def __init__(self, board):
        self.board, self.started_s, self.ended_s = board, None, None

    def __call__(self, stage, index=None):
        start_s, self.ended_s = self.board.run(*((200, STEP_S) if stage in ("train", True) else (120, 0.2)))
        self.started_s = self.started_s or start_s

    def saving(self):
        def save(*arguments, **keywords):
            TorchCheckpointIO().save_checkpoint(*arguments, **keywords)
            rig.sleep(1.5)
            self.ended_s = rig.now()

        plugin = TorchCheckpointIO()
        plugin.save_checkpoint = save
        return plugin

    @property
    def true_j(self):
        return self.board.joules(self.started_s, self.ended_s).total


class Asks:
    """Asks for a forecast and the record from either Trainer's hook, after that many steps."""

    def __init__(self, callback, after):
        self.callback, self.left = callback, after

    def on_train_batch_end(self, *_, **__):
        self.left -= 1
        if self.left == 0:
            asked_s = rig.now()
            self.forecast, self.record = self.callback.forecast(), self.callback.record
            self.waited_s = rig.now() - asked_s

    on_step_end = on_train_batch_end


class Asking(Asks, pl.Callback):
    pass


class AskingHuggingFace(Asks, TrainerCallback):
    pass


class Rows(IterableDataset):
    def __iter__(self):
        return iter(torch.ones(30, 2))


def assert_right(forecast, work, rel=0.01):
    assert forecast["energy_kwh"] * KWH == approx(work.true_j, rel=rel)
    assert forecast["low_kwh"] < work.true_j / KWH < forecast["high_kwh"]
    assert forecast["seconds"] == approx(work.ended_s - work.started_s, rel=rel)


@pytest.mark.parametrize(
    ("options", "saving"),
    [
        ({"max_epochs": 3, "num_sanity_val_steps": 2}, {}),
        ({"max_epochs": 9, "max_steps": 27, "accumulate_grad_batches": 4}, {"every_n_train_steps": 5}),
        ({"max_epochs": 3, "val_check_interval": 0.4, "limit_val_batches": 3}, {}),
        ({"max_epochs": 7, "limit_train_batches": 0.5, "check_val_every_n_epoch": 2}, {}),
        ({"max_epochs": -1, "max_steps": 100, "val_check_interval": 20, "check_val_every_n_epoch": None}, {}),
        ({"max_epochs": 3, "is_stream": True}, {}),
    ],
)
def test_a_forecast_from_a_hook_follows_the_trainers_settings(options, saving, board):
    callback, work, options = EnergyCallback(**ON_BOARD), Work(board), dict(options)
    asking, loader = Asking(callback, after=50), DataLoader(Rows()) if options.pop("is_stream", 0) else batches(30)
    checkpoints = ModelCheckpoint(".", **saving)
    trainer = make_trainer(callback, asking, checkpoints, enable_checkpointing=True, plugins=work.saving(), **options)
    trainer.fit(make_model(work), loader, batches(8))
    assert_right(asking.forecast, work, rel=0.015)
    assert (asking.forecast["guessed"], asking.forecast["cost"], asking.waited_s < 0.01) == ([], None, True)
    assert 45 <= asking.record["tasks"]["train"]["invocations"] <= 50
    assert callback.forecast()["energy_kwh"] == approx(callback.record["total_j"] / KWH, rel=0.002)


def test_a_trial_forecasts_a_longer_training_at_the_users_rates(board):
    callback = EnergyCallback(price_per_kwh=0.3, grams_co2_per_kwh=400, pue=1.5, **ON_BOARD)
    trainer = make_trainer(callback, max_epochs=2)
    trainer.fit(model := make_model(Work(board)), batches(20), batches(5))
    trainer.test(model, batches(2), verbose=False)
    forecast, epoch_j = callback.forecast(epochs=30), 20 * STEP_J + 5 * 0.2 * 187.3
    assert forecast["energy_kwh"] == approx(1.5 * 30 * epoch_j / KWH, rel=0.015)
    assert (forecast["cost"], forecast["co2_g"]) == approx((0.3 * forecast["energy_kwh"], 400 * forecast["energy_kwh"]))
    assert callback.forecast(steps=6e2) == forecast
    del callback.log, callback.log_dict  # Lightning's, bound to a local class
    assert pickle.loads(pickle.dumps(callback)).forecast(epochs=30) == forecast
    assert re.search(r"kWh \(.* to .*\) in 3.0 min, 7.6\d g CO2, cost 0.0057\d. It cannot foresee", repr(forecast))


def test_a_limit_of_time_and_two_optimisers_are_understood(board):
    class TwoOptimisers(type(make_model())):
        def training_step(self, batch, batch_idx):
            board.run(200, STEP_S)
            for optimizer in self.optimizers():
                optimizer.step()

        def configure_optimizers(self):
            return [torch.optim.SGD(self.parameters(), lr=0.01) for _ in range(2)]

    model, callback = TwoOptimisers(), EnergyCallback(**ON_BOARD)
    model.automatic_optimization = False
    make_trainer(callback, Timer({"hours": 1}), max_steps=80).fit(model, batches(100))
    assert callback.forecast(steps=8000)["seconds"] == approx(4000 * STEP_S, rel=0.01)

    asking = Asking(callback, after=40)
    stopping = pl.callbacks.LambdaCallback(on_train_epoch_end=lambda trainer, _: setattr(trainer, "should_stop", True))
    make_trainer(callback, asking, stopping, max_epochs=-1, max_time={"hours": 1}).fit(model, batches(41))
    assert asking.forecast["energy_kwh"] == approx(0.2673, rel=0.02)


def test_without_enough_to_go_by_there_are_no_figures_but_a_reason(board):
    callback = EnergyCallback(**ON_BOARD)
    assert (callback.forecast()["energy_kwh"], callback.forecast()["reason"]) == (None, "no training has begun")
    make_trainer(callback, asking := Asking(callback, after=3)).fit(make_model(Work(board)), batches(4))
    assert not asking.forecast
    assert repr(asking.forecast) == "No forecast: it takes 10 steps and 5 s of training, warm-up apart."
    blind = EnergyCallback(trackers=[])
    make_trainer(blind).fit(make_model(Work(board)), batches(30))
    assert blind.forecast(epochs=3)["reason"] == "no energy is measured"
    for wrong in ({"epochs": 0}, {"steps": 2.5}, {"steps": -1}):
        with pytest.raises(ValueError, match="is not valid"):
            callback.forecast(**wrong)


def test_any_hook_may_ask(board, recwarn):
    callback, answers = EnergyCallback(**ON_BOARD), []
    hooks = [name for name in inspect.signature(pl.callbacks.LambdaCallback).parameters if name != "on_exception"]

    def ask(trainer, *_, **__):
        if not 2 <= trainer.global_step < 11:  # each answer takes a fit, and the middle steps are like the first
            answers.append((callback.forecast(), callback.record))

    asking = dict.fromkeys(hooks, ask)
    trainer = make_trainer(
        callback, pl.callbacks.LambdaCallback(**asking), enable_checkpointing=True, num_sanity_val_steps=1
    )
    trainer.fit(make_model(lambda *_: board.run(200, 0.6)), batches(12), batches(1))
    assert all(bool(forecast) != bool(forecast["reason"]) for forecast, _ in answers)
    assert (answers[0][1], answers[-1], energy_warnings(recwarn)) == (None, (callback.forecast(), callback.record), [])


def test_a_long_run_says_its_forecast_once_and_logs_it(board, store, capsys, monkeypatch):
    monkeypatch.setattr(forecaster, "SETTLED_AFTER_S", 15)
    autolog(devices=0)
    make_trainer().fit(make_model(work := Work(board)), batches(220))
    assert capsys.readouterr().err.count("Forecast for the whole training: ") == 1
    assert store.history("energy/forecast_kwh") == [(0, approx(work.true_j / KWH, rel=0.01))]


def test_several_gpus_are_added_up(board):
    second, callback = rig.add_board("h100", awake_w=0), EnergyCallback(**OFFLINE | {"devices": "all"})
    model = make_model(lambda *_: second.launch(300, STEP_S) and board.run(200, STEP_S))
    make_trainer(callback).fit(model, batches(40))
    assert callback.forecast(steps=400)["energy_kwh"] * KWH == approx(400 * (STEP_J + 418 * STEP_S), rel=0.02)


def test_under_a_searched_limit_only_the_steps_after_the_search_set_the_rate():
    board = rig.add_board("a100-tunable")
    callback, work = EnergyCallback(power_limit="auto", max_slowdown=0.2, **ON_BOARD), Work(board)
    early, late = Asking(callback, after=100), Asking(callback, after=500)
    make_trainer(callback, early, late).fit(make_model(work), batches(600))
    assert "search for a power limit" in early.forecast["reason"]
    assert callback.record["tuning"]["saving_pct"] > 10
    assert_right(late.forecast, work)


def test_a_budget_stops_the_training_cleanly_having_warned(board, store, capsys, recwarn):
    callback, work = EnergyCallback(devices=0, budget_kwh=8000 / KWH), Work(board)
    options = {"max_epochs": 3, "min_epochs": 2, "accumulate_grad_batches": 2, "enable_checkpointing": True}
    trainer = make_trainer(callback, ModelCheckpoint(".", "{step}"), **options)
    trainer.fit(make_model(work), batches(200))
    assert 8000 <= work.true_j <= 8000 + SLACK_J
    assert counts(callback)["train"] == 2 * trainer.global_step
    assert Path(f"step={trainer.global_step}.ckpt").exists()
    assert (store.only_run().info.status, store.record()["stopped_by"]) == ("FINISHED", "budget")
    assert capsys.readouterr().err.count(f"stops the training at step {trainer.global_step}.") == 1
    (warning,) = energy_warnings(recwarn)
    assert "before its planned end" in warning


@pytest.mark.parametrize("budget_j", [4000, 4600, 5200])
def test_a_budget_keeps_enough_for_the_validation_that_follows_a_stop(budget_j, board):
    callback, work, validation_j = EnergyCallback(budget_kwh=budget_j / KWH, **ON_BOARD), Work(board), 30 * 0.2 * 187.3
    make_trainer(callback, max_epochs=9).fit(make_model(work), batches(20), batches(30))
    assert budget_j - 1.05 * validation_j <= work.true_j <= budget_j + SLACK_J
    assert callback.record["stopped_by"] == "budget"


def test_a_budget_keeps_enough_for_a_first_validation_too(board):
    callback, work = EnergyCallback(budget_kwh=6000 / KWH, **ON_BOARD), Work(board)
    make_trainer(callback, max_epochs=2).fit(make_model(work), batches(200), batches(30))
    assert 6000 - 30 * STEP_J <= work.true_j <= 6000
    assert counts(callback)["validation"] == 30


def test_a_training_that_ends_within_its_budget_is_not_said_to_be_stopped(board, recwarn):
    callback = EnergyCallback(budget_kwh=5200 / KWH, **ON_BOARD)
    make_trainer(callback, max_epochs=2).fit(make_model(Work(board)), batches(20), batches(30))
    assert (counts(callback)["train"], callback.record["stopped_by"], energy_warnings(recwarn)) == (40, None, [])


def test_a_resumed_training_counts_its_earlier_attempts(board):
    def fit(budget_j, **resuming):
        callback = EnergyCallback(budget_kwh=budget_j / KWH, **ON_BOARD)
        trainer = make_trainer(callback, ModelCheckpoint(".", "last", enable_version_counter=False), **options)
        trainer.fit(make_model(Work(board)), batches(10), **resuming)
        return callback, trainer.global_step

    options, resuming = {"max_epochs": 16, "enable_checkpointing": True}, {"ckpt_path": "last.ckpt"}
    fit(3000)
    second, steps = fit(6000, **resuming)
    assert 6000 <= steps * STEP_J <= 6000 + SLACK_J
    assert second.forecast()["energy_kwh"] * KWH == approx(160 * STEP_J, rel=0.07)  # a stop cuts its epoch short
    assert fit(6000, **resuming)[1] == steps
    assert fit(1e6, **resuming)[0].record["stopped_by"] is None


def test_a_budget_is_kept_beside_another_run_on_its_gpu(board, store):
    callback = EnergyCallback(budget_kwh=2000 / KWH, **ON_BOARD)
    with track_energy(name="other", devices=0):
        rig.sleep(0.5)
        make_trainer(callback).fit(make_model(Work(board)), batches(200))
    assert 2000 <= callback.record["total_j"] <= 2000 + SLACK_J


def test_of_two_callbacks_in_one_run_either_may_have_the_budget(board, store):
    first, second, work = EnergyCallback(devices=0), EnergyCallback(devices=0, budget_kwh=3000 / KWH), Work(board)
    logger = pl.loggers.MLFlowLogger(tracking_uri=store.uri)
    make_trainer(first, second, logger=logger).fit(make_model(work), batches(200))
    assert 3000 <= work.true_j <= 3000 + SLACK_J
    assert second.forecast()["energy_kwh"] * KWH == approx(200 * STEP_J, rel=0.02)


def test_a_budget_that_cannot_be_kept_is_refused(board, monkeypatch, recwarn):
    work = Work(board)
    with pytest.raises(MeasurementError, match=r"budget_kwh=2 cannot be kept.*runs on cpu"):
        make_trainer(EnergyCallback(budget_kwh=2)).fit(make_model(work), batches(3))
    with pytest.raises(MeasurementError, match="cannot be kept"):
        trainer_with(HuggingFaceCallback(budget_kwh=2), work).train()
    assert work.started_s is None
    for wrong in (0, -1, "2", float("nan")):
        with pytest.raises((TypeError, ValueError), match=r"budget_kwh=.* is not valid"):
            EnergyCallback(budget_kwh=wrong)
    monkeypatch.setenv("ENERGY_TRACKING_DISABLED", "1")
    make_trainer(EnergyCallback(budget_kwh=2)).fit(make_model(), batches(3))
    assert "nothing holds the training" in energy_warnings(recwarn)[-1]


def test_a_sensor_that_is_lost_under_a_budget_is_warned_of(board, recwarn):
    model = make_model(lambda _, index: (index == 5 and board.set(device_error=15)) or board.run(200, 2))
    make_trainer(EnergyCallback(budget_kwh=1, **ON_BOARD)).fit(model, batches(30))
    assert any("may be passed unseen" in each for each in energy_warnings(recwarn))


@pytest.mark.parametrize(
    "arguments",
    [
        {"num_train_epochs": 3, "eval_strategy": "epoch", "save_strategy": "epoch"},
        {"max_steps": 55, "gradient_accumulation_steps": 2, "eval_strategy": "steps", "eval_steps": 10},
        {"max_steps": 60, "eval_strategy": "epoch", "train": Stream(80)},
    ],
)
def test_hugging_faces_trainer_is_forecast_from_a_hook(arguments, board):
    callback, work = HuggingFaceCallback(**ON_BOARD), Work(board)
    trainer = trainer_with(callback, work, **{"train": 80} | arguments)
    trainer.add_callback(asking := AskingHuggingFace(callback, after=35))
    trainer.train()
    assert_right(asking.forecast, work)
    assert asking.record["tasks"]["train"]["invocations"] >= 32
    longer = pickle.loads(pickle.dumps(callback)).forecast(steps=10 * trainer.state.max_steps)
    assert longer["energy_kwh"] * KWH == approx(10 * work.true_j, rel=0.02)


@pytest.mark.parametrize("strategy", ["steps", "epoch"])
def test_hugging_faces_trainer_saves_at_its_budget_and_counts_that_on_resuming(strategy, board):
    def train(budget_j, **resuming):
        callback, work = HuggingFaceCallback(budget_kwh=budget_j / KWH, **ON_BOARD), Work(board)
        trainer = trainer_with(callback, work, train=120, num_train_epochs=9, **strategies)
        trainer.train(**resuming)
        assert callback.record["stopped_by"] == "budget"
        assert counts(callback)["train"] == trainer.state.global_step
        assert json.loads(Path(f"out/checkpoint-{trainer.state.global_step}/trainer_state.json").read_text())
        return work.true_j

    strategies = {"eval_strategy": strategy, "save_strategy": strategy, "eval_steps": 25}
    first_j = train(3000)
    assert 2900 <= first_j <= 3000 + SLACK_J
    assert 5900 <= first_j + train(6000, resume_from_checkpoint=True) <= 6000 + SLACK_J
