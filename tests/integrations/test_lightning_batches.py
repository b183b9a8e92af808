"""The samples that the Lightning callback counts, against those that the model was given."""

import lightning.pytorch as pl
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.tuner import Tuner
from lightning.pytorch.utilities import CombinedLoader
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

from energy_tracking import EnergyCallback
from support import NO_WAIT


class Model(pl.LightningModule):
    """Its loaders' batches are lists of rows, whose shapes say nothing."""

    def __init__(self):
        super().__init__()
        self.weight, self.seen = torch.nn.Parameter(torch.ones(1)), 0

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)

    def training_step(self, batch, index):
        self.seen += rows_in(batch)
        return self.weight.sum()

    def validation_step(self, batch, index, dataloader_idx=0):
        pass

    test_step = predict_step = validation_step


def rows_in(batch):
    if isinstance(batch, dict | list):
        return sum(map(rows_in, batch.values() if isinstance(batch, dict) else batch))
    return 0 if batch is None else 1


def loader(rows, batch_size, collate=list):
    return DataLoader([torch.zeros(1, 16)] * rows, batch_size, collate_fn=collate)


@pytest.fixture
def callback():
    return EnergyCallback(trackers=[], **NO_WAIT)


def trainer_with(*callbacks, **options):
    quiet = {"enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}
    usual = {"logger": False, "max_epochs": 2, "accelerator": "cpu", "num_sanity_val_steps": 0, **quiet}
    return pl.Trainer(callbacks=list(callbacks), **usual | options)


def samples(callback, task="train"):
    return callback.last["tasks"][task]["samples"]


@pytest.mark.parametrize("collate", [None, list, lambda rows: [pad_sequence(rows)] * 2])
def test_the_layout_of_a_batch_does_not_change_its_count(callback, collate):
    trainer_with(callback).fit(Model(), loader(20, 3, collate), loader(7, 3, collate))
    assert (samples(callback), samples(callback, "validation")) == (40, 14)


def test_batches_that_nothing_tells_the_size_of_have_no_count_and_the_user_is_told_why(callback, capsys):
    trainer_with(callback).fit(Model(), DataLoader([torch.zeros(35, 20)] * 3, batch_size=None))
    assert (samples(callback), capsys.readouterr().err.count("Pass samples=")) == (None, 1)


@pytest.mark.parametrize("mode", ["max_size_cycle", "max_size", "min_size"])
def test_a_step_that_draws_on_two_loaders_has_the_samples_of_both(callback, mode):
    trainer_with(callback).fit(model := Model(), CombinedLoader({"a": loader(30, 4), "b": [loader(7, 3)]}, mode))
    assert samples(callback) == model.seen


def test_loaders_that_take_turns_are_each_asked_for_their_own_batches(callback):
    trainer, model = trainer_with(callback), Model()
    trainer.fit(model, loader(8, 4), loader(8, 2))
    for call, task in ((trainer.validate, "validation"), (trainer.test, "test"), (trainer.predict, "predict")):
        call(model, [loader(10, 4), loader(7, 3)])
        assert samples(callback, task) == 17
        call(model, loader(11, 5))
        assert samples(callback, task) == 11


def test_a_step_that_fetches_for_itself_has_all_the_batches_that_it_took(callback):
    class Fetching(Model):
        def training_step(self, dataloader_iter):
            self.seen += sum(len(next(dataloader_iter)[0]) for _ in range(3))
            return self.weight.sum()

        def validation_step(self, dataloader_iter):
            next(dataloader_iter), next(dataloader_iter)

    trainer_with(callback).fit(model := Fetching(), loader(22, 4), loader(11, 3))
    assert (samples(callback), model.seen, samples(callback, "validation")) == (44, 44, 22)


def test_a_batch_size_that_changes_is_followed(callback):
    class Growing(Model):
        batch_size, validation_step = 2, pl.LightningModule.validation_step

        def train_dataloader(self):
            return loader(50, self.batch_size + self.current_epoch)

    trainer, model = trainer_with(callback, reload_dataloaders_every_n_epochs=1), Growing()
    Tuner(trainer).scale_batch_size(model, max_trials=2)
    model.seen = 0
    trainer.fit(model)
    assert (samples(callback), model.batch_size > 2) == (model.seen, True)


def test_after_a_resume_in_mid_epoch_the_loader_begins_anew_and_is_counted_so(callback):
    saving = ModelCheckpoint(".", "{step}", every_n_train_steps=2, save_top_k=-1)
    trainer_with(saving, enable_checkpointing=True, max_steps=3).fit(Model(), loader(21, 4))
    trainer_with(callback).fit(model := Model(), loader(21, 4), ckpt_path="step=2.ckpt")
    assert samples(callback) == model.seen
