"""A tiny Lightning model, its Trainer and its data."""

import lightning.pytorch
import torch
from torch.utils.data import DataLoader


class OneWeight(lightning.pytorch.LightningModule):
    """The least that can be trained, on any batch. A subclass gives the steps."""

    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(1))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def make_model(work=lambda stage, index: None, pl=lightning.pytorch):
    class Model(pl.LightningModule):
        def __init__(self):
            super().__init__()
            torch.manual_seed(0)
            self.layer, self.lr = torch.nn.Linear(2, 1), 0.01

        def training_step(self, batch, batch_idx):
            work("train", batch_idx)
            return self.layer(batch).square().mean()

        def validation_step(self, batch, batch_idx, dataloader_idx=0):
            work("validation", batch_idx)
            self.log("score", 1.0)

        def test_step(self, batch, batch_idx):
            work("test", batch_idx)

        def predict_step(self, batch, batch_idx):
            return self.layer(batch)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=self.lr)

    return Model()


def make_trainer(*callbacks, pl=lightning.pytorch, **options):
    quiet = {"enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}
    place = {} if "strategy" in options else {"accelerator": "cpu"}
    usual = {"logger": False, "max_epochs": 1, "num_sanity_val_steps": 0, **quiet, **place}
    return pl.Trainer(callbacks=list(callbacks), **usual | options)


def batches(count):
    return DataLoader(torch.ones(4 * count, 2), batch_size=4)


def counts(callback):
    return {task: figures["invocations"] for task, figures in callback.record["tasks"].items()}
