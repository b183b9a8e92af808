import csv
import threading
from pathlib import Path

import lightning
import torch
from lightning.pytorch.callbacks import TQDMProgressBar
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from pytest import approx
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import rig
from energy_tracking import EnergyCallback
from support import ADJUSTED, NO_WAIT, energy_warnings

SERIES = "energy_train/unadjusted_mj_by_step"


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(1, 1)

    def training_step(self, batch, batch_idx):
        rig.sleep(0.05)
        self.trainer.should_stop = "mJ/step with idle (simulated)" in self.trainer.progress_bar_metrics
        return self.layer(batch).sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


class WatchedLogger(CSVLogger):
    def __init__(self):
        super().__init__("csv", name="", version="")
        self.threads = set()

    def log_metrics(self, metrics, step=None):
        self.threads.add(threading.current_thread())
        super().log_metrics(metrics, step)


class BrokenLogger(CSVLogger):
    def log_metrics(self, metrics, step=None):
        raise OSError("disk full")


def fit(steps, loggers, *others, **options):
    callback = EnergyCallback(**NO_WAIT, **options)
    trainer = lightning.Trainer(
        max_epochs=1, logger=loggers, callbacks=[callback, *others], log_every_n_steps=10, enable_checkpointing=False,
        enable_progress_bar=bool(others), enable_model_summary=False,
    )  # fmt: skip
    trainer.fit(Model(), torch.utils.data.DataLoader(torch.ones(steps, 1)))
    return callback.record


def test_tensorboard_and_csv_get_what_mlflow_gets_on_the_jobs_thread(store, recwarn):
    watched = WatchedLogger()
    record = fit(50, [BrokenLogger("broken"), watched, TensorBoardLogger("board", name="", version="")])
    steps, values = zip(*store.history(SERIES), strict=True)
    rows = list(csv.DictReader(Path("csv/metrics.csv").read_text().splitlines()))
    assert [(int(row["step"]), float(row[SERIES])) for row in rows if row[SERIES]] == store.history(SERIES)
    assert {row["energy/simulated"] for row in rows} == {"1.0"}
    assert watched.threads == {threading.current_thread()}
    events = EventAccumulator("board").Reload()
    assert [point.step for point in events.Scalars(SERIES)] == list(steps)
    assert [point.value for point in events.Scalars(SERIES)] == approx(values)
    (whole_run,) = events.Scalars("energy/task_mj")
    assert (whole_run.step, whole_run.value) == (50, approx(record["tasks"]["train"][ADJUSTED], rel=1e-4))
    assert ["BrokenLogger" in warning for warning in energy_warnings(recwarn)] == [True]


def test_the_progress_bar_shows_energy_while_the_loggers_get_none_if_told_so(capsys):
    watched = WatchedLogger()
    record = fit(1200, [watched], TQDMProgressBar(), progress_bar=True, trackers=[])
    assert record["tasks"]["train"]["invocations"] < 1200, "the figure should come while the training runs"
    assert "mJ/step with idle (simulated)=" in capsys.readouterr().out
    assert watched.threads == set()
